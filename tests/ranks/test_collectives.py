"""Each collective gives what XLA's does, on CPU devices."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from meshes import decode, decode_many, decoder_arguments, mesh_of, on_each_rank
from support.comparison import assert_correct, in_float32
from support.random_programs import random_program
from support.tiers import slow_but_for

import jax_mpk
from jax_mpk import UnsupportedError, megakernel, runtime


def every_collective(axes, size):
    def step(x):
        tiles = x[:size]
        return [
            lax.psum(x, axes) + x,
            lax.pmax(x, axes),
            lax.pmin(x[0, 0], axes),
            lax.axis_index(axes),
            lax.all_gather(x, axes, axis=1),
            lax.all_gather(x, axes, axis=1, tiled=True)[2:, 5:],
            lax.psum_scatter(tiles, axes),
            lax.psum_scatter(x, axes, scatter_dimension=1, tiled=True),
            lax.all_to_all(tiles, axes, 0, 1),
            lax.all_to_all(x, axes, 1, 0, tiled=True),
            lax.all_to_all(x, axes, 1, 1, tiled=True),
            lax.ppermute(x, tuple(sorted(axes)), [(at, at + 1) for at in range(size - 1)]),
        ]

    return step


def assert_same_as_xla(step, mesh, *args, target=None):
    ours, xla = (on_each_rank(fn, mesh)(*args) for fn in (megakernel(step, target=target), step))
    for number, (got, wanted) in enumerate(zip(jax.tree.leaves(ours), jax.tree.leaves(xla), strict=True)):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        assert np.asarray(got).tobytes() == np.asarray(wanted).tobytes(), number


def integers(*shape):
    return np.random.default_rng(0).integers(-20, 20, shape, np.int32)


@pytest.mark.parametrize(
    ("sizes", "axes", "size", "target"),
    [
        ((3, 1), "a", 3, "h100"),
        ((2, 4), "b", 4, None),
        ((2, 4), "a", 2, None),
        ((2, 4), ("b", "a"), 8, "h100"),
    ],
)
def test_every_collective_over_any_axes(sizes, axes, size, target):
    mesh = mesh_of(*sizes, names=("a", "b"))
    assert_same_as_xla(every_collective(axes, size), mesh, integers(mesh.size, 9, 24), target=target)


def test_groups_of_an_axis():
    def step(x):
        groups = {"axis_index_groups": [[3, 0], [1, 2]]}
        return (
            lax.psum(x, "r", **groups),
            lax.all_gather(x, "r", **groups),
            lax.psum_scatter(x, "r", **groups),
        )

    assert_same_as_xla(step, mesh_of(4), integers(4, 2, 5))


def test_a_broadcast_from_one_rank():
    x = integers(4, 5)
    ours = on_each_rank(megakernel(lambda x: lax.pbroadcast(x, "r", 2)), mesh_of(4))(x)
    np.testing.assert_array_equal(ours, x[[2] * 4])


def test_every_type_and_a_part_of_many_tasks():
    def step(x):
        kinds = jnp.bfloat16, jnp.float16, jnp.float32, jnp.int8, jnp.complex64
        sums = [lax.psum(x[:7].astype(kind), "r") for kind in kinds]
        return *sums, lax.all_gather(x[:3] > 0, "r"), lax.psum(x, "r"), lax.psum(jnp.ones(3), "r")

    assert_same_as_xla(step, mesh_of(2), integers(2, 20_011))


def test_gathered_floats_keep_every_bit():
    patterns = np.arange(1 << 16, dtype=np.uint16).reshape(2, -1)
    gathered = on_each_rank(megakernel(lambda x: lax.all_gather(x, "r")), mesh_of(2))(
        patterns.view(jnp.bfloat16)
    )
    np.testing.assert_array_equal(np.asarray(gathered).view(np.uint16), [patterns] * 2)


def test_a_sum_is_in_rank_order():
    parts = np.float32([[1e8], [1], [-1e8], [1]])
    np.testing.assert_array_equal(on_each_rank(megakernel(lambda x: lax.psum(x, "r")), mesh_of(4))(parts), 1)


def test_a_softmax_over_a_cache_that_the_ranks_divide():
    def step(query, keys, values):
        scores = keys @ query
        shares = jnp.exp(scores - lax.pmax(scores.max(), "r"))
        whole = jax.nn.softmax(lax.all_gather(scores, "r", tiled=True)) @ lax.all_gather(
            values, "r", tiled=True
        )
        return (
            lax.psum(shares @ values, "r") / lax.psum(shares.sum(), "r"),
            whole,
            jax.nn.softmax(scores) @ values,
        )

    rng, mesh = np.random.default_rng(0), mesh_of(2)
    args = [rng.normal(size=shape).astype(np.float32) for shape in [(2, 64), (2, 1024, 64), (2, 1024, 64)]]
    xla = on_each_rank(step, mesh)(*args)
    assert_correct(on_each_rank(megakernel(step, target="h100"), mesh)(*args), xla, xla)


def test_a_permutation_over_axes_out_of_order_is_refused():
    step = megakernel(lambda x: lax.ppermute(x, ("b", "a"), [(0, 1)]))
    with pytest.raises(UnsupportedError, match="not in the mesh's order"):
        on_each_rank(step, mesh_of(2, 2, names=("a", "b")))(integers(4, 3))


def test_an_axis_of_vmap_is_refused():
    with pytest.raises(UnsupportedError, match="'rows' is not one of a shard_map"):
        jax.vmap(megakernel(lambda x: lax.psum(x, "rows")), axis_name="rows")(jnp.ones((2, 3)))


@pytest.mark.parametrize(
    ("ranks", "dtype", "target"),
    [(2, jnp.bfloat16, "h100"), (4, jnp.float32, "h100"), (8, jnp.float32, None)],
)
def test_a_decoder_over_hundreds_of_steps_with_skewed_ranks(ranks, dtype, target):
    mesh, args = mesh_of(ranks), decoder_arguments(dtype)
    fast, plain = decode_many(megakernel(decode, target=target), mesh, 200), decode_many(decode, mesh, 200)
    with runtime.options(chaos_seed=ranks):
        jax_mpk.check(ours := fast(*args))
    assert_correct(ours, plain(*args), plain(*in_float32(args)))
    assert len({logits.tobytes() for logits in np.asarray(ours[0])}) == 1
    assert np.asarray(fast(*args)[0]).tobytes() == np.asarray(ours[0]).tobytes()


@pytest.mark.parametrize("seed", slow_but_for(range(60), quick=range(3)))
def test_a_random_program_with_collectives(seed):
    ranks, target = [2, 3, 4][seed % 3], [None, "h100"][seed % 2]
    (program, args), mesh = random_program(seed, ranks), mesh_of(ranks)
    args = jax.tree.map(lambda x: np.stack([np.roll(x, rank) for rank in range(ranks)]), args)
    with runtime.options(chaos_seed=seed):
        jax_mpk.check(ours := on_each_rank(megakernel(program, target=target), mesh)(*args))
    plain = on_each_rank(program, mesh)
    fused, wide = plain(*args), None if args[0][0].dtype == np.float32 else plain(*in_float32(args))
    try:
        assert_correct(ours, fused, wide)
    except AssertionError:
        # As on one device, XLA's fused code is wrong on a few programs, and differs from its unfused code.
        unfused = plain.__wrapped__(*args)
        with pytest.raises(AssertionError):
            assert_correct(fused, unfused, wide)
        assert_correct(ours, unfused, wide)
