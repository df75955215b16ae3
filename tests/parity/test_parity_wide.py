"""Products of many rows, and the counters and reused memory that come with them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.engines import compiled
from support.plans import always_wide, bits, card, on_warpgroups, plan_of
from support.products import draw_product
from support.tiers import slow, slow_but_for
from support.variants import check_variant

from jax_mpk import runtime

SIZES = {
    "rows": [9, 16, 23, 32, 41, 64, 64, 100],
    "depths": [40, 128, 328, 1024, 2056, 4096],
    "widths": [24, 200, 1024, 3080],
}


@pytest.mark.filterwarnings("ignore:.*100 rows read the weights 2 times")
@pytest.mark.parametrize("seed", slow_but_for(range(16), [0, 1]))
def test_random_shapes_are_exact(seed):
    generator = np.random.default_rng(seed)
    functions, arguments, expected = zip(*(draw_product(generator, **SIZES) for _ in range(5)), strict=True)
    # Few workers take several rounds each, and little shared memory makes small tiles.
    target = always_wide(card(**[{}, {"workers": 7}, {"shared_bytes": 99 << 10}, {"workers": 40}][seed % 4]))

    def products(*arguments):
        return [function(*own) for function, own in zip(functions, arguments, strict=True)]

    assert all(s.call.copied for s in plan_of(products, *arguments, target=target).schedule.stages if s.call)
    for ours, wanted in zip(compiled(products, target=target)(*arguments), expected, strict=True):
        np.testing.assert_array_equal(ours, wanted)


@pytest.mark.cuda
@pytest.mark.parametrize("seed", slow_but_for(range(24), [1]))
def test_random_shapes_are_exact_on_warpgroups(seed):
    generator = np.random.default_rng(seed)
    sizes = {
        "rows": [8, 16, 23, 41, 64, 90, 100, 180, 190, 256],
        "depths": [40, 128, 328, 1024],
        "widths": [24, 200, 520],
    }
    functions, arguments, expected = zip(*(draw_product(generator, **sizes) for _ in range(4)), strict=True)
    target = on_warpgroups(card(workers=[1, 3, 8, 40][seed % 4]))

    def products(*arguments):
        return [function(*own) for function, own in zip(functions, arguments, strict=True)]

    calls = [
        stage.call for stage in plan_of(products, *arguments, target=target).schedule.stages if stage.call
    ]
    assert calls and all(call.tiling.batches for call in calls)
    for ours, wanted in zip(compiled(products, target=target)(*arguments), expected, strict=True):
        np.testing.assert_array_equal(ours, wanted)


@pytest.mark.parametrize(
    ("variant", "dtype", "batch"),
    [
        ("default", "bfloat16", 9),
        slow("cache=paged", "bfloat16", 20),
        slow("weights=int8_groups", "float16", 64),
        slow("weights=nibbles,cache_type=int8", "bfloat16", 33),
        slow("mlp=ragged", "float16", 16),  # in bfloat16, some of so many routings are ties
        slow("cache=latent", "bfloat16", 24),
    ],
)
def test_a_decoder_of_many_rows(variant, dtype, batch):
    check_variant(variant, dtype, always_wide(), layers=3, batch=batch, capacity=64)


def test_one_of_the_norms_of_a_residual_stream_stores_it():
    def layers(x, weights):
        for left, right in weights:
            lowered, raised = x - x.max(-1, keepdims=True), x - x.min(-1, keepdims=True)
            x = x + jnp.clip(lowered @ left, -1, 1) + jnp.clip(raised @ right, -1, 1)
        return x

    generator, target = np.random.default_rng(0), always_wide()
    x, *matrices = (
        generator.choice([-1, 0, 1], (rows, 256), p=[0.02, 0.96, 0.02]).astype(jnp.bfloat16)
        for rows in (24, *[256] * 8)
    )
    arguments = x, list(zip(matrices[::2], matrices[1::2], strict=True))
    stages = plan_of(layers, *arguments, target=target).schedule.stages
    assert any(stage.kind == "light" and len(stage.sent) == 2 for stage in stages)
    assert bits(compiled(layers, target=target)(*arguments)) == bits(jax.jit(layers)(*arguments))


def test_memory_that_is_used_again_survives_any_timing():
    def layers(x, weights):
        for up, down in weights:
            x = x + jnp.clip(x @ up, -1, 1) @ down
            x = jnp.clip(x - x.max(-1, keepdims=True) + 2, -2, 2)
        return x

    generator, target = np.random.default_rng(0), always_wide()

    def sparse(*shape):
        return generator.choice([-1, 0, 1], shape, p=[0.02, 0.96, 0.02]).astype(jnp.bfloat16)

    arguments = sparse(24, 256), [(sparse(256, 512), sparse(512, 256)) for _ in range(6)]
    memory = plan_of(layers, *arguments, target=target).memory
    assert memory.workspace_bytes < sum(mailbox.nbytes for mailbox in memory.in_workspace) / 2
    expected, step = jax.jit(layers)(*arguments), compiled(layers, target=target)
    assert np.unique(np.asarray(expected)).size > 3
    for seed in range(12):
        with runtime.options(chaos_seed=seed):
            assert bits(step(*arguments)) == bits(expected), f"chaos seed {seed}"
