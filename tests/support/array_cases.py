"""Every primitive that moves or combines elements, with the indices out of range too."""

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_mpk
from support.case import case, ints
from support.case import whole_numbers as numbers
from support.packed import awkward

CASES = []
MODES = ("clip", "fill")
TRICKY = np.asarray([3, -0.0, 0, -1, np.inf, 3, -np.inf, 2, 0, 3, -5], np.float32)


@case(CASES, numbers(3, 4, 6, limit=999))
def views(x):
    return (
        (x.reshape(6, 12), x.T.reshape(9, 8).T, lax.reshape(x, (8, 9), (2, 0, 1)), x[:, None, 1:2].squeeze()),
        (x[1:, ::-1, 1::2], lax.slice(x, (0, 1, 1), (3, 4, 6), (2, 2, 3)), jnp.split(x, [1, 1, 5], 2)),
        (jnp.unstack(x, axis=1), jnp.tile(x[0], (2, 1, 3)), jnp.repeat(x, 2, 1), jnp.roll(x, 5)),
        (jnp.concatenate([x, x[:, :0], -x[:, :1]], 1), jnp.stack([x, x + 1], -1).reshape(3, -1)),
        (lax.pad(x, x[0, 0, 0], [(1, 0, 0), (-1, 2, 1), (2, -3, 2)]), jnp.pad(x[0], 2, "edge"), jnp.tril(x)),
        jnp.stack([x.ravel()[n % 72] for n in range(130)]),
    )


@case(CASES, ints(5, -3, 0), np.float32(2))
def counting(x, scale):
    ramp = jnp.arange(-7, 8)
    return (
        (ramp // 3, ramp % 4, ramp * ramp, abs(ramp), jnp.maximum(ramp, 0), ramp[:, None] < x, ramp == 2),
        (
            lax.iota("int8", 300),
            lax.iota("uint8", 9) - 4,
            lax.iota(jnp.bfloat16, 200),
            lax.iota("float32", 5) * scale,
        ),
        (x[:, None] + np.arange(12).reshape(3, 4) * -3, x * ints(1, 4, 9), jnp.eye(3) * abs(x), ramp * 2**29),
        (jnp.arange(12) // 4, jnp.arange(0, 12, 2) // 4, jnp.arange(12) // -4),
        lax.select_n(jnp.clip(x, 0, 2), x, x * 2, x * 3),
    )


@case(CASES, numbers(0, 3), numbers(2, 3), np.zeros(0, np.int32))
def empty_arrays(nothing, x, nowhere):
    return (
        (
            nothing,
            nothing + 1,
            nothing.sum(0),
            nothing.prod(),
            jnp.max(nothing, 0, initial=-2),
            nothing.T @ nothing,
        ),
        (jnp.concatenate([nothing, x]), jnp.pad(nothing, 1), x[nowhere], x.at[nowhere].set(nothing)),
        (
            lax.dynamic_update_slice(x, nothing, (1, 0)),
            jnp.sort(nothing, 0),
            lax.top_k(x, 0),
            jnp.empty(3).shape[0] + x,
        ),
        lax.scan(lambda total, row: (total + row, row), x[0], nothing),
    )


@case(CASES, numbers(5, 7, limit=99), ints(2, -1, 9, -9), ints(200, 1, dtype=np.uint8))
def dynamic_slices(x, starts, small):
    pairs = [(starts[n], starts[3 - n]) for n in range(4)] + [(small[0], small[1]), (1, 9)]
    return (
        [lax.dynamic_slice(x, pair, (2, 3)) for pair in pairs],
        [lax.dynamic_update_slice(x, -x[:2, :3], pair) for pair in pairs],
        lax.dynamic_update_slice(x, -x, pairs[0]),
        lax.dynamic_slice_in_dim(jnp.arange(9), starts[0], 4),
        jax.vmap(lambda row, start: lax.dynamic_slice(row, (start,), (3,)))(x[:4], starts),
        jax.vmap(lambda row, start: lax.dynamic_update_slice(row, -row[:3], (start,)))(x[:4], starts),
    )


@case(CASES, numbers(4, 5, 3, limit=99), ints(3, -1, 7, -8), ints(1, 255, 4, dtype=np.uint8))
def gathers(x, rows, small):
    windows = lax.GatherDimensionNumbers((0, 2), (2,), (1, 0))
    return [
        (
            x.at[rows].get(mode=mode),
            x.astype(int).at[:, small].get(mode=mode),
            x.at[jnp.arange(4), rows].get(mode=mode),
            x.at[np.arange(2, 6), :, rows[:, None]].get(mode=mode),
            jnp.take_along_axis(x, jnp.broadcast_to(rows[:, None, None], (4, 2, 3)), 1, mode=mode),
            lax.gather(x, jnp.stack([rows, small[0] - rows], 1), windows, (2, 2, 1), mode=mode),
        )
        for mode in MODES
    ], (x[rows], x[:, ints(4, 0, 1)], jnp.diagonal(x))


@case(CASES, numbers(64, limit=99), numbers(9, 8, limit=99))
def gathers_by_computed_indices(table, rows):
    def distances(n):
        return jnp.clip(jnp.arange(n)[:, None] - jnp.arange(n), -4, 4) + 4

    at = jnp.arange(16)
    indices = [jnp.minimum(at, 10), abs(at - 7), at * at % 11, at ^ 5, (at - 6) // 4, (at * 0.3).astype(int)]
    return [(table[i], rows[i]) for i in indices], table[distances(8)], rows[distances(33)].sum(1)


@case(CASES, numbers(4, 6, 3, limit=99), ints(3, -1, 7, -9), ints(1, 255, 4, dtype=np.uint8))
def scatters(x, slots, small):
    new, windows = -x[:, 0], lax.ScatterDimensionNumbers((1, 2), (2,), (1, 0))
    return (
        x.at[jnp.arange(4), slots].set(new),
        x.at[np.arange(5, 1, -1), slots, 1].set(new[:, 0]),
        x.at[2, small].set(new[:3]),
        x.at[1::2, ::-3].set(0),
        x.at[:, slots[0]].set(new),
        x.at[jnp.arange(2)[:, None], slots[:2] + jnp.arange(2)[:, None] - 1].set(x[2:, :2]),
        x.at[jnp.arange(4), slots].set(new, mode="clip"),
        [
            getattr(x.at[slots, 1], op)(new, mode="clip")
            for op in ("add", "subtract", "multiply", "min", "max")
        ],
        [
            lax.scatter_add(x, jnp.stack([slots, slots % 3], 1), x[:, :2, :3], windows, mode=mode)
            for mode in MODES
        ],
        jnp.bincount(slots, length=5),
    )


@case(CASES, numbers(50, 2, limit=3), np.random.default_rng(0).permutation(60)[:40].astype(np.int32))
def scatters_of_many_rows(x, slots):
    new = x[:40] + 1
    return (
        x.at[slots].set(new),
        x.at[slots.reshape(5, 8), 1].set(new[:, 0].reshape(5, 8)),
        [getattr(x.at[slots // 3], op)(new) for op in ("add", "subtract", "multiply", "min", "max")],
    )


@case(CASES, numbers(3, 4, 5, limit=3), numbers(2, 9, dtype=np.int8, limit=120))
def reductions(x, small):
    return (
        [reduce(x, axis) for reduce in (jnp.sum, jnp.max, jnp.min) for axis in (None, 1, (2, 0))],
        (
            x.prod(2),
            (x > 1).all(0),
            (x > 2).any(1),
            x.astype(jnp.bfloat16).sum(1),
            jnp.ones((4, 5)).sum(0) * x,
        ),
        [
            op(small, (1,))
            for op in (lax.reduce_sum, lax.reduce_and, lax.reduce_or, lax.reduce_xor, lax.reduce_max)
        ],
        jnp.where(x > 2, jnp.nan, x).max(1),
        lax.reduce_window(x, 0.0, lax.add, (1, 2, 3), (1, 2, 1), "SAME"),
        lax.reduce_window(x, -np.inf, lax.max, (2, 1, 2), (1, 1, 2), "VALID", window_dilation=(1, 1, 2)),
        lax.reduce_window(x, np.inf, lax.min, (1, 3, 1), (1, 1, 1), [(0, 0), (1, 1), (0, 0)], (1, 2, 1)),
    )


@case(CASES, numbers(3, 7, limit=3), numbers(2, 130, limit=999), numbers(4200, dtype=np.int32))
def prefixes(short, longer, longest):
    ops = (lax.cumsum, lax.cummax, lax.cummin)
    return (
        [op(x, 1, reverse) for op in ops for x, reverse in ((short, True), (longer, False))],
        (lax.cumprod(short, 0), lax.cumsum(longer[:, :128], 1, True), jnp.cumsum(longest)),
    )


# On an H100, XLA doubles the product of int8 operands.
@case(CASES, numbers(2, 3, 8), numbers(2, 8, 5, seed=1), ints(2, 0, 3), xla_on_cpu=True)
def contractions(x, w, sizes):
    half, byte = x.astype(jnp.bfloat16), w.astype("int8")
    plain = (((2,), (1,)), ((0,), (0,)))
    return (
        (x @ w, jnp.einsum("bmk,bkn->nm", x, w), jnp.einsum("bmk,ckn->cnbm", x, w), jnp.outer(x, w[0, 0])),
        lax.dot_general(x[0], x[1], (((), ()), ((0, 1), (0, 1)))),
        lax.dot_general(half, byte, plain, preferred_element_type="float32"),
        lax.dot_general(x.astype("int8"), byte, plain, preferred_element_type="int32"),
        lax.dot_general(half, w.astype(jnp.bfloat16), plain),
        lax.ragged_dot(x.reshape(6, 8), jnp.concatenate([w, w[:1] + 1]), sizes),
    )


@case(CASES, numbers(2, 4, 9), numbers(6, 2, 3))
def convolutions(x, kernel):
    convolve = lax.conv_general_dilated
    return (
        convolve(x, kernel[:4, :1], (1,), [(2, 0)], feature_group_count=4),
        convolve(x, kernel, (2,), "SAME", rhs_dilation=(2,), feature_group_count=2),
        convolve(x[:, :2].T, kernel.T, (1,), [(1, -1)], (2,), dimension_numbers=("WCN", "WIO", "NWC")),
        convolve(x[None], kernel[:2].reshape(1, 2, 2, 3), (1, 2), "VALID"),
    )


@case(
    CASES,
    np.stack([TRICKY, -abs(TRICKY) - 1, np.where(TRICKY == 0, np.nan, TRICKY)]),
    numbers(3, 11, dtype=np.int8) - 5,
)
def extremes(x, small):
    operands = (x, x.astype(jnp.bfloat16), -x[:, 1:3], small, small.astype("uint32"), small > 0)
    return [(y.argmax(1), y.argmin(1)) for y in operands], x.argmax(0), x[:, :1].argmax(1)


@case(CASES, np.stack([TRICKY, TRICKY[::-1]]), numbers(2, 40, dtype=np.int32) - 5, numbers(5000, limit=3000))
def top_elements(x, many, long):
    x = jnp.where(x == 0, 0, x)  # XLA's back ends disagree on the order of the two zeros
    return (
        (lax.top_k(x, 4), lax.top_k(x.astype(jnp.bfloat16), 11), lax.top_k(x.T, 2, axis=0)),
        (lax.top_k(many, 3), lax.top_k(many, 20), lax.top_k(long, 3)),
        (lax.approx_max_k(x, 3)[0], lax.approx_min_k(x, 3)[0]),
    )


@case(
    CASES,
    np.stack([TRICKY, np.where(TRICKY == 3, np.nan, -TRICKY)]),
    numbers(2, 11, dtype=np.int8, limit=3) - 2,
)
def sorts(x, small):
    return (
        jnp.sort(x),
        jnp.argsort(x, descending=True),
        jnp.sort(small, 0),
        [jnp.searchsorted(jnp.sort(x[0]), x[1], side) for side in ("left", "right")],
        lax.sort((small, x, small > 0), num_keys=2),
    )


@case(CASES, TRICKY.astype(np.float64)[2:], ints(2**40, -(2**50), 7, 2**40, dtype=np.int64), x64=True)
def wide_types(x, big):
    key = jax.random.key(big[1])
    return (
        (
            x.argmax(),
            x.argmin(),
            big.argmax(),
            jnp.sort(x),
            jnp.argsort(big),
            lax.top_k(big, 2),
            big.cumsum(),
        ),
        (
            x.at[big].get(mode="fill"),
            x.at[big].set(1),
            lax.dynamic_slice(x, (big[0],), (2,)),
            x.at[big].add(1, mode="clip"),
        ),
        (key, jax.random.bits(key, (3,), "uint64"), lax.bitcast_convert_type(big, "uint32")),
    )


def _draws(data, seed):
    key = jax.random.wrap_key_data(data)
    keys = jax.random.split(key, 3)
    return (
        (keys, jax.random.key(seed), jax.random.fold_in(keys[1], seed), jax.random.key_data(keys[::-1])),
        [
            jax.random.bits(key, shape, t)
            for shape, t in (((), "uint32"), ((3, 5), "uint32"), ((7,), "uint8"))
        ],
        jax.vmap(
            lambda k: (jax.random.bits(k, (3,), "uint16"), jax.random.split(k), jax.random.fold_in(k, 1))
        )(keys),
        (
            jax.random.uniform(key, (9,)),
            jax.random.randint(key, (4,), 0, 99),
            jax.random.clone(key),
            keys[seed % 3],
        ),
        jax.random.categorical(key, jnp.linspace(0, 2, 50) * jnp.ones((6, 1))),
        jax.extend.random.threefry2x32_p.bind(data[0], data[1], data, data[::-1]),
    )


@case(CASES, ints(7, 2**32 - 5, dtype=np.uint32), np.int32(-3))
def random_numbers(data, seed):
    return _draws(data, seed)


@case(CASES, ints(7, 2**32 - 5, dtype=np.uint32), np.int32(-3))
def unpartitioned_random_numbers(data, seed):
    with jax.threefry_partitionable(False):
        return _draws(data, seed)


@case(CASES, numbers(4, 3), np.int32(1))
def control_flow(x, which):
    def body(carry, row):
        inner, _ = lax.scan(lambda total, item: (total + item, None), 0.0, row)
        return (carry[1], carry[0] * 2 + row + x[0]), (carry[0] + inner, row, 1.0)

    @jax.custom_vjp
    def doubled(y):
        return y * 2

    doubled.defvjp(lambda y: (y * 2, None), lambda _, g: (g * 2,))
    branches = [lambda y: y + 1, lambda y: y, lambda y: y[::-1] * 3]
    return (
        [lax.scan(body, (x[1], x[2]), x, reverse=reverse) for reverse in (False, True)],
        lax.scan(lambda y, n: (y.at[n].add(y[n - 1]), n), x, jnp.arange(1, 4)),
        lax.fori_loop(0, 3, lambda n, y: y * n + 1, x),
        [lax.switch(n, branches, x) for n in (which, which + 7, which - 7, 2)],
        lax.cond(x.sum() > 0, lambda: (x, which), lambda: (-x, -which)),
        (jax.checkpoint(jax.nn.relu)(x - 4), doubled(x), jax.grad(lambda y: (y * y + y).sum())(x)),
        (
            checkpoint_name(lax.stop_gradient(x), "x") + 1,
            lax.optimization_barrier((x * 2, which, x.astype(jnp.bfloat16))),
            jnp.copy(x),
        ),
    )


@case(CASES, numbers(2, 3))
def one_device_meshes(x):
    def local(y):
        gathered = lax.all_gather(y, "d")
        moved = lax.ppermute(y, "d", [(0, 0)]) + lax.all_to_all(y, "d", 0, 1, tiled=True)
        reduced = lax.psum(y, "d") + lax.pmax(y, "d") + lax.pmin(y, "d") + lax.psum_scatter(gathered, "d")
        return moved + reduced + lax.axis_index("d") + jnp.arange(3.0) * 2

    mesh = jax.make_mesh((1,), ("d",), (AxisType.Auto,))
    x = lax.with_sharding_constraint(x, NamedSharding(mesh, P("d")))
    specs = {"mesh": mesh, "in_specs": P("d"), "out_specs": P("d")}
    return [jax.shard_map(local, check_vma=check, **specs)(x) for check in (True, False)]


@case(CASES, jax_mpk.pack(awkward(512, 528)), ints(500, 3, 77))
def packed_weights(packed, rows):
    weights = jax_mpk.unpack(packed)
    return weights[rows], weights.T[16:48]
