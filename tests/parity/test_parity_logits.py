"""Work on a whole vocabulary: scatters of many rows, top_k and sorts, in a GPU's plan and in any order."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from support.case import whole_numbers
from support.comparison import assert_correct, assert_elements_match, under_xla
from support.engines import compiled
from support.plans import bits, card, plan_of
from support.tiers import slow

from jax_mpk import runtime
from jax_mpk.compiler.ir.rewrite import walk
from jax_mpk.compiler.target import named_target

OPS = "set", "add", "subtract", "multiply", "min", "max"


@pytest.fixture(autouse=True)
def chaos():
    with runtime.options(chaos_seed=5):
        yield


def shaped(*shape, dtype="float32"):
    return jax.ShapeDtypeStruct(shape, dtype)


def some_ids(generator, shape, size):
    """Distinct ones, a run of padding, a few that recur, and some out of range on either side."""
    odd = generator.choice([0, size - 1, 7, -1, -size, size, -size - 1, 2**31 - 1, -(2**31)], shape)
    ids = np.where(generator.random(shape) < 0.2, odd, generator.integers(0, size, shape))
    ids[..., -shape[-1] // 8 :] = 3
    return ids.astype(np.int32)


def in_turn(op, x, index, new):
    """JAX's scatter, with its rows in order. Every index is an array."""
    x, index = x.copy(), np.broadcast_arrays(*index)
    combine = {"set": lambda _, b: b, "min": np.minimum, "max": np.maximum}.get(op) or getattr(np, op)
    for row in np.ndindex(index[0].shape):
        at = tuple(int(each[row]) for each in index)
        if all(-size <= each < size for each, size in zip(at, x.shape, strict=False)):
            x[at] = combine(x[at], new[row])
    return x


def exact_values(generator, shape, dtype):
    """Their sums and products are exact in any order."""
    return generator.choice([1, 1, -1, 1, -1, 1, 1, 2], shape).astype(dtype)


@pytest.mark.parametrize(
    ("batch", "dtype"), [(1, "float32"), (3, "int32"), slow(3, "float32"), slow(1, "int8"), slow(3, "bool")]
)
def test_many_ids_scatter_into_logits(batch, dtype):
    generator, size, rows = np.random.default_rng(batch), 5003, np.arange(batch)[:, None]
    ops = ("set", "min", "max") if dtype == "bool" else OPS
    x, ids = whole_numbers(batch, size, dtype=dtype), some_ids(generator, (batch, 700), size)
    new = exact_values(generator, ids.shape, dtype)
    if dtype == "float32":
        x[:, 11], ids[:, 0], new[:, 1] = np.nan, 11, np.nan
    if dtype == "bool":
        x, new = generator.random(x.shape) < 0.5, generator.random(new.shape) < 0.5

    def scatters(x, ids, new):
        return [getattr((x + x).at[jnp.arange(batch)[:, None], ids], op)(new) for op in ops]

    assert any(phase.is_keyed for s in plan_of(scatters, x, ids, new).schedule.stages for phase in s.phases)
    for op, got in zip(ops, compiled(scatters, target=card())(x, ids, new), strict=True):
        np.testing.assert_array_equal(got, in_turn(op, x + x, (rows, ids), new), op)


@pytest.mark.parametrize("dtype", ["float32", slow("bfloat16")])
def test_values_that_follow_from_where_they_land(dtype):
    def penalties(x, ids):
        rows, seen = jnp.arange(3)[:, None], jnp.take_along_axis(x, ids, 1)
        lowered, at = jnp.where(seen < 5, seen * 2, seen / 2), x.at[rows, ids]
        # The last was gathered from other places than it goes to.
        return at.set(lowered), at.min(lowered), at.subtract(lowered), at.add(0.5), at.max(lowered[:, ::-1])

    generator = np.random.default_rng(0)
    x, ids = (
        whole_numbers(3, 2000, dtype=jnp.dtype(dtype)),
        generator.integers(-2100, 2100, (3, 300), np.int32),
    )
    x[:, 7], x[:, 8], ids[:, :5] = np.nan, np.inf, [7, 8, 9, 9, 9 - 2000]
    assert_elements_match(compiled(penalties, target=card())(x, ids), under_xla(penalties)(x, ids))
    first = plan_of(lambda x, ids: penalties(x, ids)[:4], x, ids).schedule.stages
    assert not any(index.reads for stage in first for read in stage.reads for index in read.indices)


@pytest.mark.parametrize("rows", [slow(5), 70])
def test_rows_scatter_in_place(rows):
    generator, ops = np.random.default_rng(rows), ("set", "add", "max")
    pool = whole_numbers(2, 300, 16, 8)
    pages, slots = some_ids(generator, (rows,), 300), some_ids(generator, (rows,), 16)
    new = exact_values(generator, (rows, 8), "float32")

    def scatters(pools, pages, slots, new):
        old = pools[0][1, pages[0], slots[0]]
        return [getattr(pool.at[1, pages, slots], op)(new) for op, pool in zip(ops, pools, strict=True)], old

    args = [pool] * len(ops), pages, slots, new
    writes = plan_of(scatters, *args).matched.writes
    assert all(write.size <= new.size for write in writes)
    pools, old = compiled(scatters, donate=0, target=card())(*jax.tree.map(jnp.array, args))
    np.testing.assert_array_equal(old, jnp.asarray(pool)[1, pages[0], slots[0]])
    for op, got in zip(ops, pools, strict=True):
        np.testing.assert_array_equal(got, in_turn(op, pool, (1, pages, slots), new), op)


def test_other_spellings_scatter_in_place():
    generator = np.random.default_rng(0)
    windows = lax.ScatterDimensionNumbers((1,), (), (0,))

    def scatters(arrays, ids, new):
        flat, twice, batched, line, clipped = arrays
        return [
            flat.reshape(-1, 4).at[ids[0]].set(new[0]).reshape(flat.shape),
            twice.at[ids[0]].set(new[0]).at[ids[1] // 2].add(new[1]),
            jax.vmap(lambda x, ids, new: x.at[ids].add(new))(batched, ids, new),
            lax.scatter_add(line, ids[0][:, None], new[0], windows),
            clipped.at[ids[2]].min(new[2], mode="clip"),
        ]

    arrays = [whole_numbers(*shape) for shape in [(100, 30, 4), (3000, 4), (3, 3000, 4), (9000,), (3000, 4)]]
    ids = np.stack([generator.permutation(3100)[:40] for _ in range(3)]).astype(np.int32)
    ids[1:, :9], ids[1, 9] = ids[1:, 9:18], 2 * ids[0, 0]
    args = arrays, ids, whole_numbers(3, 40, 4) - 5
    assert all(write.size <= 3 * 40 * 4 for write in plan_of(scatters, *args).matched.writes)
    ours = compiled(scatters, donate=0, target=card())(*jax.tree.map(jnp.array, args))
    assert_elements_match(ours, under_xla(scatters)(*args))


def test_histograms_and_sums_by_segment_give_the_same_bits_each_time():
    def totals(ids, weights, rows):
        by_bin = jnp.bincount(ids, length=256), jnp.bincount(ids, weights, length=300)
        return by_bin, jax.ops.segment_sum(rows, ids[:333] % 41, 40)

    generator = np.random.default_rng(0)
    args = (
        generator.geometric(0.03, 40_001).astype(np.int32),
        *(generator.random(shape, np.float32) for shape in (40_001, (333, 72))),
    )
    run = compiled(totals, target=card())
    assert_correct(first := run(*args), under_xla(totals)(*args))
    with runtime.options(chaos_seed=6):
        assert bits(run(*args)) == bits(first)


@pytest.mark.parametrize("batch", [40, slow(64)])
def test_attention_sees_many_new_rows_of_a_pool(batch):
    def step(pools, table, positions, q, new):
        pages = jnp.take_along_axis(table, positions[:, None] // 16, 1, mode="clip")[:, 0]
        pools = [pool.at[pages, positions % 16].set(rows) for pool, rows in zip(pools, new, strict=True)]
        k, v = (pool.at[table].get(mode="clip").reshape(batch, -1, 32) for pool in pools)
        scores = jnp.where(jnp.arange(64) <= positions[:, None], jnp.einsum("bd,bsd->bs", q, k), -1e30)
        return pools, jnp.einsum("bs,bsd->bd", jax.nn.softmax(scores), v)

    generator = np.random.default_rng(0)
    pools, new = generator.normal(size=(2, 4 * batch, 16, 32)), generator.normal(size=(2, batch, 32))
    table, positions = generator.permutation(4 * batch).reshape(batch, 4), generator.integers(0, 64, batch)
    # One row reads another's new slot, two write the same one, and one writes outside the pool.
    table[1], positions[:2], table[3], positions[3], new[:, 3] = (
        table[0],
        (20, 50),
        table[2],
        positions[2],
        new[:, 2],
    )
    table[4] = 4 * batch
    args = jax.tree.map(jnp.array, (list(pools), table, positions, new[0] / 4, list(new)))
    plan = plan_of(step, *args)
    assert any(stage.kind == "attention" for stage in plan.schedule.stages)
    assert pools.shape[1:3] not in [box.shape for box in plan.tasks.mailboxes], "a table of all slots"
    expected = under_xla(step)(*args)
    assert_correct(compiled(step, donate=0, target=card())(*args), expected)


def some_logits(generator, shape):
    normal = generator.normal(size=shape).astype(np.float32)
    special = generator.choice([np.nan, np.inf, -np.inf, 1], shape)
    rare = np.where(generator.random(shape) < 3 / shape[-1], special, normal)
    return [x.astype(np.float32) for x in (normal, rare, np.round(normal) + 9, special, np.sort(normal))]


@pytest.mark.parametrize(
    ("shape", "counts"),
    [
        ((1, 20_011), (4, 50, 1000)),
        ((3, 512), (10, 17)),
        slow((3, 128_256), (16, 50, 1000, 5000)),
        slow((70, 5000), (3, 50)),
    ],
)
def test_top_k(shape, counts):
    run = compiled(lambda x: [lax.top_k(x, k) for k in counts], target=card())
    for x in some_logits(np.random.default_rng(0), shape):
        # A stable sort, which takes NaN for the largest, as top_k does.
        order = shape[-1] - 1 - np.argsort(x[..., ::-1], kind="stable")[..., ::-1]
        for k, (values, positions) in zip(counts, run(x), strict=True):
            np.testing.assert_array_equal(positions, order[..., :k])
            np.testing.assert_array_equal(values, np.take_along_axis(x, order[..., :k], -1))


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((3, 9001), "bfloat16"),
        slow((1, 128_256), "float32"),
        slow((1, 262_144), "bfloat16"),
        slow((300_001,), "float32"),
    ],
)
def test_sort(shape, dtype):
    run = compiled(
        lambda x: lax.sort_key_val(x, lax.broadcasted_iota("int32", shape, x.ndim - 1)), target=card()
    )
    for x in some_logits(np.random.default_rng(0), shape):
        x[..., :4] = 0.0, -0.0, 0.0, -0.0
        x = x.astype(jnp.dtype(dtype))
        order = np.argsort(x.astype(np.float32), kind="stable")
        assert bits(run(x)) == bits([np.take_along_axis(x, order, -1), order.astype(np.int32)])


def test_sorts_by_several_keys_along_any_axis():
    def sorts(small, wide):
        return lax.sort((small, wide), 0, num_keys=2), lax.top_k(wide, 5, axis=0)

    generator = np.random.default_rng(0)
    with jax.enable_x64():
        args = generator.integers(-2, 2, (300, 2), np.int8), generator.integers(-4, 4, (300, 2)) * (2**31 + 1)
        assert_elements_match(compiled(sorts, target=card())(*args), under_xla(sorts)(*args))


@pytest.mark.parametrize("batch", [1, slow(3)])
def test_a_penalty_then_top_p(batch):
    def nucleus(logits, ids):
        seen = jnp.take_along_axis(logits, ids, 1)
        logits = logits.at[jnp.arange(batch)[:, None], ids].set(jnp.where(seen < 0, seen * 2, seen / 2))
        order = jnp.argsort(logits, descending=True)
        return order, jax.nn.softmax(jnp.take_along_axis(logits, order, 1)).cumsum(1)

    generator = np.random.default_rng(0)
    args = (
        generator.normal(size=(batch, 6007)).astype(np.float32),
        generator.integers(0, 6007, (batch, 500), np.int32),
    )
    assert_correct(compiled(nucleus, target=card())(*args), under_xla(nucleus)(*args))


def running_sums(values, order):
    terms = values[order] * 3 + values // 7
    return terms.cumsum(), jax.lax.cummax(terms, reverse=True)


@pytest.mark.parametrize("size", [1001, 50_257])
def test_prefixes_of_gathered_terms_are_exact(size):
    generator = np.random.default_rng(size)
    args = generator.integers(-999, 999, size, np.int32), generator.permutation(size).astype(np.int32)
    assert_elements_match(compiled(running_sums, target=card())(*args), under_xla(running_sums)(*args))


@pytest.mark.host
def test_each_term_of_a_prefix_is_computed_once_for_its_block():
    plan = plan_of(running_sums, *[np.zeros(50_257, np.int32)] * 2, target=named_target("h100"))
    gathers = (
        p for s in plan.tasks.stages for p in s.phases if any(part.op == "div" for part in walk(p.value))
    )
    assert 0 < max(phase.terms for phase in gathers) <= 4096


@pytest.mark.host
def test_work_on_a_vocabulary_takes_few_hops_and_operations():
    def costs(fn, *args):
        found = plan_of(fn, shaped(1, 128_256), *args).costs
        return max(found.hops.values()), sum(stage.operations for stage in found.stages.values()) / 128_256

    for fn in (lambda x: lax.top_k(x, 50), lambda x: lax.top_k(x, 1000), jnp.sort):
        hops, operations = costs(fn)
        assert hops <= 4 and operations < 200
    for op in OPS:
        hops, operations = costs(
            lambda x, ids, op=op: getattr(x.at[0, ids], op)(x[0, ids] / 2), shaped(4096, dtype="int32")
        )
        assert hops == 0 and operations < 100
