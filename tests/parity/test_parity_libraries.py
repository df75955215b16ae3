"""Models that were not written for this compiler."""

import jax
import jax.numpy as jnp
import pytest
from support.decoding import check_decoding
from support.engines import compiled_step
from support.library_models import plain_jax, stock_nnx, transformers_gpt2, transformers_llama

import jax_mpk

MODELS = [stock_nnx, plain_jax, transformers_gpt2, transformers_llama]
SETTINGS = [
    (3, jnp.float32),
    (1, jnp.bfloat16),
    pytest.param(1, jnp.float32, marks=pytest.mark.slow),
    pytest.param(3, jnp.bfloat16, marks=pytest.mark.slow),
]


@pytest.mark.parametrize(("batch", "dtype"), SETTINGS)
@pytest.mark.parametrize("model", MODELS)
def test_one_call_gives_xlas_results(model, batch, dtype):
    bind, weights, cache, inputs = model(batch, dtype)
    step, passed = bind(weights)
    module = jax.jit(jax_mpk.megakernel(step)).lower(passed, cache, inputs[0]).as_text()
    assert module.count("stablehlo.custom_call") == 1 and "dot_general" not in module
    check_decoding(compiled_step, bind, weights, cache, inputs)
