"""`pack` and `unpack` under XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from support.packed import awkward, bits_of

import jax_mpk
from jax_mpk.packing import Packed


def assert_survives(weights):
    packed = jax_mpk.pack(weights)
    assert isinstance(packed, Packed) and packed.shape == weights.shape
    np.testing.assert_array_equal(bits_of(jax_mpk.unpack(packed)), bits_of(weights))
    return packed


def test_every_pattern_survives_in_spilled_blocks():
    weights = np.random.default_rng(0).standard_normal((1024, 2048)).astype(jnp.bfloat16)
    bits_of(weights)[:32] = np.arange(1 << 16).reshape(32, 2048)
    assert assert_survives(weights).nbytes < 0.9 * weights.nbytes


@pytest.mark.slow
def test_every_pattern_survives_in_a_window_or_as_an_escape():
    """Each lies alone in a block of numbers that fix the window."""
    exponents = np.arange(256, dtype=np.uint16)[:, None]
    patterns = exponents << 7 | np.arange(256) % 128 | np.arange(256) // 128 << 15
    bits = np.full((256, 16, 256, 16), 142 << 7, np.uint16)
    bits[:, 3, :, 5] = patterns
    packed = jax_mpk.pack(bits.reshape(-1, 4096).view(jnp.bfloat16))
    assert np.count_nonzero(np.asarray(packed.escapes) & 255) == (256 - 15) * 256 - 2
    np.testing.assert_array_equal(bits_of(jax_mpk.unpack(packed)).ravel(), bits.ravel())


@pytest.mark.parametrize("shape", [(512, 528), (3, 256, 400)])
def test_outliers_zeros_and_subnormals_survive(shape):
    weights = awkward(*shape)
    bits_of(weights).reshape(-1)[::30011][:6] = [0x0001, 0x807F, 0x7F80, 0xFF80, 0x7FA1, 0x8000]
    escapes = np.asarray(assert_survives(weights).escapes)
    kinds = escapes == 0, (escapes > 0) & (escapes & 255 == 0), (escapes & 255 > 0) & (escapes >> 16 > 0)
    assert all(kind.any() for kind in kinds)


@pytest.mark.parametrize("shape", [(1024, 8, 64), (8, 64, 1024)])
def test_an_axis_of_heads_joins_its_features(shape):
    weights = np.random.default_rng(0).standard_normal(shape).astype(jnp.bfloat16)
    packed = assert_survives(weights)
    assert sorted(packed.escapes.shape) == [32, 64] and packed.nbytes < 0.77 * weights.nbytes


def test_what_would_not_gain_stays_as_it_is():
    noise = np.random.default_rng(0).integers(1 << 16, size=(512, 528), dtype=np.uint16).view(jnp.bfloat16)
    tree = {
        "noise": noise,
        "small": jnp.ones((64, 64), "bfloat16"),
        "ragged": jnp.ones((1001, 512), "bfloat16"),
        "vector": jnp.ones(1 << 20, "bfloat16"),
        "wide": jnp.ones((512, 528), "float32"),
        "packed": jax_mpk.pack(awkward(512, 528)),
        "others": ["text", 3, None],
    }
    assert all(a is b for a, b in zip(*map(jax.tree.leaves, (jax_mpk.pack(tree), tree)), strict=True))


def test_a_flax_model_packs_and_runs():
    model = nnx.Linear(512, 528, param_dtype=jnp.bfloat16, rngs=nnx.Rngs(0))
    packed, x = jax_mpk.pack(model), jnp.ones(512, "bfloat16")
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(packed)) < 0.78 * model.kernel[...].nbytes
    np.testing.assert_array_equal(jax_mpk.unpack(packed)(x), model(x))


def test_a_stack_can_be_scanned_and_mapped():
    weights = awkward(3, 256, 400)
    packed = jax_mpk.pack(weights)
    for found in (jax.lax.map(jax_mpk.unpack, packed), jax.vmap(jax_mpk.unpack)(packed)):
        np.testing.assert_array_equal(found, weights)


def test_shapes_give_shapes():
    weights = np.random.default_rng(0).standard_normal((512, 528)).astype(jnp.bfloat16)
    shape = jax.ShapeDtypeStruct(weights.shape, weights.dtype)
    assert jax_mpk.pack(shape) == jax.eval_shape(lambda packed: packed, jax_mpk.pack(weights))
    assert jax_mpk.unpack(jax_mpk.pack(shape)) == shape


def test_misuse_is_named():
    weights = awkward(512, 528)
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(jax_mpk.pack)(weights)
    for damage in (lambda array: array.astype("float32"), lambda array: array[:2]):
        with pytest.raises(TypeError, match="which pack did not make"):
            jax_mpk.unpack(jax.tree.map(damage, jax_mpk.pack(weights)))
