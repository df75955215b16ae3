"""The one linear layer, in each of its formats."""

import jax
import numpy as np
import pytest
from flax import nnx
from quantised_cases import SIZES
from tiny_checkpoints import CONFIG

from jax_mpk.models import abstract_model, with_random_weights
from jax_mpk.models.cuts import split_parameter
from jax_mpk.models.layers import Linear
from jax_mpk.models.parallel import WHOLE, Devices, scatter, weight_specs
from jax_mpk.models.quantisation.formats import FORMATS, IN_OUT, PLAIN

RNG = np.random.default_rng(0)
X, A, B = (RNG.standard_normal(shape, np.float32) for shape in ((3, 128), (128, 4), (4, 128)))


def lora():
    adapter = nnx.eval_shape(lambda: nnx.LoRA(128, 4, 128, rngs=nnx.Rngs(0)))
    adapter.lora_a.set_value(A)
    adapter.lora_b.set_value(B)
    return adapter


@jax.jit
def apply(linear):
    with jax.default_matmul_precision("highest"):
        return linear(X)


@pytest.mark.parametrize("format", [IN_OUT, PLAIN, FORMATS["int4"]], ids=["in-out", "out-in", "int4"])
def test_an_adapter_adds_to_a_weight_in_any_format(format):
    linear = with_random_weights(Linear((128, 128), "float32", format, bias=True))
    merged = np.asarray(linear.format.decode(linear.arrays, "float32")).T + A @ B
    linear.adapter = lora()
    np.testing.assert_allclose(apply(linear), X @ merged + linear.bias[...], atol=1e-4, rtol=1e-4)


def test_a_sharded_adapter_is_summed_with_its_matrix():
    config = CONFIG | SIZES | {"num_attention_heads": 2, "intermediate_size": 128, "num_hidden_layers": 1}
    linear = with_random_weights(abstract_model(config, "float32", devices=2).layers[0].mlp.down_proj)
    linear.adapter = adapter = lora()
    adapter.lora_a = split_parameter(adapter.lora_a, linear.shard_spec, -2)
    scatter(adapter.lora_a, A, 2)
    weights, structure = jax.tree.flatten(linear)

    def on_a_shard(weights, x):
        return structure.unflatten(weights)(x)

    with jax.default_matmul_precision("highest"):
        ours = Devices(2).jit(on_a_shard, (weight_specs(linear), jax.P(None, "model")), WHOLE)(weights, X)
    np.testing.assert_allclose(ours, X @ (np.asarray(linear.weight[...]).T + A @ B), atol=1e-4, rtol=1e-4)


def test_a_stack_of_experts_refuses_an_adapter():
    stack = Linear((2, 128, 128), "float32")
    stack.adapter = lora()
    with pytest.raises(ValueError, match="cannot take an adapter"):
        stack.multiply("ni,koi->nko", X)


def test_the_default_format_traces_as_flax_does():
    def traced(make):
        return str(jax.make_jaxpr(lambda linear: linear(X))(nnx.eval_shape(make)))

    ours = traced(lambda: Linear((64, 128), "bfloat16", IN_OUT, bias=True))
    assert ours == traced(lambda: nnx.Linear(128, 64, param_dtype="bfloat16", rngs=nnx.Rngs(0)))
