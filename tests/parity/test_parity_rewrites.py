"""Programs that a careless rewrite would change: spelled-out roundings, and scales that prevent overflow."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.comparison import assert_correct, to_host
from support.engines import compiled
from support.plans import card, plan_of

BF16, F32 = jnp.bfloat16, jnp.float32
GENERATOR = np.random.default_rng(0)
X, W, GAIN = (GENERATOR.normal(size=shape).astype(F32) for shape in [(2, 256), (256, 512), (512,)])
CODES = GENERATOR.integers(-127, 128, W.shape).astype(np.int8)


def as_written(fn):
    """XLA on the CPU, with every rounding kept."""
    step = jax.jit(fn, compiler_options={"xla_allow_excess_precision": False})
    return lambda *args: step(*jax.device_put(args, jax.devices("cpu")[0]))


def wide_dot(x, w):
    return jnp.dot(x, w, preferred_element_type=F32)


def normed(x):
    return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def roundings_of_activations(x, w):
    high = normed(x).astype(BF16)
    low = (normed(x) - high.astype(F32)).astype(BF16)
    held = lax.optimization_barrier(high * high[::-1])
    return wide_dot(high, w) + wide_dot(low, w), wide_dot(normed(-x).astype(BF16), w), held.astype(F32) * 3


def roundings_of_weights(x, codes, gain):
    scales = jnp.abs(gain).reshape(2, 1, 256).repeat(2, -1)
    grouped = (codes.reshape(2, 128, 512) * scales).astype(BF16).reshape(256, 512)
    sums = jnp.einsum("mgk,gkn->mgn", x.reshape(2, 2, 128), codes.reshape(2, 128, 512).astype(F32))
    return (
        wide_dot(x.astype(BF16), (codes * gain).astype(BF16)),
        wide_dot(x.astype(BF16), (codes.reshape(512, 256) * gain[:, None]).astype(BF16).T),
        wide_dot(x.astype(BF16), grouped),
        (sums.astype(BF16).astype(F32) * scales[:, 0]).sum(1),
    )


def roundings_in_attention(x, w):
    keys, values = w.T[:, :32], w.T[:, 32:64]

    def attend(query, of_scores, of_shares):
        return of_shares(jax.nn.softmax(of_scores(query @ keys.T))) @ values

    def coarse(y):
        return y.astype(BF16).astype(F32)

    return attend(x[:, :32], coarse, lambda y: y), attend(x[:, 32:64], lambda y: y, coarse)


def scales_of_activations(x, w):
    top = jnp.abs(x).max(-1, keepdims=True)
    return (
        (x / top) @ w,
        (x * (1 / top)) @ w,
        (x * lax.rsqrt(top)) @ w,
        jnp.abs(x / 8) * jnp.exp(-top / 1e36) @ w,
    )


def scales_of_weights(x, w, gain):
    return (
        x @ (w * gain),
        x @ (w / jnp.abs(w).max()),
        (w.reshape(512, 256) * gain[:, None]) @ x[0],
        x @ (w * 1e-36),
        (jnp.abs(w) * gain[0]).sum(0),
    )


def other_result_types(x, codes):
    a, b = x[0, :16], x[1, :16] * 9
    mixed = lax.dot(a * 4, codes[0, :16], preferred_element_type=jnp.int32)
    return mixed, *(lax.dot(a, b, preferred_element_type=dtype) for dtype in (jnp.int32, jnp.int8, bool))


@pytest.mark.parametrize(
    ("fn", "args"),
    [
        (roundings_of_activations, (X, W.astype(BF16))),
        (roundings_of_weights, (X, CODES, GAIN)),
        (roundings_in_attention, (X, W)),
        (scales_of_activations, (X * 1e37, W)),
        (scales_of_weights, (X, W * 1e37, np.abs(GAIN) * 1e-36 + 1e-36)),
        (other_result_types, (X, CODES)),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_the_value_is_the_programs(fn, args):
    want = as_written(fn)(*args)
    assert all(np.isfinite(result).all() for result in want)
    assert_correct(compiled(fn, target=card())(*args), want)


NORMS = {
    "rsqrt": normed,
    "sqrt": lambda x: x / jnp.sqrt((x**2).mean(-1, keepdims=True) + 1e-6),
    "pow": lambda x: x * (jnp.square(x).mean(-1, keepdims=True) + 1e-6) ** -0.5,
    "length": lambda x: x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-6),
    "centred": lambda x: normed(x - x[:, :1]),
}


@pytest.mark.host
@pytest.mark.parametrize("name", NORMS)
def test_a_norms_scale_follows_the_product(name):
    plan = plan_of(lambda x, w: NORMS[name](x).astype(BF16) @ w, X, W.astype(BF16))
    (product,) = (stage for stage in plan.schedule.stages if stage.kind == "product")
    (operand,) = (phase for phase in product.prologue if phase.buffer is product.call.x)
    assert operand.step == 0  # it waits for no reduction


def test_a_norm_that_overflows_gives_what_the_program_gives():
    def project(x, w):
        return normed(x) @ w

    x = np.stack([X[0] * 1e37, np.where(np.arange(256) == 3, np.inf, X[1]), X[1]]).astype(F32)
    got = to_host(compiled(project, target=card())(x, W))
    assert not got[0].any() and np.isnan(got[1]).all()
    assert_correct(got, as_written(project)(x, W))


def at_least_the_tenth(x, weight):
    logits = x @ weight
    return logits >= jax.lax.top_k(logits, 10)[0][-1]


def at_least_a_distant_tenth(x, weight):
    logits = x @ weight
    return logits >= jax.lax.fori_loop(0, 600, lambda _, t: jnp.sin(t), jax.lax.top_k(logits, 10)[0][-1])


@pytest.mark.host
@pytest.mark.parametrize("step", [at_least_the_tenth, at_least_a_distant_tenth])
def test_a_sum_that_is_compared_with_its_own_threshold_is_added_up_in_one_order(step):
    plan = plan_of(step, np.zeros(48, np.float32), np.zeros((48, 1001), np.float32))
    sums = [p for stage in plan.schedule.stages for p in stage.prologue if p.over and p.over.size == 48]
    assert len({(phase.buffer.shape, phase.spread) for phase in sums}) == 1


def test_a_threshold_keeps_exactly_as_many_as_it_counted():
    step, random = compiled(at_least_the_tenth), np.random.default_rng(0)
    for _ in range(20):
        assert step(*(random.normal(size=shape).astype(np.float32) for shape in (48, (48, 1001)))).sum() == 10
