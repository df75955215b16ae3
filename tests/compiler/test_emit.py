import re

import jax.numpy as jnp
import numpy as np
from small_programs import H100, Passes, array, attend, attention_arguments, mlp
from support.comparison import assert_correct, under_xla
from support.engines import compiled
from support.plans import card, plan_of

from benchmarks.tuning import retuned
from jax_mpk.compiler.emit import emit
from jax_mpk.compiler.pipeline import program_of


def source_of(fn, *args):
    passes = Passes(fn, *args)
    return emit(passes.schedule, passes.memory, H100).source


def test_parameters_and_values_have_names_and_cite_the_users_lines():
    source = source_of(mlp, array(1024), array(1024, 4096), array(4096, 1024))
    assert "static constexpr auto kDepth = 1024;" in source and "Loop</*rows=*/1, /*steps=*/" in source
    assert "return weights0.data + " in source and "receive(w, received1_fetched_0)" in source
    assert f"product 4096x1024, from small_programs.py:{mlp.__code__.co_firstlineno + 1}\n" in source
    assert not re.search(r"\b(t|in|out|fetch|mailbox|argument|result)\d+\b", re.sub("//.*", "", source))


def test_stages_that_differ_only_in_their_buffers_and_lines_share_a_routine():
    def deep(x, weights):
        for weight in weights[:3]:
            x = jnp.tanh(x @ weight)
        return jnp.tanh(jnp.tanh(x @ weights[3]) @ weights[4])

    source = source_of(deep, array(512), [array(512, 512)] * 5)
    assert re.findall(r"Stages that run this: (\d+)", source) == ["1", "3", "1"]


def test_a_step_includes_the_headers_of_its_own_operations_alone():
    def headers(fn, *args):
        return re.findall(r'#include "cuda/(\w+)\.h"', source_of(fn, *args))

    assert headers(attend, *attention_arguments()) == ["attention"] and not headers(jnp.tanh, array(8))


def test_a_file_name_stays_a_comment():
    step = eval(compile("lambda x: x + 1", '*\n#error no\r??"\x1b\\', "eval"))
    assert "from ___error no______:1\n" in source_of(step, array(8))
    np.testing.assert_array_equal(compiled(step)(np.zeros(8, np.float32)), np.ones(8))


def _slices_of_one_product(x, table, weights):
    inputs = jnp.tanh(x @ table)
    for layer, weight in enumerate(weights):
        x = jnp.tanh((x * inputs[layer * 512 :][:512]) @ weight)
    return x


def test_layers_that_take_their_own_slices_of_one_value_share_a_routine():
    source = source_of(_slices_of_one_product, array(512), array(512, 4096), [array(512, 512)] * 8)
    assert max(map(int, re.findall(r"Stages that run this: (\d+)", source))) >= 6


def test_a_source_that_is_dealt_into_units_still_runs_whole():
    random, target = np.random.default_rng(0), retuned(card(), inlined_lines=0, busiest_lines=100)
    x, table, *weights = (
        random.normal(0, 0.06, shape).astype(np.float32) for shape in [512, (512, 2048), *[(512, 512)] * 4]
    )
    args = 20 * x, table, weights
    assert "MPK_CALLED" in program_of(plan_of(_slices_of_one_product, *args, target=target)).source
    assert_correct(
        compiled(_slices_of_one_product, target=target)(*args), under_xla(_slices_of_one_product)(*args)
    )


def test_a_stack_of_many_layers_is_chosen_from_without_branches():
    def step(cache, x, weights, position):
        rows = [x := jnp.tanh(x @ weights) for _ in range(18)]
        return cache.at[:, :, position].set(jnp.stack(rows))

    shapes = ((18, 8, 64, 256), "bfloat16"), ((8, 256), "bfloat16"), ((256, 256), "bfloat16"), ((), "int32")
    source = source_of(step, *(array(*shape, dtype=dtype) for shape, dtype in shapes))
    assert "op_select<" in source and max(line.count(" ? ") for line in source.splitlines()) <= 2
