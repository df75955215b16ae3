import jax
import jax.numpy as jnp
import pytest
from small_programs import POSITION, Passes, array, assert_prints, attend, attention_arguments, plain

from jax_mpk.compiler.ir.graph import Reduce
from jax_mpk.compiler.text.tensors import dataflow_text, graph_text


def test_a_sum_of_products_with_a_large_operand_becomes_a_product():
    passes = Passes(lambda x, w: x @ w.T, array(2, 64), array(32, 64))
    assert_prints(
        graph_text(passes.imported),
        """
        argument0: float[2, 64]
        argument1: float[32, 64]
        %0: float[2, 32] = add over r0 < 64 of argument0[i0, r0] * argument1[i1, r0]
        result0[i0, i1] = %0[i0, i1] for i0 < 2, i1 < 32
        """,
    )
    assert_prints(
        dataflow_text(passes.matched),
        """
        argument0: float[2, 64]
        argument1: float[32, 64]
        %0: float[1, 2, 32] = product over m < 2, n < 32, k < 64
          x: argument0[m, k]
          weight: argument1[n, k]
          scale: 1
          group_scale: 1
        %1: float[2, 32] = %0[0, i0, i1]
        result0[i0, i1] = %1[i0, i1] for i0 < 2, i1 < 32
        """,
    )


def test_a_small_operand_stays_a_sum():
    passes = Passes(jnp.matmul, array(8), array(8, 8))
    assert dataflow_text(passes.matched) == graph_text(passes.imported)


def test_a_scale_of_bytes_follows_the_product():
    passes = Passes(lambda x, w, s: x @ (w * s), array(64), array(64, 32, dtype=jnp.int8), array(32))
    assert "weight: argument1[k, n]\n  scale: argument2[n]" in dataflow_text(passes.matched)


def test_a_softmax_between_two_contractions_becomes_attention_over_the_patched_cache():
    text = plain(dataflow_text(Passes(attend, *attention_arguments()).matched))
    assert text.count("= attention over m < 4, s < 4096, v < 64") == 1 and "product" not in text
    assert "score: select(s <= argument4[], logit, -1e+30)" in text
    assert "argument3[k], argument1[s, k])" in text and "argument3[v], argument2[s, v])" in text


def test_an_update_becomes_a_write_in_place_of_what_changes():
    def update(cache, row):
        return jax.lax.dynamic_update_slice(cache, row[None], (3, 0))

    passes = Passes(update, array(64, 32, dtype=jnp.int32), array(32, dtype=jnp.int32))
    assert_prints(
        dataflow_text(passes.matched),
        """
        argument1: i32[32]
        result0 is argument0, in place
        result0[3, i1] = argument1[i1] for i1 < 32
        """,
    )


def test_a_write_in_place_gets_old_values_from_an_earlier_stage():
    passes = Passes(lambda cache, at: cache.at[3].set(cache[at] + 1), array(64, 32), POSITION)
    assert "float[32], pinned in turn" in dataflow_text(passes.matched)


def test_a_long_reduction_is_cut_into_pieces_with_a_stage_of_their_own():
    assert_prints(
        dataflow_text(Passes(jnp.sum, array(132 * 256)).matched),
        """
        argument0: float[33792]
        %0: float[132], pinned in turn = add over r0 < 256 of argument0[i0*256 + r0]
        %1: float[] = add over r0 < 132 of %0[r0]
        %2: float[] = %1[]
        result0[] = %2[]
        """,
    )


def test_a_narrow_node_with_two_readers_is_rounded():
    text = dataflow_text(Passes(lambda x: jnp.sin(y := x * x) + y, array(8, dtype=jnp.bfloat16)).matched)
    assert ["rounded" in line for line in text.splitlines()] == [False, True, False, False, False]


@pytest.mark.parametrize(
    ("step", "size", "reason"),
    [
        (attend, 1024, "keys have 1024 features"),
        (attend, 66, "do not lie in whole, aligned runs"),
        (lambda q, k, v, *_: (p := jax.nn.softmax(q @ k.T), p @ v), 64, "weights are returned"),
        (lambda q, k, v, *_: jax.nn.softmax(q @ k[:64].T) @ jnp.tanh(v[:64]), 64, "values are computed"),
    ],
)
def test_attention_that_is_declined_gives_its_reason(step, size, reason):
    notes = Passes(step, *attention_arguments(size=size)).matched.notes
    assert reason in notes[0].text and "is not attention" in notes[0].text


def test_a_softmax_that_weighs_no_values_is_not_called_failed_attention():
    assert not Passes(lambda x, w: jax.nn.softmax(x @ w), array(512), array(512, 64)).matched.notes


def test_nested_short_reductions_do_not_multiply_the_code():
    def powers(x):
        for _ in range(4):
            x = x @ x
        return x

    stages = Passes(powers, array(8, 16, 16)).tasks.stages
    assert sum(len(stage.loads) for stage in stages) < 200


def test_a_short_reduction_in_each_layer_is_unrolled_however_many_came_before():
    def layers(streams, mix, weight):
        for _ in range(5):
            streams = mix @ (streams + streams[0] @ weight)
        return streams

    order = Passes(layers, array(4, 512), array(4, 4), array(512, 512)).matched.order
    assert not any(isinstance(node, Reduce) for node in order)
