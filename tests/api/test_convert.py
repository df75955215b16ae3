import jax
import jax.numpy as jnp
import pytest
from flax import linen, nnx
from toy_decoder import SLOTS, WIDTH, assert_close, normal

from jax_mpk import convert, megakernel

INPUTS = [normal(seed, 1, 1, WIDTH) for seed in range(3)]


def nnx_attention():
    model = nnx.MultiHeadAttention(4, WIDTH, decode=True, rngs=nnx.Rngs(0))
    model.init_cache((1, SLOTS, WIDTH))
    return model


class Tally(nnx.Variable):
    pass


class Counter(nnx.Module):
    def __init__(self):
        self.total = Tally(jnp.zeros(()))

    def add(self, amount):
        self.total[...] += amount
        return self.total[...]


@pytest.mark.backend
def test_an_nnx_module_decodes_and_keeps_its_own_cache(monkeypatch):
    model = nnx_attention()
    step, weights, cache = convert(model)
    assert {id(leaf) for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))} <= set(map(id, weights))
    merges, merge = [], nnx.merge
    monkeypatch.setattr(nnx, "merge", lambda *args, **kwargs: merges.append(1) or merge(*args, **kwargs))
    fast = jax.jit(megakernel(step), donate_argnums=1)
    for x in INPUTS:
        y, cache = fast(weights, cache, x)
        assert_close(y, model(x))
    assert len(merges) == 1  # no module is rebuilt or flattened for each token


@pytest.mark.backend
def test_a_linen_module_decodes():
    model = linen.MultiHeadAttention(4, decode=True)
    variables = model.init(jax.random.key(0), jnp.zeros((1, SLOTS, WIDTH)))
    step, weights, cache = convert(model, variables)
    fast = jax.jit(megakernel(step), donate_argnums=1)
    for x in INPUTS:
        y, cache = fast(weights, cache, x)
        expected, updated = model.apply(variables, x, mutable="cache")
        variables |= updated
        assert_close((y, cache), (expected, jax.tree.leaves(updated)))


def test_an_abstract_module_converts():
    step, weights, cache = convert(nnx.eval_shape(nnx_attention))
    y, _ = jax.eval_shape(step, weights, cache, INPUTS[0])
    assert y.shape == INPUTS[0].shape


def test_state_outside_the_cache_is_never_lost_silently():
    step, weights, cache = convert(Counter(), method="add")
    with pytest.raises(ValueError, match=r"assigns to total.*cache="):
        step(weights, cache, 2.0)
    step, weights, cache = convert(Counter(), method=Counter.add, cache=Tally)
    _, cache = step(weights, cache, 2.0)
    assert step(weights, cache, 3.0)[0] == 5


def test_a_linen_cache_that_was_left_out_is_named():
    model = linen.MultiHeadAttention(4, decode=True)
    variables = model.init(jax.random.key(0), jnp.zeros((1, SLOTS, WIDTH)))
    step, weights, cache = convert(model, {"params": variables["params"]})
    with pytest.raises(ValueError, match=r"cached_key.*Initialise"):
        step(weights, cache, INPUTS[0])


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((linen.Dense(2),), "module, variables"),
        ((Counter(), {}), "its own arrays"),
        ((print,), "no conversion"),
    ],
)
def test_what_cannot_be_converted_gets_its_cure(args, message):
    with pytest.raises(TypeError, match=message):
        convert(*args)
