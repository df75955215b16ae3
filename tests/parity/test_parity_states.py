"""Recurrent states: right over many steps, read once, and replaced in their own memory."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import assert_correct, in_float32, under_xla
from support.engines import compiled
from support.plans import card, plan_of
from support.tiers import slow, slow_but_for

import jax_mpk

LAYERS, HEADS, KEYS, VALUES, STEPS = 2, 6, 24, 32, 12


def selective(state, x, k):
    """Mamba-2's, with its sums along memory."""
    new = state * jax.nn.sigmoid(x[..., :1, None]) + k[..., None] * x[..., None, :]
    return x.at[..., : k.shape[-1]].add((new * jnp.cos(x[..., None, :])).sum(-1) * 0.1), new


def delta(state, x, k):
    """The gated delta rule, whose update needs a sum over the old state."""
    decayed = state * jax.nn.sigmoid(x.mean(-1))[..., None, None]
    error = x - jnp.einsum("bhk,bhkv->bhv", k, decayed)
    new = decayed + 0.5 * jnp.einsum("bhk,bhv->bhkv", k, error)
    return jnp.einsum("bhk,bhkv->bhv", k[..., ::-1], new) + x, new


def linear(state, x, k):
    """With no decay, read before it is updated, and frozen in some rows."""
    new = jnp.where(x[:, :1, :1, None] > 0, state + k[..., None] * x[..., None, :], state)
    return jnp.tanh(state.max(-2)) + x, new


def both_ways(state, x, k):
    """No task can own a row and a column."""
    new = 0.5 * state + k[..., None] * x[..., None, :]
    return jnp.tanh(new.sum(-2) + new.sum(-1)[..., :1]), new


def mixing_heads(state, x, k):
    """Each head's update needs another head's sums."""
    new = 0.5 * state + k[..., None] * jnp.roll(state.mean(-2), 1, 1)[..., None, :]
    return new.sum(-2) * 0.1 + x, new


def normalised(state, x, k):
    """A norm across slices lies between the sum and the update."""
    read = state.sum(-2)
    new = 0.5 * state + k[..., None] * (read / jnp.linalg.norm(read, axis=-1, keepdims=True))[..., None, :]
    return read * 0.1 + x, new


def transposing(state, x, k):
    new = 0.5 * state.reshape(*state.shape[:2], VALUES, KEYS).swapaxes(2, 3) + k[..., None]
    return new.sum(-2) * 0.1 + x, new


def stepped(cell, stacking):
    def layer(x, state):
        y, new = cell(state, x, jnp.sin(x[..., :KEYS]) * KEYS**-0.5)
        # Mixing the heads keeps one layer's sums out of the next one's slices.
        return (y + y.mean(1, keepdims=True) * 0.1).astype(x.dtype), new.astype(state.dtype)

    def step(states, x):
        if stacking == "scan":
            return jax.lax.scan(layer, x, states)
        states = list(states) if stacking == "list" else states
        for at in range(LAYERS):
            x, new = layer(x, states[at])
            states = [*states[:at], new, *states[at + 1 :]] if stacking == "list" else states.at[at].set(new)
        return x, states

    return step


def check(step, states, inputs, target):
    def run(engine, states, inputs):
        states, outputs = jax.tree.map(jnp.array, states), []
        for x in inputs:
            y, states = engine(states, x)
            outputs.append(np.asarray(y))
        return np.stack(outputs), states

    is_narrow = inputs.dtype.itemsize < 4
    wide = run(under_xla(step), *in_float32((states, inputs))) if is_narrow else None
    ours = run(compiled(step, donate=0, target=target), states, inputs)
    assert_correct(ours, run(under_xla(step), states, inputs), wide)


def drawn(stacking, batch, dtype):
    random = np.random.default_rng(batch)
    states = random.normal(size=(LAYERS, batch, HEADS, KEYS, VALUES)).astype(jnp.dtype(dtype))
    inputs = random.normal(size=(STEPS, batch, HEADS, VALUES)).astype(states.dtype)
    return list(states) if stacking == "list" else states, inputs


def recurrences(step, *args):
    return [stage.kind for stage in plan_of(step, *args).schedule.stages].count("recurrence")


@pytest.mark.parametrize(
    ("cell", "stacking", "batch", "dtype", "workers"),
    [
        (selective, "list", 1, "float32", 132),
        (selective, "scan", 3, "bfloat16", 5),
        (delta, "update", 3, "float32", 132),
        (delta, "list", 1, "bfloat16", 2),
        (linear, "scan", 3, "float32", 7),
        slow(delta, "scan", 16, "float32", 2),
        slow(selective, "update", 16, "float16", 3),
    ],
)
def test_a_state_is_updated_by_the_tasks_that_read_it(cell, stacking, batch, dtype, workers):
    step, (states, inputs) = stepped(cell, stacking), drawn(stacking, batch, dtype)
    assert recurrences(step, states, inputs[0]) == LAYERS
    check(step, states, inputs, card(workers=min(workers, card().workers)))


@pytest.mark.parametrize("cell", [both_ways, mixing_heads, normalised, transposing])
def test_a_state_that_no_task_can_own_is_still_right(cell):
    step, (states, inputs) = stepped(cell, "list"), drawn("list", 3, "float32")
    assert recurrences(step, states, inputs[0]) == 0
    check(step, states, inputs, card())


def test_a_state_whose_old_value_is_read_elsewhere_is_still_right():
    def step(states, x):
        y, new = stepped(delta, "list")(states, x)
        return y + states[0][:, :, 0], new

    states, inputs = drawn("list", 3, "float32")
    assert recurrences(step, states, inputs[0]) == LAYERS - 1
    check(step, states, inputs, card())


@pytest.mark.parametrize("seed", slow_but_for(range(16), [0]))
def test_a_state_stored_in_any_order_and_size(seed):
    random = np.random.default_rng(seed)
    cell, order = random.choice([selective, delta, linear, both_ways]), random.permutation(4)
    batch, heads, keys = (int(random.integers(1, most)) for most in (4, 9, 25))
    shape = batch, heads, keys, 4 * int(random.integers(8, 40))

    def step(stored, x):
        y, new = cell(stored.transpose(np.argsort(order)), x, jnp.sin(x[..., :keys]) * keys**-0.5)
        return y, new.transpose(order)

    state = random.normal(size=shape).astype(np.float32).transpose(order)
    inputs = random.normal(size=(STEPS, batch, heads, shape[-1])).astype(np.float32)
    check(step, state, inputs, card(workers=int(random.integers(1, card().workers))))


def convolved(states, x):
    window, gated = states
    window = jnp.concatenate([window, x[:, None]], 1)
    gated = 0.5 * gated + jnp.tanh((window * jnp.arange(4, dtype=x.dtype)[:, None]).sum(1))
    return gated[:, 1:] - gated.mean(), [window[:, 1:], gated]


@pytest.mark.parametrize(("batch", "dtype"), [(1, "float32"), (3, "bfloat16")])
def test_a_window_shifts_and_a_vector_decays(batch, dtype):
    def draw(*shape):
        return np.random.default_rng(shape).normal(size=shape).astype(jnp.dtype(dtype))

    check(convolved, [draw(batch, 3, 1100), draw(batch, 1100)], draw(STEPS, batch, 1100), card())


@pytest.mark.parametrize(
    ("step", "states", "x"),
    [
        (stepped(delta, "list"), [(1, HEADS, KEYS, VALUES)] * LAYERS, (1, HEADS, VALUES)),
        (stepped(selective, "scan"), (LAYERS, 1, HEADS, KEYS, VALUES), (1, HEADS, VALUES)),
        (convolved, [(1, 3, 1100), (1, 1100)], (1, 1100)),
    ],
)
def test_a_donated_state_is_never_copied(step, states, x):
    args = jax.tree.map(
        jnp.zeros, (states, x), is_leaf=lambda s: isinstance(s, tuple) and isinstance(s[0], int)
    )
    text = jax.jit(jax_mpk.megakernel(step), donate_argnums=0).lower(*args).compile().as_text()
    assert not re.findall(r"f32\[\d+,\S* copy\(", text)


@pytest.mark.host
@pytest.mark.parametrize("cell", [selective, delta])
def test_a_large_state_is_read_once(cell):
    shapes = (8, 64, 128, 128), (8, 64, 128), (8, 64, 128)
    report = jax_mpk.explain(cell, *(jax.ShapeDtypeStruct(s, jnp.float32) for s in shapes), target="h100")
    assert report.bytes_read < 1.1 * 4 * np.prod(shapes[0]) and not report.slow_paths
