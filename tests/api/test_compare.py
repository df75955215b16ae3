"""`compare` tells right from wrong, and times the whole of a step and nothing else."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jax_mpk
from jax_mpk.comparison import summary
from jax_mpk.comparison.agreement import judge
from jax_mpk.comparison.flat_step import FlatStep
from jax_mpk.comparison.loop import Loop
from jax_mpk.comparison.reference import in_float32


@pytest.fixture(autouse=True)
def _brief_timings(monkeypatch):
    monkeypatch.setattr(summary, "_ENGINE_SECONDS", 0)


def normal(*shape, dtype=jnp.bfloat16):
    return jnp.asarray(np.random.default_rng(shape).normal(size=shape).astype(dtype))


def decode(weights, cache, x, *, scale=1.0):
    row = jnp.tanh(x @ weights["w"] * scale)
    cache = {"rows": cache["rows"].at[cache["cursor"]].set(row), "cursor": cache["cursor"] + 1}
    return (cache["rows"] @ x).argmax(), "a label", cache, weights


def arguments():
    return {"w": normal(64, 64) / 8}, {"rows": normal(8192, 64), "cursor": jnp.int32(3)}, normal(64)


def test_a_step_is_checked_and_timed_and_its_arguments_are_left_alone():
    args = arguments()
    found = jax_mpk.compare(decode, *args, donate_argnums=1, scale=0.5)
    assert found.agrees and 0 < found.error <= found.allowed < 0.02 and not found.notes
    assert found.speedup == found.xla_us / found.mpk_us > 0
    assert re.fullmatch(r"The results match XLA's: .*\nA step on .* us, against .* under XLA.*", str(found))
    jax.tree.map(np.testing.assert_array_equal, args, arguments())


def test_a_wrong_slot_of_a_long_cache_is_unmistakable(monkeypatch):
    def wrong(step, **_):
        return lambda *arrays: [x.at[3].multiply(1.1) if len(x.shape) == 2 else x for x in step(*arrays)]

    monkeypatch.setattr(jax_mpk, "megakernel", wrong)
    with pytest.warns(UserWarning, match=r"differ from XLA's:\n  result\[2\]\['rows'\]: off by"):
        found = jax_mpk.compare(decode, *arguments())
    assert not found.agrees and found.error == pytest.approx(0.1, rel=0.1)
    assert str(found).startswith("THE RESULTS DIFFER") and "needs donate_argnums" in str(found)


def test_a_module_is_compared_and_not_updated():
    model = nnx.MultiHeadAttention(2, 16, decode=True, rngs=nnx.Rngs(0))
    model.init_cache((1, 8, 16))
    args = model, np.ones((1, 1, 16), np.float32)
    found = jax_mpk.compare(lambda model, x: model(x), *args, donate_argnums=0)
    assert found.agrees and found.allowed == 1e-4 and model.cache_index[...] == 0
    assert len(FlatStep(lambda model, x: model(x), args, donate_argnums=0).carried) == 3


def test_keys_weak_types_and_what_is_left_to_xla():
    def step(key, total, x):
        key, drawn = jax.random.split(key)
        return key, drawn, total + jnp.fft.rfft(x).real.sum()

    args = jax.random.key(0), jnp.asarray(1.0), normal(8, dtype="f")
    assert jax_mpk.compare(step, *args, donate_argnums=(0, 1), fallback=True).agrees


def test_a_cursor_is_not_taken_for_a_token():
    step = FlatStep(decode, arguments(), donate_argnums=(0, 1))
    assert [step.names[at] for at in step.carried] == ["result[2]['cursor']", "result[2]['rows']"]
    assert step.computed == [0, 1, 2]


def test_each_run_carries_the_state_on_and_restarts_its_counters():
    seen = []

    def step(state, x):
        jax.debug.callback(lambda total, count: seen.append((int(total), int(count))), *state)
        return state[0] + x, state[1] + 1

    flat = FlatStep(step, ((jnp.float32(0), jnp.int32(5)), jnp.float32(2)), donate_argnums=0)
    Loop(flat, "xla", steps=2).microseconds(flat.arrays, repeats=1)
    jax.effects_barrier()
    assert sorted(seen) == [(0, 5), (2, 6), (4, 5), (6, 6), (8, 5), (10, 6)]


@pytest.mark.parametrize("donated", [(), 1])
def test_xla_can_neither_hoist_nor_drop_work_and_copies_no_more_than_it_must(donated):
    loop = Loop(
        FlatStep(
            decode, jax.tree.map(lambda x: x * np.float32(1) if x.ndim else x, arguments()), {}, donated
        ),
        "xla",
        4,
    )
    text = loop.compile().as_text()
    counted = [line for line in text.splitlines() if re.search(r" (dot|tanh)\(", line)]
    assert len(counted) >= 3 and not re.search(r" (dot|tanh)\(|tanh.*fusion\(", text.partition("ENTRY")[2])
    assert not re.search(r"f32\[64,64\]\S* copy\(", text)
    assert not donated or not re.search(r"f32\[8192,64\]\S* copy\(", text)


def test_the_reference_widens_the_types_that_a_step_spells_out():
    def step(x):
        def add(total, term):
            return jax.lax.cond(term > 0, jnp.add, jnp.subtract, total, term.astype(jnp.bfloat16)), total

        bits = jax.lax.bitcast_convert_type(x.astype(jnp.bfloat16), jnp.uint16)
        return jax.lax.scan(add, jnp.bfloat16(256), x)[0], bits, jnp.zeros(2, jnp.bfloat16).at[0].add(1)

    x = jnp.ones(9)
    total, bits, added = in_float32(FlatStep(step, [x]).jaxpr)(x)
    assert (float(step(x)[0]), float(total), int(bits[0]), added.tolist()) == (256, 265, 0x3F80, [1, 0])


@pytest.mark.parametrize(
    ("result", "changed", "faults", "notes"), [(0, 1, 0, 1), (0, 9, 1, 0), (1, 1, 1, 0), (2, 1, 1, 0)]
)
def test_only_a_few_choices_from_floats_may_differ(result, changed, faults, notes):
    step = FlatStep(lambda x, n: (x.argmax(1), n + 1, x * 2), (normal(16, 8), jnp.arange(16)))
    xla = step.function("xla")(*step.arrays)
    ours = list(xla)
    ours[result] = xla[result].at[:changed].add(np.nan if result == 2 else 1)
    found = judge(step, step.arrays, ours, xla, xla)
    assert (len(found.faults), len(found.notes)) == (faults, notes)


def test_bad_arguments_are_named():
    weights, cache, x = arguments()
    with pytest.raises(TypeError, match=r"argument \[0\]\['w'\] is a ShapeDtypeStruct"):
        jax_mpk.compare(decode, jax.eval_shape(lambda: weights), cache, x)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: jax_mpk.compare(decode, weights, cache, x))(x)
    with pytest.raises(ValueError, match="3 positional arguments"):
        jax_mpk.compare(decode, weights, cache, x, donate_argnums=3)
    with pytest.raises(ValueError, match="computes no array"):
        jax_mpk.compare(lambda x: x, x)
    x.delete()
    with pytest.raises(ValueError, match=r"argument \[2\] has been deleted"):
        jax_mpk.compare(decode, weights, cache, x)
