"""A real emitted step is clean under the host's sanitizers, and under compute-sanitizer."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from support.comparison import assert_correct, in_float32, under_xla
from support.harnesses import assert_passes, build
from support.plans import MEDIUM, arguments, decode_step, shared_program

from jax_mpk import runtime
from jax_mpk.runtime.custom_call import operands_of, outputs_of


@pytest.mark.host
@pytest.mark.parametrize(("sanitizer", "target"), [("thread", "h100"), ("address,undefined", "cpu")])
def test_the_cpu_runtime(sanitizer, target, tmp_path):
    program, args = shared_program(runtime.resolve_target(target)), arguments(MEDIUM.capacity - 1)
    (tmp_path / "step.cc").write_text(program.source)
    flags = ["-O1", "-march=native", "-fno-strict-aliasing", "-fno-sanitize-recover", "-Icsrc"]
    sources = ["tests/kernel/step_harness.cc", "ffi/cpu_pool.cc", "ffi/system.cc", tmp_path / "step.cc"]
    harness = build(tmp_path / "harness", f"-fsanitize={sanitizer}", *flags, *sources)

    operands = operands_of(program, jax.tree.leaves(args), program.constants)
    arrays = [*operands, *(np.zeros(result.shape, result.dtype) for result in program.results)]
    files = [tmp_path / f"buffer{at}" for at in range(len(arrays))]
    for file, array in zip(files, arrays, strict=True):
        file.write_bytes(np.asarray(array).tobytes())
    names = list(map(str, files))
    for operand, result in program.aliases.items():
        names[len(operands) + result], files[len(operands) + result] = str(operand), files[operand]
    assert_passes(harness, str(program.arena_bytes), *names)

    written = zip(files[len(operands) :], program.results, strict=True)
    results = [np.fromfile(file, result.dtype).reshape(result.shape) for file, result in written]
    xla, wide = (under_xla(decode_step)(*each) for each in (args, in_float32(args)))
    (logits, _), cache = jax.tree.structure(xla).unflatten(
        outputs_of(program, jax.tree.leaves(args), results)
    )
    assert_correct((logits, cache), (xla[0][0], xla[1]), (wide[0][0], wide[1]), before=(None, args[1]))


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("module", ["kernel.steps_at_the_limits", "ranks.steps_on_one_card"])
def test_memcheck_is_clean(module):
    sanitizer = shutil.which("compute-sanitizer", path=f"{os.environ['PATH']}:/usr/local/cuda/bin")
    if sanitizer is None:
        pytest.skip("compute-sanitizer, from the CUDA toolkit, is not installed")
    options = ["--tool=memcheck", "--error-exitcode=1", "--padding=256", "--report-api-errors=no"]
    options += ["--kernel-name", "kns=mpk_step"]
    # With the platform's allocator each array is an allocation, whose bounds the sanitizer knows.
    settings = {"XLA_PYTHON_CLIENT_ALLOCATOR": "platform", "JAX_MPK_TIMEOUT_MS": "300000"}
    done = subprocess.run(
        [sanitizer, *options, sys.executable, "-m", module],
        env=os.environ | settings,
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]
    assert "finished" in done.stdout and "ERROR SUMMARY: 0 errors" in done.stdout
