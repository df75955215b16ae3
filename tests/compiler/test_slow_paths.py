"""What is right but slow says so."""

import re

import jax
import jax.numpy as jnp
import pytest
from small_programs import POSITION, array
from support.variants import report_of

import jax_mpk
from benchmarks.architectures import ARCHITECTURES
from benchmarks.architectures.architecture import abstract
from benchmarks.generated.step import generate
from benchmarks.logits import make_cases, top_p
from jax_mpk.generation.sampling import Sampling, choose

BF16 = jnp.bfloat16


def test_a_packing_that_cannot_stream_is_noted():
    assert "plain loads" in str(report_of("weights=nibbles_halves", "llama-3.2-1b"))


@pytest.mark.parametrize(("card", "most"), [("a100", 64), ("h100", 256)])
def test_a_batch_that_does_not_pay_gets_a_warning(card, most):
    def lower(rows):
        shapes = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(rows, 2048), (2048, 2048)])
        jax.jit(jax_mpk.megakernel(jnp.matmul, target=card)).lower(*shapes)

    lower(most)
    with pytest.warns(UserWarning, match=f"{most + 1} rows read the weights . times.*leave larger batches"):
        lower(most + 1)


def test_a_computed_weight_is_not_mistaken_for_a_large_batch():
    def project(x, values, floors):
        return x @ jnp.maximum(values.astype(x.dtype), floors)

    arrays = jnp.zeros((2, 2048), "bfloat16"), jnp.zeros((2048, 2048), "int8"), jnp.zeros(2048, "bfloat16")
    report = str(jax_mpk.explain(project, *arrays, target="h100"))
    assert "plain loads" in report and "rows read the weights" not in report


def slow_paths(fn, *args, target="h100"):
    return "\n".join(note.text for note in jax_mpk.explain(fn, *args, target=target).slow_paths)


def padded_experts(x, w, sizes):
    return jax.lax.ragged_dot(jnp.pad(x, ((0, 502), (0, 0)), constant_values=1), w, sizes)


@pytest.mark.parametrize(
    ("experts", "text"),
    [(8, "which is 4 times its operands"), (512, "all 512 rows meet a matrix, padding too")],
)
def test_matrices_that_are_read_for_padding_that_counts_are_noted(experts, text):
    arrays = array(10, 2048, dtype=BF16), array(experts, 2048, 512, dtype=BF16), array(experts, dtype="int32")
    assert text in slow_paths(padded_experts, *arrays, target="a100")


def test_rows_that_are_too_many_to_share_their_matrices_are_noted():
    arrays = array(8192, 256, dtype=BF16), array(8, 256, 2048, dtype=BF16), array(8, dtype="int32")
    assert "8192 rows each read a matrix of their own out of 8" in slow_paths(jax.lax.ragged_dot, *arrays)


def test_large_scratch_is_noted():
    def layer(x, up, down):
        return jnp.tanh(x @ up) @ down

    assert "of scratch" in slow_paths(layer, array(8, 64), array(64, 1 << 20), array(1 << 20, 64))


def test_arithmetic_far_beyond_its_operands_is_noted():
    found = slow_paths(lambda x, edges: (x[:, None] > edges).sum(1), array(128256), array(4096))
    assert "operations without tensor cores" in found


def test_a_state_that_is_not_updated_in_place_is_noted():
    assert "a state of 2.1 MB is written anew" in slow_paths(lambda s: 0.9 * s + 1, array(64, 64, 128))


def test_a_long_chain_of_hops_is_noted_and_a_residual_stream_is_not():
    def next_below(x):
        return jax.lax.fori_loop(0, 24, lambda _, top: jnp.where(x < top, x, -jnp.inf).max(), jnp.inf)

    assert re.search(r"a chain of 2\d hops", slow_paths(next_below, array(128256)))

    def layers(x, w):
        return jax.lax.fori_loop(0, 30, lambda _, x: x + jnp.tanh(x / jnp.abs(x).sum()) @ w, x)

    assert not slow_paths(layers, array(4096), array(4096, 4096))


def test_a_mask_that_hides_no_tile_is_noted():
    def attend(query, keys, values, position):
        keys = keys.at[position].set(query)
        scores = keys @ query
        return jax.nn.softmax(jnp.where(jnp.arange(len(keys)) <= position, scores, scores * scores)) @ values

    assert "reads them all" in slow_paths(attend, array(64), array(32768, 64), array(32768, 64), POSITION)


def test_a_pool_of_pages_that_cannot_fill_every_row_is_not_slow():
    def attend(query, keys, values, pages, lengths):
        keys, values = (pool[pages].reshape(len(pages), -1, 128) for pool in (keys, values))
        scores = jnp.einsum("bhd,bsd->bhs", query, keys)
        is_visible = jnp.arange(keys.shape[1]) < lengths[:, None, None]
        return jnp.einsum("bhs,bsd->bhd", jax.nn.softmax(jnp.where(is_visible, scores, -1e30)), values)

    pool, tables = (
        array(2048, 64, 128, dtype=BF16),
        (array(16, 2048, dtype="int32"), array(16, dtype="int32")),
    )
    assert not slow_paths(attend, array(16, 8, 128, dtype=BF16), pool, pool, *tables)


def test_a_recurrent_state_is_not_taken_for_experts():
    def step(x, gate, state, k):
        return jax.nn.sigmoid(x @ gate)[:, None] * jnp.einsum("hkv,hk->hv", state, k)

    assert not slow_paths(step, array(4096), array(4096, 32), array(32, 128, 128), array(32, 128))


def test_a_step_far_above_its_floor_warns_once():
    step = jax_mpk.megakernel(lambda x, weight: x @ jnp.tanh(weight), target="h100")
    arrays = array(16, 8192), array(8192, 8192)
    with pytest.warns(UserWarning, match=r"test_slow_paths\.py:\d+, .* against a memory floor") as warned:
        jax.jit(step).lower(*arrays)
        jax.jit(lambda *arrays: step(*arrays) + 1).lower(*arrays)
    assert len(warned) == 1


def warnings_of(fn, *args, target="h100"):
    return [note.text for note in jax_mpk.explain(fn, *args, target=target).slow_paths if note.is_warning]


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("a long sort takes", ["sort", "argsort_bfloat16", "top_p"]),
        (
            "too little to repay a launch",
            ["penalty_set", "penalty_add", "router_8_of_128", "router_10_of_512"],
        ),
        (None, ["top_k_5", "top_k_50", "top_k_1000", "sampler"]),
    ],
)
def test_work_on_logits_warns_where_xla_is_faster(text, names):
    cases = make_cases(1, 128_256)
    for name in names:
        step, args, _ = cases[name]
        assert [text in found for found in warnings_of(step, *args)] == [True] * bool(text), name
        assert not warnings_of(step, *args, target="cpu")


def test_a_long_sort_warns_only_in_a_step_that_it_slows():
    def step(x, head):
        return top_p(x @ head)

    def found(width):
        return warnings_of(step, array(1, width, dtype=BF16), array(width, 128_256, dtype=BF16))

    assert "a long sort takes" in found(2048)[0] and not found(32768)


def test_histograms_get_no_warning_since_xla_is_slower_at_them():
    controls = Sampling(0.7, 50, 0.9, seed=0).controls(64)
    assert not warnings_of(lambda logits: choose(logits, controls, 0), array(64, 151_936, dtype=BF16))


def test_a_lone_scatter_warns_when_lowered_and_not_after_a_small_product():
    def penalise(logits, ids):
        return logits.at[ids].add(-1.0)

    ids = array(64, dtype="int32")
    with pytest.warns(UserWarning, match="XLA may be faster, so make it part of the decode step"):
        jax.jit(jax_mpk.megakernel(penalise, target="h100")).lower(array(256), ids)
    assert not warnings_of(lambda x, head, ids: penalise(x @ head, ids), array(16), array(16, 256), ids)


def test_explain_says_why_a_chain_has_more_hops_than_heavy_stages():
    def block(x, a, b):
        return (x @ a) @ b

    arrays = array(4, 32768, dtype=BF16), array(32768, 2048, dtype=BF16), array(2048, 8192, dtype=BF16)
    assert "1 hop in which the parts of a split product are added up" in str(
        jax_mpk.explain(block, *arrays, target="h100")
    )


@pytest.mark.parametrize(("name", "layers"), [("gemma4-31b", 5), ("mamba2", 4)])
def test_a_dense_layer_of_an_uneven_width_takes_at_most_six_hops(name, layers):
    model = ARCHITECTURES[name].replace(layers=layers, position=4000)
    report = jax_mpk.explain(model.step, *model.abstract_arguments(), target="h100")
    assert report.hops <= 6 * layers + 1 and not report.slow_paths


def test_a_cache_is_no_scale_for_a_quantised_query():
    def step(x, weight, scales, keys):
        sums = jnp.einsum("gk,ngk->ng", x, weight.astype(BF16), preferred_element_type=jnp.float32)
        query = (sums * scales).sum(-1).astype(BF16).reshape(4, 128)
        return jax.nn.softmax(query @ keys.T) @ keys

    arrays = array(16, 128, dtype=BF16), array(512, 16, 128, dtype="int8"), array(512, 16, dtype=BF16)
    report = jax_mpk.explain(step, *arrays, array(256, 128, dtype=BF16), target="h100")
    assert "attention" in [stage.kind for stage in report.stage_list] and not report.slow_paths


def generated_report(name):
    step = generate(name, False)
    return jax_mpk.explain(step.step, *abstract(step.arguments()), target="h100")


@pytest.mark.parametrize(("step", "absent"), [("108,layers=2", "every expert"), ("27,layers=2", "softmax")])
def test_no_note_speaks_of_what_a_step_lacks(step, absent):
    """The first has as many heads as its adapters' rank, and the second exponentials in a recurrent cell."""
    assert absent not in str(generated_report(step))


def test_a_cache_that_is_copied_twice_gets_the_warning():
    assert any(note.is_warning for note in generated_report("56").slow_paths)
