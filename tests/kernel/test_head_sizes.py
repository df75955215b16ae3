"""Attention's register and shared-memory layouts differ by head size, type and card. Each must be right."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.comparison import assert_correct, in_float32, under_xla
from support.plans import plan_of, run_program
from support.tiers import slow

from jax_mpk.compiler.pipeline import program_of

SLOTS = 3001
TYPES = [("bfloat16", "bfloat16"), ("float32", "float32"), ("float16", "int8"), ("float32", "bfloat16")]
TYPES += [slow("bfloat16", "float8_e4m3fn")]


def attend(query, keys, values, new, position):
    keys, values = (
        jax.lax.dynamic_update_slice(cache, row, (0, position, 0)).astype(query.dtype)
        for cache, row in zip((keys, values), new, strict=True)
    )
    logits = jnp.einsum("hrd,hsd->hrs", query, keys).astype(jnp.float32) * query.shape[-1] ** -0.5
    shares = jax.nn.softmax(jnp.where(jnp.arange(SLOTS) <= position, logits, -1e30))
    return jnp.einsum("hrs,hsd->hrd", shares.astype(query.dtype), values)


@pytest.mark.cuda
@pytest.mark.parametrize(("dtype", "stored"), TYPES)
@pytest.mark.parametrize(
    ("size", "rows", "prelude"),
    [
        (*shape, prelude) if shape in [(48, 16), (96, 3)] else slow(*shape, prelude)
        for shape, prelude in zip(
            [(64, 4), (48, 16), (96, 3), (128, 8), (160, 5), (192, 1), (256, 2), (256, 8)],
            itertools.cycle(["", "#define MPK_SM80_PATH\n"]),
        )
    ],
)
def test_attention_over_heads_of_any_size(size, rows, prelude, dtype, stored):
    generator = np.random.default_rng(size)

    def draw(length, dtype):
        return generator.normal(0, 1.5, (2, length, size)).astype(jnp.dtype(dtype))

    arrays = draw(rows, dtype), draw(SLOTS, stored), draw(SLOTS, stored), (draw(1, stored), draw(1, stored))
    plan = plan_of(attend, *arrays, np.int32(0))
    assert [stage.kind for stage in plan.schedule.stages].count("attention") == 1
    program = program_of(plan)
    program = dataclasses.replace(program, source=prelude + program.source)
    for position in (5, SLOTS - 1):
        args = *arrays, np.int32(position)
        wide = None if dtype == "float32" else under_xla(attend)(*in_float32(args))
        assert_correct(run_program(program, *args)[0], under_xla(attend)(*args), wide)
