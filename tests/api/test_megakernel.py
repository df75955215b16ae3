import dataclasses
import re
import warnings
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toy_decoder import WIDTH, arguments, assert_close, kernels, normal, step, weights

import jax_mpk
from jax_mpk import UnsupportedError, api, compiler, megakernel, runtime


def test_eager_jitted_and_unjitted_calls_match():
    expected = step(*arguments())
    fast = megakernel(step)
    assert_close(fast(*arguments()), expected)
    assert_close(jax.jit(fast, donate_argnums=1)(*arguments()), expected)
    with jax.disable_jit():
        assert_close(fast(*arguments()), expected)


def test_the_compiled_step_is_one_custom_call_and_no_dot():
    hlo = jax.jit(megakernel(step), donate_argnums=1).lower(*arguments()).compile().as_text()
    assert re.findall(r'custom_call_target="(\w+)"', hlo) == [runtime.CALL_NAME]
    assert " dot(" not in hlo


@pytest.mark.parametrize("loop", ["scan", "while_loop"])
def test_a_step_runs_in_a_loop(loop):
    def decode(step, weights, cache, x, position):
        def advance(state):
            return *step(weights, state[1], state[0], state[2]), state[2] + 1

        if loop == "scan":
            return jax.lax.scan(lambda state, _: (advance(state), None), (x, cache, position), length=6)[0]
        return jax.lax.while_loop(lambda state: state[2] < 11, advance, (x, cache, position))

    assert_close(decode(megakernel(step), *arguments()), decode(step, *arguments()))


def test_a_step_is_traced_and_planned_once_for_each_shape(monkeypatch):
    monkeypatch.setenv("JAX_MPK_CACHE_MAX_MB", "0")
    traced, planned, compile_jaxpr = [], [], compiler.compile_jaxpr
    monkeypatch.setattr(compiler, "compile_jaxpr", lambda *args: planned.append(1) or compile_jaxpr(*args))
    fast = megakernel(lambda x: traced.append(1) or x * 2)
    for call in (fast, fast, jax.jit(fast), jax.jit(lambda x: fast(fast(x)))):
        call(jnp.ones(3))
    assert (len(traced), len(planned)) == (1, 1)
    fast(jnp.ones(4))
    assert (len(traced), len(planned)) == (2, 2)


def test_arguments_and_results_that_are_not_arrays_are_static():
    def fn(x, activation, *, repeats, name):
        return {"y": jnp.tile(activation(x), repeats), "name": name, "nothing": None}

    result = megakernel(fn)(np.arange(3.0, dtype=np.float32), jnp.tanh, repeats=2, name="tanh")
    assert (result["name"], result["nothing"]) == ("tanh", None)
    assert_close(result["y"], jnp.tile(jnp.tanh(jnp.arange(3.0)), 2))


def test_equal_statics_of_other_types_are_traced_apart():
    fast = megakernel(lambda x, scale: x * scale)
    assert [fast(jnp.arange(3), scale).dtype for scale in (2, 2.0)] == [jnp.int32, jnp.float32]


def test_an_unhashable_static_is_named():
    @dataclasses.dataclass
    class Settings:
        scale: float

    with pytest.raises(TypeError, match=r"\['settings'\].*hashable"):
        megakernel(lambda x, settings: x)(jnp.ones(3), settings=Settings(2))


def test_a_python_number_that_keeps_changing_gets_a_warning_unless_under_jit():
    fast, x = megakernel(lambda x, position: x + position), jnp.arange(3)
    with pytest.warns(UserWarning, match=r"jnp\.int32\(position\)"):
        for position in range(4):
            jax.eval_shape(lambda position=position: fast(x, position))
    jitted = jax.jit(fast)
    for position in range(6):
        np.testing.assert_array_equal(jitted(x, position), x + position)


def test_a_step_may_return_arguments_and_constants_only():
    x = jnp.arange(3.0)
    assert_close(megakernel(lambda x, unused: (x, x))(x, x + 1), (x, x))
    assert_close(megakernel(lambda: jnp.arange(3.0))(), x)
    assert megakernel(lambda x: None)(x) is None


def test_keys_cross_the_boundary():
    def draw(key):
        key, used = jax.random.split(key)
        return key, jax.random.bits(used, (5,))

    key, bits = megakernel(draw)(jax.random.key(3))
    expected_key, expected_bits = draw(jax.random.key(3))
    assert key == expected_key
    np.testing.assert_array_equal(bits, expected_bits)


def test_closed_over_tracers_and_arrays_become_operands():
    big, x = normal(0, 300, 300), normal(1, 300)

    def outer(x, scale):
        return megakernel(lambda x: x @ big * scale)(x)

    assert_close(jax.jit(outer)(x, 2.0), x @ big * 2)
    assert_close(outer(x, 3.0), x @ big * 3)
    (kernel,) = kernels(outer, x, 2.0)
    assert len(kernel.in_avals) == 3


def test_large_closed_over_weights_get_a_warning_under_jit():
    big = np.zeros((4200, 4200), np.float32)
    with pytest.warns(UserWarning, match="as arguments, or set JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS=1"):
        jax.eval_shape(megakernel(lambda x: x @ big), jnp.ones(4200))
    with warnings.catch_warnings(action="error"):
        jax.eval_shape(megakernel(lambda x, weight: x @ weight), jnp.ones(4200), big)


def test_the_module_does_not_grow_with_the_weights(run_python):
    script = """
        import jax, jax_mpk, numpy as np
        from toy_decoder import assert_close, normal
        jax.config.update("jax_default_matmul_precision", "highest")
        weight, x = normal(0, 1024, 1024), normal(1, 1024)
        for fn, args in [(lambda x, w: x @ w, (x, weight)), (lambda x: x @ weight, (x,))]:
            fast = jax.jit(jax_mpk.megakernel(fn))
            assert_close(fast(*args), x @ weight)
            print(len(fast.lower(*args).as_text()))
    """
    sizes = run_python(script, JAX_USE_SIMPLIFIED_JAXPR_CONSTANTS=1).split()
    assert len(sizes) == 2 and all(int(size) < 200_000 for size in sizes)


@pytest.mark.parametrize("in_axes", [(None, 0, 0, 0), (None, 1, 0, None), (None, None, 0, None)])
def test_vmap_is_one_kernel_that_shares_the_weights(in_axes):
    def batch(leaf, axis):
        return leaf if axis is None else jnp.stack([leaf, leaf + 1, leaf * 2], axis)

    args = [batch(leaf, axis) for leaf, axis in zip(arguments(), in_axes, strict=True)]
    fast = jax.vmap(megakernel(step), in_axes)
    assert_close(fast(*args), jax.vmap(step, in_axes)(*args))
    (kernel,) = kernels(fast, *args)
    assert [aval.shape for aval in kernel.in_avals[:2]] == [(WIDTH, WIDTH)] * 2


def test_vmap_leaves_unbatched_results_alone():
    fast = jax.vmap(megakernel(lambda x, count: (x * 2, count + 1)), (0, None), out_axes=(0, None))
    assert_close(fast(jnp.ones((3, 2)), jnp.int32(4)), (jnp.full((3, 2), 2.0), jnp.int32(5)))


def test_grad_says_that_this_is_for_inference():
    with pytest.raises(UnsupportedError, match="inference"):
        jax.grad(megakernel(lambda x: (x * x).sum()))(jnp.ones(3))


def test_a_gpus_plan_runs_on_the_cpu():
    args = jax.device_put(arguments(), jax.devices("cpu")[0])
    assert_close(megakernel(step, target="h100")(*args), step(*args))


def test_a_step_lowers_for_a_gpu_that_is_not_here():
    def lower(platform, target):
        return (
            jax.jit(megakernel(step, target=target)).trace(*arguments()).lower(lowering_platforms=(platform,))
        )

    assert "arch = 80" in lower("cuda", "a100").as_text()
    with pytest.raises(UnsupportedError, match="its target is the CPU"):
        lower("cuda", "cpu")
    with pytest.raises(UnsupportedError, match="not on tpu"):
        lower("tpu", "cpu")


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(ValueError, match="Unknown target 'h101'"):
        megakernel(step, target="h101")
    with pytest.raises(TypeError, match="target must be"):
        megakernel(step, target=90)
    with pytest.raises(TypeError, match="needs a function"):
        megakernel(weights())


@pytest.mark.backend
def test_threads_may_trace_and_call_one_step_at_once():
    fast, (params, cache, x, _) = megakernel(step), arguments()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda position: fast(params, cache, x, jnp.int32(position)), range(16)))
    jax_mpk.check(results)
    for position, result in enumerate(results):
        assert_close(result, step(params, cache, x, position))


def test_trace_takes_abstract_arguments_and_wrapped_functions():
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), arguments())
    jaxpr, args, out_tree = api.trace(megakernel(step), *shapes)
    assert args == jax.tree.leaves(shapes)
    assert "dot_general" in {eqn.primitive.name for eqn in jaxpr.eqns}
    assert out_tree.unflatten(["y", "cache"]) == ("y", "cache")
