"""Attention under masks that the kernel sees only at run time. One kernel serves every mask."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import assert_correct, in_float32, under_xla
from support.engines import compiled
from support.plans import MEDIUM, arguments, bits, card, plan_of, run_shared_step
from support.tiers import slow

import jax_mpk

ROWS, SLOTS, SIZE = 4, 9001, 64
SLOT = np.arange(SLOTS)


def attend(query, keys, values, visible, bias):
    logits = jnp.einsum("hrd,hsd->hrs", query, keys).astype(jnp.float32) * SIZE**-0.5
    shares = jax.nn.softmax(jnp.where(visible, logits + bias, -1e30))
    return jnp.einsum("hrs,hsd->hrd", shares.astype(values.dtype), values)


@functools.cache
def arrays(dtype):
    generator = np.random.default_rng(0)
    return [generator.normal(size=(4, rows, SIZE)).astype(dtype) for rows in (ROWS, SLOTS, SLOTS)]


@functools.cache
def engines():
    return compiled(attend, target=card()), under_xla(attend)


def mask(visible=True, bias=0):
    shape = (ROWS, SLOTS)
    return np.broadcast_to(visible, shape), np.broadcast_to(bias, shape).astype(np.float32)


MASKS = {
    "every slot": mask(),
    "the first slot": mask(SLOT == 0),
    "the last slot": mask(SLOT == SLOTS - 1),
    "a short prefix": mask(SLOT < 130),
    "a window": mask((SLOT > 4000) & (SLOT < 6500)),
    "both ends": mask((SLOT < 4) | (SLOT > 8800)),
    "a length for each row": mask(np.array([[1], [700], [5000], [SLOTS]]) > SLOT),
    "one wholly masked row": mask(np.array([[100], [0], [100], [100]]) > SLOT),
    "wholly masked rows only": mask(False),
    "a slope": mask(bias=-0.01 * SLOT[::-1]),
    "a finite bias that hides little": mask(bias=np.where(SLOT < 100, 0, -4)),
    "a finite bias that hides": mask(bias=np.where(SLOT < 100, 0, -1e9)),
    "a bias of minus infinity": mask(bias=np.where(SLOT > 7000, 0, -np.inf)),
    "a row of minus infinity": mask(bias=np.array([[0], [-np.inf], [0], [0]])),
}


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_a_long_cache_under_a_mask(dtype, name):
    (ours, xla), args = engines(), (*arrays(dtype), *MASKS[name])
    assert_correct(ours(*args), xla(*args), None if dtype == jnp.float32 else xla(*in_float32(args)))


@pytest.mark.host
def test_those_tests_take_the_split_fast_path():
    report = jax_mpk.explain(attend, *arrays(jnp.bfloat16), *mask(), target="h100")
    (attention,) = (stage for stage in report.stage_list if stage.kind == "attention")
    assert attention.tasks >= 4 * 4


def test_a_large_logit_outweighs_a_finite_bias():
    query, keys, values = arrays(jnp.float32)
    keys = keys.copy()
    keys[:, 8000] = 3000 * query[:, 0]
    (ours, xla), args = engines(), (query, keys, values, *mask(bias=np.where(SLOT < 100, 0, -1e4)))
    np.testing.assert_allclose(xla(*args)[:, 0], values[:, 8000], 1e-5)
    assert_correct(ours(*args), xla(*args))


def test_slots_far_past_the_position_never_reach_the_sums():
    """Were they read, their weights of zero would not stop a NaN."""
    weights, cache, inputs = arguments(100)
    expected, _ = run_shared_step(weights, cache, inputs)
    for array in jax.tree.leaves(cache):
        array[:, :, MEDIUM.capacity // 4 :] = np.nan
    assert bits(run_shared_step(weights, cache, inputs)[0]) == bits(expected)


@pytest.mark.parametrize(("size", "slots", "tokens"), [(64, 8192, 1), slow(64, 8190, 5), slow(512, 2048, 1)])
def test_appended_rows_leave_the_empty_slots_before_them_unread(size, slots, tokens):
    def step(query, caches, new, filled):
        keys, values = (jnp.concatenate(pair, 1) for pair in zip(caches, new, strict=True))
        return attend(query, keys, values, jnp.pad(filled, (0, tokens), constant_values=True), 0)

    def draw(rows):
        return generator.normal(0, 0.5, (2, rows, size)).astype(jnp.bfloat16)

    generator, slot = np.random.default_rng(0), np.arange(slots)
    query, caches, new = draw(ROWS), (draw(slots), draw(slots)), (draw(tokens), draw(tokens))
    ours, xla = compiled(step, target=card()), under_xla(step)
    for filled in (slot < 0, slot < 130, slot < slots - 500, slot > 900, slot >= 0):
        args = query, caches, new, filled
        assert_correct(ours(*args), xla(*args), xla(*in_float32(args)))
    expected = bits(ours(query, caches, new, slot < 130))
    caches[1][:, 512:-256] = np.nan
    assert bits(ours(query, caches, new, slot < 130)) == expected


@pytest.mark.host
def test_the_bytes_read_follow_the_position(run_python):
    """The cache's later pages cannot be read at all, so a load from one would end the process."""
    script = """
        import ctypes, mmap, jax, jax.numpy as jnp, jax_mpk, numpy as np

        def attend(query, cache, position):
            logits = jnp.where(jnp.arange(len(cache)) <= position, cache @ query, -1e30)
            return jax.nn.softmax(logits) @ cache

        memory = np.frombuffer(mmap.mmap(-1, 32768 * 64 * 4), np.float32).reshape(-1, 64)
        memory[:] = 1
        cache = jax.device_put(memory, may_alias=True).block_until_ready()
        assert cache.unsafe_buffer_pointer() == memory.ctypes.data
        far = memory[1024:]
        protect = ctypes.CDLL(None).mprotect
        assert protect(ctypes.c_void_p(far.ctypes.data), ctypes.c_size_t(far.nbytes), 0) == 0
        print(jax.jit(jax_mpk.megakernel(attend, target="h100"))(jnp.ones(64), cache, 500).sum())
    """
    assert float(run_python(script, JAX_PLATFORMS="cpu")) == pytest.approx(64)


@pytest.mark.parametrize(
    ("groups", "slots", "workers", "members", "rows"),
    [(24, 700, 3, 4, 5), (18, 200, 4, 1, 5), (12, 200, 2, 3, 5), (3, 200, 40, 1, 1), (6, 200, 40, 1, 2)],
)
def test_groups_share_a_task_and_idle_workers_share_a_group(groups, slots, workers, members, rows):
    """Each group has its own length, and its own new slot."""

    def step(query, keys, values, new, lengths):
        at = jnp.arange(groups)
        keys, values = keys.at[at, lengths].set(new[0]), values.at[at, lengths].set(new[1])
        return attend(query, keys, values, jnp.arange(slots) <= lengths[:, None, None], 0), keys, values

    generator, target = np.random.default_rng(groups), card(workers=workers)
    shapes = [(groups, 5, SIZE), (groups, slots, SIZE), (groups, slots, SIZE), (2, groups, SIZE)]
    args = [generator.normal(size=shape).astype(jnp.bfloat16) for shape in shapes]
    args.append(np.r_[0, slots - 1, generator.integers(0, slots, groups - 2)].astype(np.int32))
    (tiling,) = (s.call.tiling for s in plan_of(step, *args, target=target).schedule.stages if s.call)
    assert (tiling.members, tiling.rows) == (members, rows)
    xla = under_xla(step)
    assert_correct(compiled(step, target=target)(*args), xla(*args), xla(*in_float32(args)))
