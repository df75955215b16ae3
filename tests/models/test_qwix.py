"""A model whose weights Qwix has quantised compiles as it is, and its adapters train in an open engine."""

import jax
import numpy as np
import pytest
from flax import nnx
from support.decoding import check_decoding
from support.engines import compiled_step
from tiny_checkpoints import CONFIG

from jax_mpk import Engine
from jax_mpk.models import abstract_model, random_cache, with_random_weights

qwix = pytest.importorskip("qwix", reason="it needs the `reference` extra")
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("stored", "group", "dtype"),
    [
        ("int8", None, "float32"),
        pytest.param("int8", 32, "bfloat16", marks=slow),
        pytest.param("float8_e4m3fn", None, "float32", marks=slow),
        pytest.param("int4", 32, "float32", marks=slow),
    ],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix")
def test_weight_only_quantisation(stored, group, dtype):
    model = with_random_weights(abstract_model(CONFIG, dtype, hidden_size=96, intermediate_size=128))
    cache = random_cache(model, 1, 64)
    inputs = [(np.array([[7 + step]], np.int32), np.array([40 + step], np.int32)) for step in range(3)]
    rule = qwix.QuantizationRule(
        module_path=".*(_proj|lm_head)", weight_qtype=np.dtype(stored).type, tile_size=group
    )
    weights, structure = jax.tree.flatten(
        qwix.quantize_model(model, qwix.PtqProvider([rule]), *inputs[0], cache)
    )
    assert sum(weight.dtype == stored for weight in weights) == 2 * 7 + 1

    def step(weights, cache, inputs):
        return structure.unflatten(weights)(*inputs, cache)

    check_decoding(compiled_step, lambda weights: (step, weights), weights, cache, inputs)


@slow
@pytest.mark.parametrize(("quantize", "engine"), [(None, "mpk"), (None, "xla"), ("int8", "mpk")])
@pytest.mark.filterwarnings("ignore::DeprecationWarning:qwix")
def test_lora_trains_and_swaps_in_an_open_engine(quantize, engine, caplog):
    """Qwix takes only plain weights, so it does the quantising itself."""
    prompt, wanted = [40, 41, 42], [9, 200, 31, 77]
    base = with_random_weights(abstract_model(CONFIG, "float32"))
    inputs = np.array([prompt + wanted[:-1]]), np.zeros(1, np.int32), base.empty_cache(1, 8)
    provider = qwix.LoraProvider(module_path=".*_proj", rank=4, alpha=8.0, weight_qtype=quantize)
    model = qwix.apply_lora_to_model(base, provider, *inputs, rngs=nnx.Rngs(1))
    graph, untrained, frozen = nnx.split(nnx.clone(model), nnx.LoRAParam, ...)
    untrained = jax.tree.map(jax.numpy.array, untrained)

    def loss(adapters):
        logits, _ = nnx.merge(graph, adapters, frozen, copy=True)(*inputs)
        return -jax.nn.log_softmax(logits[0, 2:])[np.arange(4), np.array(wanted)].mean()

    @jax.jit
    def train(adapters):
        return jax.tree.map(lambda value, slope: value - 0.02 * slope, adapters, jax.grad(loss)(adapters))

    def text(adapters):
        nnx.update(model, adapters)
        return runner.submit(prompt, max_tokens=4, stop_tokens=()).result().tokens

    trained = untrained
    for _ in range(60):
        trained = train(trained)
    runner = Engine(model, max_batch=1, context=64, engine=engine)
    with jax.log_compiles():
        before = text(untrained)
        assert "Compiling" in caplog.text
        caplog.clear()
        assert text(trained) == wanted != before
        assert text(untrained) == before
        assert "Compiling" not in caplog.text
