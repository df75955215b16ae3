"""Random matrices in each maker's layout, packed a field at a time, beside the numbers that they mean."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from tiny_checkpoints import CONFIG, random_tensors, write_checkpoint

SIZES = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 2, "num_hidden_layers": 1}
E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()


def words(fields, bits, order=None):
    """Along the last axis. `order` has the neighbour in each field of a word, from the lowest up."""
    count = 32 // bits
    packed = sum(fields[..., own::count] << at * bits for at, own in enumerate(order or range(count)))
    return packed.astype(np.uint32).view(np.int32)


def integers(rng, shape, bits, group, is_symmetric, is_ordered=False):
    """Levels, scales and zero points, each input's group, and the matrix."""
    outputs, inputs = shape
    groups = np.arange(inputs) // (group if group > 0 else inputs)
    groups, grid = rng.permutation(groups) if is_ordered else groups, (outputs, groups.max() + 1)
    levels = rng.integers(0, 2**bits, shape)
    zeros = np.full(grid, 2 ** (bits - 1)) if is_symmetric else rng.integers(0, 2**bits, grid)
    scales = (rng.uniform(2, 4, grid) / 2**bits / inputs**0.5).astype(np.float16)
    return (
        levels,
        scales,
        zeros,
        groups.astype(np.int32),
        (levels - zeros[:, groups]) * scales[:, groups].astype(float),
    )


def awq(rng, shape):
    levels, scales, zeros, _, matrix = integers(rng, shape, 4, 64, False)
    pack = partial(words, bits=4, order=[0, 2, 4, 6, 1, 3, 5, 7])
    return {"qweight": pack(levels.T), "qzeros": pack(zeros.T), "scales": scales.T}, matrix


def gptq(rng, shape, bits=4, group_size=64, sym=True, desc_act=False, checkpoint_format="gptq"):
    levels, scales, zeros, groups, matrix = integers(rng, shape, bits, group_size, sym, desc_act)
    zeros = words(zeros.T - (checkpoint_format == "gptq"), bits)
    own = {"qweight": words(levels, bits).T, "qzeros": zeros, "scales": scales.T, "g_idx": groups}
    return own | {"bias": np.zeros(shape[0], np.float16)}, matrix


def packed_integers(rng, shape, num_bits, group_size=-1, symmetric=True, actorder=None, **_):
    levels, scales, zeros, groups, matrix = integers(rng, shape, num_bits, group_size, symmetric, actorder)
    own = {"weight_packed": words(levels, num_bits), "weight_scale": scales, "weight_shape": np.array(shape)}
    own |= {} if symmetric else {"weight_zero_point": words(zeros.T, num_bits).T}
    return own | ({"weight_g_idx": groups} if actorder else {}), matrix


def plain_integers(rng, shape, symmetric=True, **_):
    levels, scales, zeros, _, matrix = integers(rng, shape, 8, -1, symmetric)
    own = {"weight": (levels - 128).astype(np.int8), "weight_scale": scales, "input_scale": np.ones(1, "f")}
    return own | ({} if symmetric else {"weight_zero_point": (zeros - 128).astype(np.int8)}), matrix


def fp8(rng, shape, block=None, name="weight_scale", spelled=None):
    """With no block, one scale for the tensor."""
    *stack, outputs, inputs = shape
    rows, columns = block or (outputs, inputs)
    values = (rng.standard_normal(shape) * 100).clip(-448, 448).astype(jnp.float8_e4m3fn)
    grid = (*stack, -(-outputs // rows), -(-inputs // columns))
    scales = (rng.uniform(0.5, 1.5, grid) / 100 / inputs**0.5).astype(np.float32)
    matrix = values.astype(float) * scales.repeat(rows, -2).repeat(columns, -1)[..., :outputs, :inputs]
    own = {"weight": values, name: scales if spelled is None else scales.reshape(spelled)}
    return own | {"input_scale": np.ones((), "f")}, matrix


def mxfp4(rng, shape):
    """Its blocks, its exponents and the matrix."""
    nibbles = rng.integers(0, 16, (*shape[:-1], shape[-1] // 32, 32), np.uint8)
    exponents = rng.integers(120, 123, nibbles.shape[:-1], np.uint8)
    matrix = (E2M1[nibbles] * 2.0 ** (exponents[..., None] - 127.0)).reshape(shape)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4, exponents, matrix


def packed_mxfp4(rng, shape, **_):
    blocks, exponents, matrix = mxfp4(rng, shape)
    return {"weight_packed": blocks.reshape(shape[0], -1), "weight_scale": exponents}, matrix


def nvfp4(rng, shape):
    """As ModelOpt names it. No two matrices have the same second scale."""
    nibbles = rng.integers(0, 16, shape, np.uint8)
    scales = rng.uniform(0, 448, (*shape[:-1], shape[-1] // 16)).astype(jnp.float8_e4m3fn)
    second = np.array(rng.uniform(0.5, 1.5, shape[:-2]) / 750 / shape[-1] ** 0.5, np.float32)
    matrix = E2M1[nibbles] * scales.astype(float).repeat(16, -1) * second[..., None, None]
    own = {"weight": nibbles[..., ::2] | nibbles[..., 1::2] << 4, "weight_scale": scales}
    return own | {"weight_scale_2": second, "input_scale": np.full((), 3, "f")}, matrix


def packed_nvfp4(rng, shape, **_):
    own, matrix = nvfp4(rng, shape)
    divisor = 1 / own["weight_scale_2"][..., None]
    packed = {"weight_packed": own["weight"], "weight_scale": own["weight_scale"]}
    matrix = (matrix / own["weight_scale_2"][..., None, None]) * (1 / divisor[..., None])
    return packed | {"weight_global_scale": divisor, "input_global_scale": np.full(1, 3, "f")}, matrix


class Case(NamedTuple):
    declared: dict
    draw: object


def gptq_case(**options):
    return Case({"quant_method": "gptq", "bits": 4, "group_size": 64} | options, partial(gptq, **options))


def compressed_case(format, draw, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    declared = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    return Case(
        declared | {"ignore": ["lm_head", "re:.*mlp.gate$"]},
        draw if "float" in format else partial(draw, **weights),
    )


BY_GROUP = {"strategy": "group", "group_size": 32}
NVFP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
CASES = {
    "awq": Case({"quant_method": "awq", "bits": 4, "group_size": 64, "version": "GEMM"}, awq),
    "gptq": gptq_case(),
    "gptq with zero points": gptq_case(sym=False),
    "gptq v2, ordered, a short last group": gptq_case(
        sym=False, desc_act=True, checkpoint_format="gptq_v2", group_size=128
    ),
    "gptq of bytes": gptq_case(bits=8, sym=False, desc_act=True),
    "gptq by channel": gptq_case(group_size=-1, desc_act=True),
    "auto-round": Case(
        {"quant_method": "auto-round", "bits": 4, "group_size": 64, "packing_format": "auto_round:auto_gptq"},
        gptq,
    ),
    "fp8 by block": Case(
        {"quant_method": "fp8", "weight_block_size": [128, 64]},
        partial(fp8, block=(128, 64), name="weight_scale_inv"),
    ),
    "fp8 by tensor": Case({"quant_method": "fp8", "activation_scheme": "static"}, partial(fp8, spelled=(1,))),
    "modelopt": Case({"quant_method": "modelopt", "quant_algo": "FP8"}, partial(fp8, spelled=())),
    "compressed w4a16": compressed_case("pack-quantized", packed_integers, num_bits=4, **BY_GROUP),
    "compressed w4a16, asymmetric and ordered": compressed_case(
        "pack-quantized", packed_integers, num_bits=4, symmetric=False, actorder="group", **BY_GROUP
    ),
    "compressed w8a16": compressed_case("pack-quantized", packed_integers, num_bits=8, strategy="channel"),
    "compressed w8a8": compressed_case("int-quantized", plain_integers, strategy="channel", symmetric=False),
    "compressed fp8 by channel": compressed_case(
        "float-quantized", partial(fp8, block=(1, 256)), type="float", strategy="channel"
    ),
    "compressed mxfp4": compressed_case(
        "mxfp4-pack-quantized", packed_mxfp4, num_bits=4, type="float", **BY_GROUP
    ),
    "modelopt nvfp4": Case({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}, nvfp4),
    "compressed nvfp4": compressed_case("nvfp4-pack-quantized", packed_nvfp4, **NVFP4),
}


def quantised_tensors(draw, tensors=None):
    """With every layer's matrices drawn anew: as they are stored, and as plain numbers."""
    rng, stored = np.random.default_rng(0), {}
    plain = dict(tensors or random_tensors(CONFIG | SIZES))
    for key, value in plain.items():
        if key.endswith("_proj.weight"):
            own, matrix = draw(rng, value.shape)
            stored |= {
                key.removesuffix("weight") + name: np.array(part, order="C") for name, part in own.items()
            }
            plain[key] = np.array(matrix, np.float32, order="C")
        else:
            stored[key] = value
    return stored, plain


def write_pair(folder, declared, stored, plain, **config):
    config = SIZES | config
    ours = write_checkpoint(folder / "quantised", stored, quantization_config=declared, **config)
    return ours, write_checkpoint(folder / "plain", plain, **config)


@partial(jax.jit, static_argnums=1)
def logits_of(model, count=9):
    with jax.default_matmul_precision("highest"):
        return model(np.arange(count)[None], np.zeros(1, np.int32), model.empty_cache(1, count))[0]
