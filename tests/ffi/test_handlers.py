import dataclasses
import platform
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.errors import JaxRuntimeError
from tiny_step import ARENA_BYTES, IN_A_GRAPH, X, jitted, program

import jax_mpk
from jax_mpk import runtime
from jax_mpk.compiler.program import Output
from jax_mpk.runtime import custom_call
from jax_mpk.runtime.cpu_compiler import compile_cpu
from jax_mpk.runtime.custom_call import Step, result_types


def attributes(step):
    if step.target.platform == "cuda":
        return custom_call.attributes(
            Step.of(step), runtime.compile_cuda(step.source, step.target.arch).cubin
        )
    return custom_call.attributes(Step.of(step), compile_cpu(step.source, portable=False), platform.machine())


def test_a_step_gets_its_buffers_and_a_cleared_arena_on_every_call():
    step = jitted()
    for _ in range(3):
        y, seen = step(X)
        np.testing.assert_array_equal(y, X + 1)
        assert seen[2] == ARENA_BYTES


def test_operands_constants_and_outputs_are_routed():
    outputs = (Output("argument", 0), Output("result", 0))
    same, y = jitted(operands=(1,), outputs=outputs)(X * 2, X)
    np.testing.assert_array_equal(same, X * 2)
    np.testing.assert_array_equal(y, X + 1)
    np.testing.assert_array_equal(jitted(operands=(), constants=(X * 3,))()[0], X * 3 + 1)


def test_raw_results_come_back_beside_the_outputs():
    outputs, results = runtime.call_with_results(program(outputs=(Output("result", 0),)), X)
    assert [result.shape for result in results] == [X.shape, (3,)]
    np.testing.assert_array_equal(outputs[0], X + 1)


def test_an_aliased_and_donated_operand_is_updated_in_place():
    x = jnp.array(X) + 0
    address = x.unsafe_buffer_pointer()
    y, _ = jax.jit(jitted(aliases={0: 0}), donate_argnums=0)(x)
    assert y.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(y, X + 1)


def test_a_call_that_lost_its_alias_does_not_run():
    step = program(aliases={0: 0})
    runtime.register_handlers()
    without_alias = jax.ffi.ffi_call(runtime.CALL_NAME, result_types(step))
    with pytest.raises(JaxRuntimeError, match="updates operand 0 in place, but lies elsewhere"):
        jax.block_until_ready(jax.jit(lambda x: without_alias(x, **attributes(step)))(X))


def test_a_call_whose_result_lies_on_an_operand_does_not_run():
    step = program()
    runtime.register_handlers()
    with_alias = jax.ffi.ffi_call(runtime.CALL_NAME, result_types(step), input_output_aliases={0: 0})
    with pytest.raises(JaxRuntimeError, match="result 0 of the megakernel overlaps operand 0"):
        jax.block_until_ready(jax.jit(lambda x: with_alias(x, **attributes(step)))(X))


def test_a_step_from_another_version_is_refused():
    older = {
        name: value for name, value in attributes(program()).items() if name not in ("aliases", "contract")
    }
    runtime.register_handlers()
    call = jax.ffi.ffi_call(runtime.CALL_NAME, result_types(program()))
    with pytest.raises(JaxRuntimeError, match="another version of jax_mpk"):
        jax.block_until_ready(jax.jit(lambda x: call(x, **older | {"key": "old", "headers": "old"}))(X))


def test_a_step_runs_in_scan():
    y, seen = jax.lax.scan(lambda x, _: tuple(runtime.call(program(), x)), X, length=200)
    np.testing.assert_array_equal(y, X + 200)
    np.testing.assert_array_equal(seen[:, 2], ARENA_BYTES)


def test_a_step_runs_in_shard_map():
    mesh = jax.sharding.Mesh(jax.devices()[:2], "d")
    x, spec = np.concatenate([X, X * 2][: mesh.size]), jax.P("d")
    sharded = jax.shard_map(lambda x: runtime.call(program(), x)[0], mesh=mesh, in_specs=spec, out_specs=spec)
    for run in (sharded, jax.jit(sharded)):
        np.testing.assert_array_equal(run(x), x + 1)


def test_threads_share_steps():
    steps = [jitted(1), jitted(2)]

    def repeat(which):
        x = X
        for _ in range(100):
            x = steps[which % 2](x)[0].block_until_ready()
        return x

    with ThreadPoolExecutor(4) as pool:
        for which, x in enumerate(pool.map(repeat, range(4))):
            np.testing.assert_array_equal(x, X + 100 * (1 + which % 2))


def test_options_reach_the_kernel_and_nest():
    def seen():
        return jitted()(X)[1].tolist()[:2]

    before = seen()
    with runtime.options(timeout_ms=7000, chaos_seed=5):
        assert seen() == [7000, 5]
        with runtime.options(chaos_seed=6):
            assert seen() == [7000, 6]
        assert seen() == [7000, 5]
    assert seen() == before


def test_options_come_from_the_environment(run_python):
    script = "from tiny_step import *; print(jitted()(X)[1].tolist()[:2])"
    assert run_python(script, JAX_MPK_TIMEOUT_MS=1234, JAX_MPK_CHAOS_SEED=9) == "[1234, 9]"


@pytest.mark.parametrize(
    "bad", [{"timeout_ms": 0}, {"timeout_ms": float("nan")}, {"chaos_seed": -1}, {"chaos_seed": 1.5}]
)
def test_bad_options_are_refused(bad):
    with pytest.raises(ValueError, match=next(iter(bad))), runtime.options(**bad):
        pass


def test_a_fault_is_raised_once_and_names_its_task():
    step = jitted()
    message = r'stage 1 \(second "stage"\) on worker 3.*donated.*JAX_MPK_TIMEOUT_MS'
    with pytest.raises(JaxRuntimeError, match=message):
        jax_mpk.check(step(X - 1))
    y, _ = step(X)
    jax_mpk.check(y)
    np.testing.assert_array_equal(y, X + 1)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"xla_gpu_enable_command_buffer": ""}, IN_A_GRAPH], ids=["plain", "graph"]
)
def test_the_next_call_raises_an_unchecked_fault(options):
    step = jax.jit(jitted(), compiler_options=options)
    for x in (X, X, X - 1):
        jax.block_until_ready(step(x))
    with pytest.raises(JaxRuntimeError, match="earlier call"):
        jax.block_until_ready(step(X))
    np.testing.assert_array_equal(step(X)[0], X + 1)
    jax_mpk.check()


@pytest.mark.gpu
def test_a_process_whose_last_call_timed_out_fails(run_python):
    script = """
        from tiny_step import *
        loop = lambda x: jax.lax.fori_loop(0, 9, lambda _, x: runtime.call(program(), x)[0], x)
        print(jax.jit(loop, compiler_options=IN_A_GRAPH)(X - 1))
    """
    assert "a megakernel timed out: the task of stage 1" in run_python(script, status=1)


@pytest.mark.host
def test_a_fault_that_is_left_at_exit_fails_the_process_after_its_whole_shutdown(run_python, tmp_path):
    script = """
        import atexit
        log = open("log", "w")
        atexit.register(log.write, "last words")
        import jax_mpk, jax_mpk._native
        jax_mpk.register_handlers()
        jax_mpk._native.take_faults = lambda: ["a megakernel timed out"]
    """
    assert "JaxRuntimeError: jax_mpk: a megakernel timed out" in run_python(script, status=1)
    assert (tmp_path / "log").read_text() == "last words"


@pytest.mark.gpu
def test_each_call_in_a_program_keeps_its_own_mailbox_until_a_fault():
    """One card is a team of one, which XLA takes through the handlers for several."""
    step = program(source="#define HAS_PEERS\n" + program().source, mailbox_bytes=128)

    def loop(x, length):
        return jax.lax.scan(lambda x, _: tuple(runtime.call(step, x)), x, length=length)[1][-1, 1:]

    both = jax.jit(lambda x: (loop(x, 50), loop(x + 9, 3)), compiler_options=IN_A_GRAPH)
    assert np.array([both(X), both(X)]).tolist() == [[[49, 50], [2, 3]], [[99, 100], [5, 6]]]
    with pytest.raises(JaxRuntimeError, match=r"on device 0, the task of stage 1 .* on worker 2"):
        jax_mpk.check(both(X - 1))
    assert np.array(both(X)).tolist() == [[49, 50], [11, 12]]


@pytest.mark.gpu
def test_a_step_runs_in_a_cuda_graph():
    def loop(x):
        return jax.lax.scan(lambda x, _: tuple(runtime.call(program(), x)), x, length=50)

    captured = jax.jit(loop, compiler_options=IN_A_GRAPH)
    for _ in range(3):
        y, seen = captured(X)
        np.testing.assert_array_equal(y, X + 50)
        np.testing.assert_array_equal(seen[:, 2], ARENA_BYTES)


@pytest.mark.gpu
def test_a_plan_that_does_not_fit_the_card_is_refused():
    card = runtime.local_target()
    for changes, message in [
        ({"target": dataclasses.replace(card, arch=90 if card.arch == 80 else 80)}, "planned for sm_"),
        ({"target": runtime.resolve_target("cpu")}, "planned for the CPU"),
        ({"workers": card.workers + 1}, "resident at once"),
        ({"shared_bytes": card.shared_bytes + 1}, "shared memory"),
        ({"threads": 2048}, "cannot be resident"),
    ]:
        with pytest.raises(JaxRuntimeError, match=message):
            jax.block_until_ready(jitted(**changes)(X))


def test_a_source_that_does_not_compile_fails_before_it_runs():
    with pytest.raises(JaxRuntimeError, match="undeclared_name"):
        jitted("undeclared_name").lower(X).compile()


def test_a_missing_host_compiler_is_named(monkeypatch, tmp_path):
    x = jax.device_put(X, jax.devices("cpu")[0])
    monkeypatch.setenv("CXX", "no-such-compiler; true")
    with pytest.raises(JaxRuntimeError, match=r"needs a C\+\+ compiler.*no-such-compiler"):
        jitted(101)(x)
    monkeypatch.delenv("CXX")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(JaxRuntimeError, match=r"Install one"):
        jitted(101)(x)


def test_an_exported_step_runs_in_a_fresh_process(run_python, tmp_path):
    allow = [jax.export.DisabledSafetyCheck.custom_call(runtime.CALL_NAME)]
    exported = jax.export.export(jitted(5), disabled_checks=allow)(X)
    (tmp_path / "step.bin").write_bytes(exported.serialize())
    script = """
        import jax, jax_mpk, numpy, pathlib
        jax_mpk.register_handlers()
        step = jax.export.deserialize(bytearray(pathlib.Path("step.bin").read_bytes()))
        print(step.call(numpy.zeros(8, "float32"))[0][0])
        assert jax_mpk.runtime.compilation_count() == 0
    """
    assert run_python(script, JAX_MPK_CACHE_DIR=tmp_path / "empty", CXX="no-such-compiler") == "5.0"


def test_jaxs_persistent_cache_serves_a_fresh_process(run_python, tmp_path):
    script = """
        from tiny_step import *
        events = []
        jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
        y = np.asarray(jitted()(X)[0])
        print(y[0], "/jax/compilation_cache/cache_hits" in events)
    """
    settings = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path / "xla",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
    }
    assert run_python(script, **settings) == "1.0 False"
    assert run_python(script, **settings, JAX_MPK_CACHE_DIR=tmp_path / "empty") == "1.0 True"
