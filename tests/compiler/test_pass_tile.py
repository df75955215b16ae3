"""The passes `split` and `tile`."""

import random

import jax
import jax.numpy as jnp
import pytest
from small_programs import Passes, array, assert_prints, mlp, plain

import jax_mpk
from jax_mpk.compiler.passes.verify import verify
from jax_mpk.compiler.target import named_target
from jax_mpk.compiler.text.tensors import dataflow_text, tiled_text


def test_a_deep_and_narrow_product_is_split_along_k():
    text = plain(dataflow_text(Passes(jnp.matmul, array(4096), array(4096, 1024)).split))
    assert "product over g < 4, n < 1024, k < 1024\n  x: argument0[g*1024 + k]" in text
    assert "= ((%0[0, 0, i2] + %0[1, 0, i2]) + %0[2, 0, i2]) + %0[3, 0, i2]" in text


def test_a_wide_product_is_left_whole():
    passes = Passes(jnp.matmul, array(1024), array(1024, 8192))
    assert dataflow_text(passes.split) == dataflow_text(passes.matched)


def test_pointwise_work_on_a_products_own_outputs_is_its_epilogue():
    passes = Passes(lambda x, w, bias: jnp.tanh(x @ w + bias), array(1024), array(1024, 4096), array(4096))
    assert_prints(
        tiled_text(passes.tiled),
        """
        level 1: product %0 on 128 workers
          ProductTiling(tasks=128, rows=1, columns=32, strips=128, padded_width=32, tile_depth=128)
          %1[n] = tanh(%0[0, 0, n] + argument2[n]) for n < 4096
        """,
    )


@pytest.mark.parametrize(
    ("step", "columns"),
    [
        (lambda x, a, b: (x @ a) * (x @ b), "%0[0, 0, n] * %2[0, 0, n]"),
        (lambda x, a, b: jnp.multiply(*jnp.split(x @ a, 2)), "%0[0, 0, n] * %0[0, 0, n + 4096]"),
    ],
)
def test_products_that_an_epilogue_joins_share_their_tasks(step, columns):
    tiled = Passes(step, array(1024), array(1024, 8192), array(1024, 8192)).tiled
    assert len(tiled.grids) == 1 and columns in plain(tiled_text(tiled))


def test_the_products_of_one_level_share_the_workers_by_their_bytes():
    passes = Passes(lambda x, a, b: (x @ a, x @ b), array(512), array(512, 99 * 64), array(512, 33 * 64))
    assert [grid.workers for grid in passes.tiled.grids.values()] == [99, 33]


def test_no_pass_changes_what_it_is_given():
    passes = Passes(mlp, array(16, 4096), array(4096, 1024), array(1024, 4096))
    texts = dataflow_text(passes.matched), dataflow_text(passes.split), tiled_text(passes.tiled)
    assert passes.memory and texts[0] != texts[1]
    assert texts == (dataflow_text(passes.matched), dataflow_text(passes.split), tiled_text(passes.tiled))


@pytest.mark.parametrize("seeds", [range(40), pytest.param(range(40, 400), marks=pytest.mark.slow)])
def test_every_product_has_a_tiling_on_every_target(seeds):
    for seed in seeds:
        choose = random.Random(seed).choice
        group, width, branches = choose([32, 64, 128]), choose([128, 1024, 14336]), choose([1, 2, 4])
        groups, dtype = choose([1, 3, 37, 107, 224, 509, 1021]), choose([jnp.bfloat16, jnp.float32])

        def product(x, w, scales, branches=branches):
            weights = (w.astype(x.dtype) * scales).reshape(x.shape[1], -1)
            return sum(map(jnp.tanh, jnp.split(x @ weights, branches, -1)))

        passes = Passes(
            product,
            array(choose([1, 7, 16]), groups * group, dtype=dtype),
            array(groups, group, width, dtype=choose([jnp.int4, jnp.int8])),
            array(groups, 1, width, dtype=dtype),
            target=named_target(choose(["rtx4090", "a100", "h100", "cpu"])),
        )
        assert passes.tiled.grids, seed
        verify(passes.schedule, passes.memory, passes.target)


def test_a_small_product_gets_workers_that_its_neighbours_tasks_leave_idle():
    def step(x, low, first, second, small):
        return x @ first, x @ second, x @ low @ small.T

    shapes = (8, 4096), (4096, 64), (4096, 16384), (4096, 32768), (16384, 64)
    report = jax_mpk.explain(step, *(jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in shapes), target="h100")
    _, *tasks = (stage.tasks for stage in report.stage_list if stage.kind == "product")
    assert min(tasks) >= 3 and sum(tasks) <= 132
