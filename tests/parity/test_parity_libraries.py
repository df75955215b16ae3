"""Models that were not written for this compiler."""

import jax
import jax.numpy as jnp
import pytest
from support.decoding import check_decoding
from support.engines import compiled_step
from support.library_models import (
    flax_transformers,
    plain_jax,
    stock_nnx,
    transformers_gpt2,
    transformers_llama,
)
from support.tiers import each_once_by_default, slow

import jax_mpk

MODELS = [stock_nnx, plain_jax, transformers_gpt2, transformers_llama]
CASES = each_once_by_default(MODELS, [(3, "float32"), (1, "bfloat16")])
CASES += [slow(model, setting) for model in MODELS for setting in [(1, "float32"), (3, "bfloat16")]]


@pytest.mark.parametrize(
    ("model", "setting"), CASES, ids=lambda value: getattr(value, "__name__", str(value))
)
def test_one_call_gives_xlas_results(model, setting):
    batch, dtype = setting
    bind, weights, cache, inputs = model(batch, getattr(jnp, dtype))
    step, passed = bind(weights)
    module = jax.jit(jax_mpk.megakernel(step)).lower(passed, cache, inputs[0]).as_text()
    assert module.count("stablehlo.custom_call") == 1 and "dot_general" not in module
    check_decoding(compiled_step, bind, weights, cache, inputs)


def test_transformers_llama_writes_its_own_text_through_the_engine():
    library = flax_transformers()
    config = library.LlamaConfig(99, 32, 64, 2, 4, 2, max_position_embeddings=48, initializer_range=0.3)
    theirs = library.FlaxLlamaForCausalLM(config)

    def step(weights, cache, tokens, positions):
        output = theirs(
            tokens, jnp.ones((1, 48), jnp.int32), positions, params=weights, past_key_values=cache
        )
        return output.logits, output.past_key_values

    model = jax_mpk.StepModel(step, theirs.params, theirs.init_cache(1, 48), context=48)
    engine = jax_mpk.Engine(model, max_batch=2, batch_sizes=[])
    requests = [
        engine.submit(range(size, 2 * size), max_tokens=new) for size, new in [(7, 20), (1, 3), (10, 9)]
    ]
    for request in requests:
        text = request.prompt + request.result().tokens
        with jax.default_matmul_precision("highest"):
            best = theirs(jnp.array([text + [0] * (48 - len(text))])).logits[0].argmax(-1).tolist()
        assert (
            len(text) > len(request.prompt)
            and request.tokens == best[len(request.prompt) - 1 : len(text) - 1]
        )
