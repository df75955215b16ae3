"""What one process compiles serves the next."""

from pathlib import Path

import pytest

SCRIPT = f"""
    import hashlib, sys
    sys.path.append({str(Path(__file__).parents[1])!r})
    from support.plans import arguments, bits, run_shared_step, shared_step
    from jax_mpk import compiler, runtime

    plans, compile_jaxpr = [], compiler.compile_jaxpr
    compiler.compile_jaxpr = lambda *args: plans.append(args) or compile_jaxpr(*args)
    made = shared_step().lower(*arguments()).as_text().encode() + b"".join(bits(run_shared_step()))
    print(len(plans), runtime.compilation_count(), hashlib.sha256(made).hexdigest())
"""


@pytest.mark.host
def test_a_second_process_plans_and_compiles_nothing(run_python, tmp_path):
    def run(hash_seed):
        settings = {"JAX_PLATFORMS": "cpu", "JAX_MPK_CACHE_DIR": tmp_path, "PYTHONHASHSEED": hash_seed}
        return run_python(SCRIPT, **settings).split()

    *counts, digest = run(1)
    assert counts == ["1", "1"]
    assert run(2) == ["0", "0", digest]

    # Planned anew, at other addresses, it is still the same module and the same kernel.
    (plan,) = (entry for entry in (tmp_path / "kernels").iterdir() if b"arena_bytes" in entry.read_bytes())
    plan.write_bytes(b"damaged")
    assert run(3) == ["1", "0", digest]
