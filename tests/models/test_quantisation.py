"""The quantised formats, against their definitions in NumPy."""

import jax
import numpy as np
import pytest
from tiny_checkpoints import CONFIG, random_tensors, write_checkpoint

from jax_mpk.models import load, load_abstract
from jax_mpk.models.loading import weights
from jax_mpk.models.quantisation.formats import FORMATS, WeightArrays

SIZES = {"hidden_size": 96, "intermediate_size": 256}
ERRORS = {"int8": 0.008, "fp8": 0.03, "int4": 0.11}  # of rounding normal values to so many levels


def quantise(matrix, name, dtype):
    return FORMATS[name].encode(matrix, dtype)[:2]


def dequantise(values, scales, name):
    return FORMATS[name].decode(WeightArrays(values, scales), scales.dtype)


def decoded(values, scales, name):
    values, scales = np.asarray(values), np.asarray(scales, np.float32)
    if name != "int4":
        return values.astype(np.float32) * scales[..., None]
    levels = np.empty((*values.shape[:-1], 2 * values.shape[-1]), np.float32)
    levels[..., ::2], levels[..., 1::2] = values % 16, values // 16
    return (levels - 8) * np.repeat(scales, levels.shape[-1] // scales.shape[-1], -1)


@pytest.mark.parametrize("name", ERRORS)
def test_a_matrix_survives_within_its_formats_error(name):
    matrix = np.random.default_rng(0).standard_normal((6, 384), np.float32) * np.logspace(-3, 3, 6)[:, None]
    matrix[2] = 0
    values, scales = quantise(matrix, name, "float32")
    expected = {
        "int8": ("int8", 384, (6,)),
        "fp8": ("float8_e4m3fn", 384, (6,)),
        "int4": ("uint8", 192, (6, 3)),
    }
    assert (values.dtype.name, values.shape[1], scales.shape) == expected[name]
    restored = decoded(values, scales, name)
    np.testing.assert_array_equal(jax.jit(dequantise, static_argnums=2)(values, scales, name), restored)
    assert (
        np.linalg.norm(restored - matrix, axis=1) <= 1.1 * ERRORS[name] * np.linalg.norm(matrix, axis=1)
    ).all()


@pytest.mark.parametrize(
    ("name", "tied"),
    [("int4", True), *(pytest.param(name, False, marks=pytest.mark.slow) for name in ERRORS)],
)
def test_a_quantised_model_is_the_plain_model_with_rounded_matrices(name, tied, tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_BLOCK_VALUES", 96 * 128)  # several blocks a matrix
    tensors = random_tensors(CONFIG | SIZES)
    if tied:
        del tensors["lm_head.weight"]
    rounded = {
        key: decoded(*quantise(value, name, "float32"), name)
        if value.ndim == 2 and (tied or "embed" not in key)
        else value
        for key, value in tensors.items()
    }
    ours = load(write_checkpoint(tmp_path / "a", tensors, tie_word_embeddings=tied, **SIZES), quantize=name)
    plain = load(write_checkpoint(tmp_path / "b", rounded, tie_word_embeddings=tied, **SIZES))

    @jax.jit
    def logits_of(model):
        with jax.default_matmul_precision("highest"):
            return model(np.arange(9)[None], np.zeros(1, np.int32), model.empty_cache(1, 9))[0]

    np.testing.assert_allclose(logits_of(ours), logits_of(plain), atol=1e-4, rtol=1e-4)


def test_an_unknown_format_and_a_width_without_groups_are_refused(tmp_path):
    write_checkpoint(tmp_path)
    for loader in (load, load_abstract):
        with pytest.raises(ValueError, match="one of lossless, int8, fp8, int4, not 'nf4'"):
            loader(tmp_path, quantize="nf4")
        with pytest.raises(ValueError, match="multiple of 32 inputs, but one has 48"):
            loader(tmp_path, quantize="int4")
