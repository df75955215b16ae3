"""What is right but slow says so."""

import jax
import jax.numpy as jnp
import pytest
from support.variants import report_of

import jax_mpk


@pytest.mark.parametrize("weights", ["nibbles_halves", "nibbles_words"])
def test_a_packing_that_cannot_stream_is_noted(weights):
    assert "plain loads" in str(report_of(f"weights={weights}", "llama-3.2-1b"))


def test_a_batch_that_does_not_pay_gets_a_warning():
    def lower(rows):
        shapes = (jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in [(rows, 2048), (2048, 2048)])
        jax.jit(jax_mpk.megakernel(jnp.matmul, target="h100")).lower(*shapes)

    lower(16)
    with pytest.warns(UserWarning, match="17 rows read the weights 2 times.*leave larger batches to XLA"):
        lower(17)


def test_a_computed_weight_is_not_mistaken_for_a_large_batch():
    def project(x, values, zero_points):
        return x @ (values.astype(x.dtype) - zero_points)

    arrays = jnp.zeros((2, 2048), "bfloat16"), jnp.zeros((2048, 2048), "int8"), jnp.zeros(2048, "bfloat16")
    report = str(jax_mpk.explain(project, *arrays, target="h100"))
    assert "plain loads" in report and "rows read the weights" not in report
