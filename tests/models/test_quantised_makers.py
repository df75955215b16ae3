"""Matrices that their makers' own code packed decode to what that code makes of them."""

import importlib.util
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from quantised_cases import integers

from jax_mpk.models.loading.files import Files
from jax_mpk.models.loading.tensors import list_tensors
from jax_mpk.models.quantisation.config import read_scheme
from jax_mpk.models.settings import Settings

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.slow
SHAPE = (96, 256)
FOUR_ROUNDINGS = 4 * 2.0**-24  # makers multiply NVFP4's three factors in another order


def decoded(folder, declared, tensors):
    from safetensors.torch import save_file

    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
    scheme = read_scheme(Settings({"quantization_config": declared}))
    return {
        key: tensor.read(np.dtype("f")) for key, tensor in scheme.gather(list_tensors(Files(folder))).items()
    }


def under(prefix, tensors):
    return {prefix + key: tensor for key, tensor in tensors.items()}


@pytest.mark.parametrize(
    ("format", "weights"),
    [
        ("pack-quantized", {"num_bits": 4, "group_size": 128}),
        ("pack-quantized", {"num_bits": 4, "group_size": 32, "symmetric": False}),
        ("pack-quantized", {"num_bits": 8, "strategy": "channel", "symmetric": False}),
        ("int-quantized", {"num_bits": 8, "strategy": "channel"}),
        ("float-quantized", {"type": "float", "strategy": "tensor"}),
        ("float-quantized", {"type": "float", "strategy": "block", "block_structure": [32, 128]}),
        (
            "mxfp4-pack-quantized",
            {"type": "float", "num_bits": 4, "group_size": 32, "scale_dtype": torch.uint8},
        ),
    ],
)
def test_compressed_tensors(format, weights, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    torch.manual_seed(0)
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(**weights))
    grids = {"tensor": (1,), "channel": (96, 1), "block": (3, 2)}
    grid = grids.get(weights.get("strategy")) or (96, 256 // weights["group_size"])
    state = {"weight": torch.randn(SHAPE), "weight_scale": 2.0 ** torch.randint(-3, 0, grid)}
    if not scheme.weights.symmetric:
        state["weight_zero_point"] = torch.randint(-8, 8, grid, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry(format)
    stored = compressor.compress(state, scheme)
    declared = QuantizationConfig(config_groups={"group_0": scheme}, format=format).model_dump(mode="json")
    ours = decoded(tmp_path, declared, under("q_proj.", stored))["q_proj.weight"]
    np.testing.assert_array_equal(ours, compressor.decompress(stored, scheme)["weight"].float())


@pytest.mark.parametrize("symmetric", [True, False])
def test_compressed_tensors_stack_of_experts(symmetric, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    torch.manual_seed(0)
    weights = QuantizationArgs(num_bits=4, group_size=32, symmetric=symmetric)
    scheme, grid = QuantizationScheme(targets=["Linear"], weights=weights), (3, 96, 8)
    state = {"weight": torch.randn(3, *SHAPE), "weight_scale": 2.0 ** torch.randint(-3, 0, grid)}
    if not symmetric:
        state["weight_zero_point"] = torch.randint(-8, 8, grid, dtype=torch.int8)
    compressor = BaseCompressor.get_value_from_registry("pack-quantized")
    stored = compressor.compress(state, scheme)
    declared = QuantizationConfig(config_groups={"group_0": scheme}, format="pack-quantized")
    stack = "mlp.experts.down_proj"
    tensors = {key.replace("weight", stack): tensor for key, tensor in stored.items()}
    ours = decoded(tmp_path, declared.model_dump(mode="json"), tensors)[stack]
    np.testing.assert_array_equal(ours, compressor.decompress(stored, scheme)["weight"].float())


@pytest.mark.parametrize("preset", ["NVFP4", "NVFP4A16"])
def test_compressed_tensors_nvfp4(preset, tmp_path):
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    torch.manual_seed(0)
    scheme, format = quantization.preset_name_to_scheme(preset, ["Linear"]), "nvfp4-pack-quantized"
    weight = torch.randn(SHAPE)
    divisor, groups = generate_gparam(weight.min(), weight.max()), weight.unflatten(1, (-1, 16))
    scales, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), scheme.weights, divisor)
    state = {"weight": weight, "weight_scale": scales, "weight_global_scale": divisor}
    stored = BaseCompressor.get_value_from_registry(format).compress(state, scheme)
    declared = quantization.QuantizationConfig(config_groups={"group_0": scheme}, format=format)
    ours = decoded(tmp_path, declared.model_dump(mode="json"), under("q_proj.", stored))["q_proj.weight"]
    # Its `decompress` does the same in bfloat16.
    levels = unpack_fp4_from_uint8(stored["weight_packed"], *SHAPE, dtype=torch.float32)
    scales = stored["weight_scale"].float()
    theirs = quantization.dequantize(levels, scales, args=scheme.weights, global_scale=divisor)
    np.testing.assert_allclose(ours, theirs, rtol=FOUR_ROUNDINGS)
    assert np.linalg.norm(ours - weight.numpy()) < 0.11 * np.linalg.norm(weight)


def test_modelopt_nvfp4(tmp_path):
    nvfp4 = pytest.importorskip("modelopt.torch.quantization.qtensor").NVFP4QTensor
    torch.manual_seed(0)
    packed, scales, second = nvfp4.quantize(torch.randn(SHAPE), 16)
    stored = {"weight": packed._quantized_data, "weight_scale": scales, "weight_scale_2": second}
    ours = decoded(tmp_path, {"quant_algo": "NVFP4"}, under("q_proj.", stored))["q_proj.weight"]
    theirs = packed.dequantize(torch.float32, scale=scales, double_scale=second, block_sizes={-1: 16})
    np.testing.assert_allclose(ours, theirs, rtol=FOUR_ROUNDINGS)


def test_transformers_fp8_by_block(tmp_path):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    torch.manual_seed(0)
    quantiser = types.SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=(32, 128)))
    stored = Fp8Quantize(quantiser).convert({"q_proj.weight": torch.randn(SHAPE)})
    declared = quantiser.quantization_config.to_dict() | {
        "quant_method": "fp8",
        "weight_block_size": [32, 128],
    }
    theirs = Fp8Dequantize(quantiser)._dequantize_one(*stored.values(), output_dtype=torch.float32)
    np.testing.assert_array_equal(decoded(tmp_path, declared, stored)["q_proj.weight"], theirs)


def test_transformers_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    torch.manual_seed(0)
    blocks = torch.randint(0, 256, (3, 16, 4, 16), dtype=torch.uint8)
    scales = torch.randint(100, 140, (3, 16, 4), dtype=torch.uint8)
    stored = under("experts.gate_up_proj", {"_blocks": blocks, "_scales": scales})
    ours = decoded(tmp_path, {"quant_method": "mxfp4"}, stored)
    theirs = convert_moe_packed_tensors(blocks, scales).float().mT
    np.testing.assert_array_equal(ours["experts.gate_proj.weight"], theirs[:, ::2])
    np.testing.assert_array_equal(ours["experts.up_proj.weight"], theirs[:, 1::2])


def module_alone(name, monkeypatch):
    """Without its packages' __init__, which need the transformers and the CUDA of their day."""
    top, *inner, _ = name.split(".")
    if (spec := importlib.util.find_spec(top)) is None:
        pytest.skip(f"{top} is not installed")
    for depth in range(len(inner) + 1):
        package = types.ModuleType(".".join([top, *inner[:depth]]))
        package.__path__ = [str(Path(spec.submodule_search_locations[0], *inner[:depth]))]
        monkeypatch.setitem(sys.modules, package.__name__, package)
    return importlib.import_module(name)


def linear_of(matrix):
    linear = torch.nn.Linear(*SHAPE[::-1], bias=False)
    linear.weight.data = torch.tensor(matrix, dtype=torch.float32)
    return linear


def test_autoawq(tmp_path, monkeypatch):
    gemm = module_alone("awq.modules.linear.gemm", monkeypatch)
    _, scales, zeros, _, matrix = integers(np.random.default_rng(0), SHAPE, 4, 128, False)
    grids = {"scales": torch.tensor(scales.T).float(), "zeros": torch.tensor(zeros.T)}
    packed = gemm.WQLinear_GEMM.from_linear(linear_of(matrix), 4, 128, **grids)
    ours = decoded(tmp_path, {"quant_method": "awq"}, under("q_proj.", packed.state_dict()))
    np.testing.assert_array_equal(ours["q_proj.weight"], matrix)


@pytest.mark.parametrize("bits", [4, 8])
def test_autogptq(bits, tmp_path, monkeypatch):
    pytest.importorskip("transformers.pytorch_utils")
    qlinear = module_alone("auto_gptq.nn_modules.qlinear.qlinear_cuda", monkeypatch)
    levels, scales, zeros, groups, _ = integers(
        np.random.default_rng(0), SHAPE, bits, 64, False, is_ordered=True
    )
    zeros = zeros.clip(1)  # its packing of a 0 overwrites the neighbours
    matrix = (levels - zeros[:, groups]) * scales[:, groups].astype(float)
    packed = qlinear.QuantLinear(bits, 64, *SHAPE[::-1], bias=False)
    packed.pack(linear_of(matrix), torch.tensor(scales).float(), torch.tensor(zeros), torch.tensor(groups))
    declared = {"quant_method": "gptq", "bits": bits, "group_size": 64, "sym": False, "desc_act": True}
    ours = decoded(tmp_path, declared, under("q_proj.", packed.state_dict()))
    np.testing.assert_array_equal(ours["q_proj.weight"], matrix)
