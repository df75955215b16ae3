"""A model whose weights Qwix has quantised compiles as it is."""

import jax
import numpy as np
import pytest
from support.decoding import check_decoding
from support.engines import compiled_step
from tiny_checkpoints import CONFIG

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
