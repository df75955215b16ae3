"""Products that decode losslessly packed weights as they read them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import to_host
from support.engines import compiled
from support.packed import awkward, bits_of
from support.plans import always_wide, card, on_warpgroups, plan_of
from support.tiers import slow

import jax_mpk


def streamed(fn, *args, target=None):
    """Runs `fn`, all of whose products must read packed weights through the ring."""
    stages = plan_of(fn, *args, target=target).schedule.stages
    formats = [stage.call.whole.format for stage in stages if stage.call]
    assert formats and all(format.is_lossless for format in formats)
    return compiled(fn, target=target or card())


def product(spelling, x, weights):
    return jnp.einsum(spelling, x, weights, preferred_element_type="float32", precision="highest")


@pytest.mark.parametrize(
    ("rows", "dtype", "changes"),
    [
        (8, "bfloat16", {}),
        (40, "bfloat16", {"workers": 7}),
        (3, "float32", {"workers": 7}),
        slow(1, "bfloat16", {"workers": 3}),
        slow(13, "bfloat16", {"shared_bytes": 99 << 10}),
        slow(64, "bfloat16", {}),
        pytest.param(176, "bfloat16", {"workers": 3}, marks=pytest.mark.cuda),
    ],
)
def test_a_product_sees_every_weight_exactly(rows, dtype, changes):
    """Rows of an identity matrix read the weights back, in both layouts."""
    weights = awkward(528, 528)
    packed, target = jax_mpk.pack(weights), always_wide(card(**changes)) if rows > 16 else card(**changes)
    target = on_warpgroups(target) if rows > 64 else target

    def both(x, packed):
        return [product(spelling, x, jax_mpk.unpack(packed)) for spelling in ("mk,kn->mn", "mk,nk->mn")]

    pieces = jnp.split(jnp.eye(-(-528 // rows) * rows, 528, dtype=dtype), -(-528 // rows))
    step = streamed(both, pieces[0], packed, target=target)
    along_n, along_k = np.concatenate([to_host(jnp.stack(step(x, packed))) for x in pieces], 1)[:, :528]
    np.testing.assert_array_equal(along_n, weights.astype(np.float32))
    np.testing.assert_array_equal(along_k, weights.astype(np.float32).T)


def gated(x, weights, _):
    return jnp.maximum(*jnp.split(product("mk,nk->mn", x, weights[1]), 2, -1))


def siblings(x, weights, _):
    return jnp.maximum(product("mk,nk->mn", x, weights[0]), product("mk,nk->mn", x, weights[2]))


def experts(x, weights, chosen):
    return product("mk,menk->men", x, weights[chosen])


def summed_experts(x, weights, chosen):
    return product("mek,mekn->mn", jnp.stack([x, 2 * x], 1), weights[chosen])


def every_expert(x, weights, _):
    return product("mk,enk->men", x, weights)


def heads(x, weights, _):
    return product("mhd,hdn->mn", x.reshape(-1, 8, 64), weights[0].reshape(8, 64, 512)[:, :, 32:])


def scaled(x, weights, _):
    return product("mk,nk->mn", x, weights[0] * jnp.asarray(np.tile([[1], [2]], (256, 1)), "bfloat16"))


def scanned(x, weights, _):
    return jax.lax.map(lambda layer: product("mk,nk->mn", x, layer), weights)


SPELLINGS = [gated, siblings, experts, summed_experts, every_expert, heads, scaled, scanned]


def stack_and_rows(rows):
    """Sums of these are exact but for the few escapes, which are tiny."""
    generator = np.random.default_rng(0)
    weights = generator.choice([-3, -1, 0, 1, 2, 2.0**-30], (3, 512, 512), p=[*[0.1998] * 5, 0.001])
    x = generator.integers(-2, 3, (rows, 512)).astype(jnp.bfloat16)
    return x, weights.astype(jnp.bfloat16), generator.integers(0, 3, (rows, 2), np.int32)


@pytest.mark.parametrize("rows", [2, slow(24)])
def test_other_spellings_stream_too(rows):
    x, weights, chosen = stack_and_rows(rows)

    def step(x, weights, chosen):
        return [spelling(x, jax_mpk.unpack(weights), chosen) for spelling in SPELLINGS]

    arguments = x, jax_mpk.pack(weights), chosen
    found = streamed(step, *arguments, target=always_wide())(*arguments)
    for spelling, ours, wanted in zip(SPELLINGS, found, jax.jit(step)(x, weights, chosen), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-3, rtol=0, err_msg=spelling.__name__)


def test_matrices_may_be_chosen_before_they_are_unpacked_or_be_closed_over():
    x, weights, chosen = stack_and_rows(2)
    packed = jax_mpk.pack(weights)

    def step(x, chosen):
        picked = jax_mpk.unpack(jax.tree.map(lambda array: array[chosen], packed))
        layers = jax.lax.map(lambda layer: product("mk,kn->mn", x, jax_mpk.unpack(layer)), packed)
        return product("mk,menk->men", x, picked), layers

    for ours, wanted in zip(streamed(step, x, chosen)(x, chosen), jax.jit(step)(x, chosen), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=1e-3, rtol=0)


def test_what_cannot_stream_is_right_and_noted():
    x, weights, _ = stack_and_rows(2)

    def step(x, packed):
        whole, backwards = jax_mpk.unpack(packed), jax_mpk.unpack(jax.tree.map(lambda a: a[:, ::-1], packed))
        attended = jax.nn.softmax(product("mk,nk->mn", x[:, :64] / 16, whole[0, :, :64])) @ whole[1, :, :64]
        return product("mk,nk->mn", x, whole[0, 8:-8]), product("mk,nk->mn", x, backwards[1]), attended

    packed = jax_mpk.pack(weights)
    with jax.default_matmul_precision("highest"):
        for ours, wanted in zip(compiled(step)(x, packed), jax.jit(step)(x, packed), strict=True):
            np.testing.assert_allclose(ours, wanted, atol=1e-3, rtol=1e-5)
    assert "across its blocks" in str(jax_mpk.explain(step, x, packed, target="h100"))


def test_rows_that_are_looked_up_keep_every_bit():
    weights = awkward(528, 528)
    bits_of(weights)[5, :4] = [0x0001, 0xFF80, 0x7FA1, 0x8000]
    rows = np.random.default_rng(0).permutation(528).astype(np.int32)
    found = compiled(lambda packed, rows: jax_mpk.unpack(packed)[rows])(jax_mpk.pack(weights), rows)
    np.testing.assert_array_equal(bits_of(found), bits_of(weights)[rows])
