"""Products so small that their weights wait in registers."""

import jax.numpy as jnp
import numpy as np
import pytest
from support.engines import compiled
from support.plans import card, plan_of
from support.products import draw_product
from support.tiers import slow_but_for

from benchmarks.tuning import retuned
from jax_mpk import runtime
from jax_mpk.compiler.pipeline import program_of


@pytest.mark.parametrize("seed", slow_but_for(range(12), [0, 1]))
def test_random_shapes_are_exact(seed):
    generator = np.random.default_rng(seed)
    sizes = {"rows": [1, 1, 2, 5, 7], "depths": [40, 256, 328, 576, 1096], "widths": [168, 520, 1024, 3080]}
    target = retuned(card(), held_registers=104)
    held = 0
    for _ in range(3):
        product, arguments, expected = draw_product(generator, **sizes)
        held += "HeldProduct" in program_of(plan_of(product, *arguments, target=target)).source
        with runtime.options(chaos_seed=seed):
            np.testing.assert_array_equal(compiled(product, target=target)(*arguments), expected)
    assert held


@pytest.mark.host
def test_a_matrix_that_data_picks_is_not_held():
    """Its weights come after x, so waiting for them first would only delay the prologue."""
    x, weights = jnp.zeros((1, 512), jnp.bfloat16), jnp.zeros((4, 512, 1024), jnp.bfloat16)

    def source(product):
        return program_of(
            plan_of(product, x, weights, np.int32(1), target=runtime.resolve_target("h100"))
        ).source

    assert "HeldProduct" in source(lambda x, weights, chosen: x @ weights[1])
    assert "HeldProduct" not in source(lambda x, weights, chosen: x @ weights[chosen])
