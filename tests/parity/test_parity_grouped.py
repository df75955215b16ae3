"""Rows that chose the same expert share one read of it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.engines import compiled
from support.plans import always_grouped, bits, card, on_warpgroups, plan_of
from support.tiers import slow, slow_but_for
from support.variants import check_variant, each, report_of

import jax_mpk
from jax_mpk import runtime


def grouped_stages(fn, *args, target):
    stages = plan_of(fn, *args, target=target).schedule.stages
    return [stage for stage in stages if getattr(stage.call, "grouping", None)]


def choices(generator, rows, experts):
    """Even, all alike, lopsided, as many crews as there can be, and out of range."""
    yield generator.integers(0, experts, rows)
    yield np.full(rows, experts - 1)
    yield np.minimum(generator.geometric(0.5, rows), experts) - 1
    yield generator.permutation(np.maximum(experts - 1 - np.arange(rows), 0))
    yield generator.integers(-experts, 2 * experts, rows)


def small(generator, shape, dtype):
    """Small integers make every order of the sums exact."""
    return generator.integers(-2, 3, shape).astype(jnp.dtype(dtype))


def check_choices(generator, product, arrays, rows, experts, target):
    assert grouped_stages(product, np.zeros(rows, np.int32), *arrays, target=target)
    ours, theirs = compiled(product, target=target), jax.jit(product)
    for seed, chosen in enumerate(choices(generator, rows, experts)):
        with runtime.options(chaos_seed=seed):
            result = ours(chosen.astype(np.int32), *arrays)
        np.testing.assert_array_equal(result, theirs(chosen.astype(np.int32), *arrays), f"choices {seed}")


@pytest.mark.parametrize("seed", slow_but_for(range(16), [0, 2]))
def test_random_shapes_are_exact(seed):
    generator = np.random.default_rng(seed)
    rows, experts = generator.choice([3, 9, 24, 70, 300]), generator.choice([2, 5, 16, 40])
    depth = generator.choice([40, 128, 328, 1024, 8192 if rows * experts < 400 else 64])
    width = generator.choice([24 if rows < 48 else 168, 200, 512 if rows * depth < 30000 else 160])
    k_major, is_gated = generator.random(2) < 0.5
    dtype = generator.choice(["bfloat16", "float16", "float32"])
    matrix = (width * (1 + is_gated), depth)[:: 1 if k_major else -1]

    def product(chosen, x, weights, bias):
        spelling = "gk,gnk->gn" if k_major else "gk,gkn->gn"
        sums = jnp.einsum(spelling, x, weights[chosen], preferred_element_type="float32")
        return (jnp.maximum(*jnp.split(sums, 2, -1)) if is_gated else sums) + bias[chosen]

    arrays = [
        small(generator, shape, dtype) for shape in ((rows, depth), (experts, *matrix), (experts, width))
    ]
    card_of_seed = card(**[{}, {"workers": 7}, {"shared_bytes": 99 << 10}, {"workers": 40}][seed % 4])
    check_choices(generator, product, arrays, rows, experts, always_grouped(card_of_seed))


@pytest.mark.cuda
@pytest.mark.parametrize(("tokens", "experts"), [(40, 3), slow(150, 4), slow(256, 16)])
def test_large_crews_run_on_warpgroups(tokens, experts):
    def mlp(chosen, x, up, down):
        chosen = chosen.reshape(tokens, 2)
        hidden = jnp.maximum(*jnp.split(jnp.einsum("td,tehd->teh", x, up[chosen]), 2, -1)).clip(-2, 2)
        return jnp.einsum("teh,tedh->ted", hidden, down[chosen], preferred_element_type="float32")

    generator, target = np.random.default_rng(0), on_warpgroups(always_grouped(card(workers=5)))
    shapes = (tokens, 128), (experts, 384, 128), (experts, 128, 192)
    arrays = [small(generator, shape, "bfloat16") for shape in shapes]
    stages = grouped_stages(mlp, np.zeros(2 * tokens, np.int32), *arrays, target=target)
    assert [stage.call.tiling.batches is not None for stage in stages] == [True, True]
    assert stages[0].call.x.attr.size == tokens * 128
    check_choices(generator, mlp, arrays, 2 * tokens, experts, target)


@pytest.mark.parametrize("mode", ["fill", slow("clip")])
def test_scales_follow_their_expert(mode):
    def product(chosen, x, values, scales):
        values, scales = values[chosen], jnp.take(scales, chosen, axis=0, mode=mode)
        return jnp.einsum("gsk,gnsk->gn", x.astype("float32"), values * scales[..., None])

    generator = np.random.default_rng(0)
    shapes = {(20, 4, 128): "bfloat16", (6, 64, 4, 128): "int8", (6, 64, 4): "float32"}
    arrays = [small(generator, *each) for each in shapes.items()]
    check_choices(generator, product, arrays, 20, 6, always_grouped())


def test_packed_experts_are_shared():
    def product(chosen, x, packed):
        return jnp.einsum("gk,gnk->gn", x, jax_mpk.unpack(packed)[chosen], preferred_element_type="float32")

    generator = np.random.default_rng(0)
    packed = jax_mpk.pack(jnp.asarray(small(generator, (5, 256, 256), "bfloat16")))
    assert packed.nbytes < 5 * 256 * 256 * 2
    check_choices(
        generator, product, [small(generator, (20, 256), "bfloat16"), packed], 20, 5, always_grouped()
    )


def test_rows_with_matrices_of_their_own_share_nothing():
    def product(chosen, x, weights):
        return jnp.einsum("gk,gnk->gn", x, weights[jnp.arange(len(x)), chosen])

    def scaled(chosen, x, weights, own):
        matrices = weights[0, chosen].reshape(12, 64, 2, 128) * own[..., None]
        return jnp.einsum("gk,gnk->gn", x, matrices.reshape(12, 64, 256))

    generator, target = np.random.default_rng(0), always_grouped()
    shapes = (12, 256), (12, 3, 64, 256), (12, 64, 2)
    arrays = np.ones(12, np.int32), *(small(generator, shape, "float32") for shape in shapes)
    for function, own in ((product, arrays[:3]), (scaled, arrays)):
        assert bits(compiled(function, target=target)(*own)) == bits(jax.jit(function)(*own))


@pytest.mark.parametrize(
    ("variant", "dtype", "batch"),
    [
        ("mlp=einsum", "float16", 9),
        slow("mlp=einsum_in_out", "float32", 5),
        slow("mlp=multiply_sum,shared=gated", "float16", 12),
        slow("mlp=vmap,routing=sigmoid", "float16", 6),
        slow("mlp=ragged,routing=grouped", "float32", 17),
    ],
)
def test_a_decoder_with_crews(variant, dtype, batch):
    """Not in bfloat16, where some of so many routings are ties."""
    check_variant(variant, dtype, always_grouped(), layers=2, batch=batch, capacity=64)


@pytest.mark.parametrize(
    "variant",
    slow_but_for([v for v in each("mlp") if v not in ("mlp=one_hot", "mlp=sliced")], ["mlp=ragged"]),
)
def test_a_large_batch_reads_each_expert_about_once(variant):
    report, dense = (
        report_of(each, "qwen3-30b-a3b", batch=64, capacity=256) for each in (variant, "default")
    )
    assert 120 < (report.bytes_read - dense.bytes_read) / (2 * 3 * 2048 * 768) < 132


@pytest.mark.host
@pytest.mark.parametrize(("batch", "readers"), [(1, "product"), (4, "light")])
def test_a_batchs_experts_are_summed_once(batch, readers):
    """One row's terms are few enough for every task of the next product to add them up."""

    def layers(x, experts, chosen, after):
        terms = jnp.einsum("bek,benk->ben", x, experts[chosen], preferred_element_type="float32")
        return terms.sum(1).astype(x.dtype) @ after

    shapes = (batch, 8, 512), (128, 2048, 512), (2048, 4096)
    x, experts, after = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes)
    tasks = plan_of(layers, x, experts, np.zeros((batch, 8), np.int32), after).tasks
    terms = next(box for stage in tasks.stages if stage.call for box in stage.sent)
    assert {stage.kind for stage in tasks.readers[terms]} == {readers}
