"""Models in the formats that checkpoints come in: their kernels' results, and their plans at real sizes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support.engines import compiled
from support.plans import always_grouped, always_wide, plan_of
from support.tiers import slow

import jax_mpk
from jax_mpk.bench import Workload, measure
from jax_mpk.models import abstract_model, with_random_weights
from jax_mpk.models.layers import Linear
from jax_mpk.models.quantisation.config import PUBLISHED
from jax_mpk.models.quantisation.formats import Fp8, Int4, Int8, Mxfp4, Nvfp4

FORMATS = {
    "zeros": Int4(64, has_zeros=True),
    "ordered": Int4(32, has_zeros=True, is_ordered=True),
    "nibbles by channel": Int4(),
    "bytes with zeros": Int8(has_zeros=True),
    "fp8 by block": Fp8(64, 128),
    "fp8 by one row of blocks": Fp8(64, 256),
    "fp8 by channel": Fp8(),
    "mxfp4": Mxfp4(),
    "nvfp4": Nvfp4(),
}


@pytest.mark.parametrize(
    ("name", "dtype", "rows", "experts"),
    [
        ("ordered", "float16", 6, 4),
        ("mxfp4", "bfloat16", 6, 4),
        ("fp8 by one row of blocks", "bfloat16", 9, 0),
        ("fp8 by block", "bfloat16", 33, 0),
        *(slow(name, "bfloat16", 1, 4) for name in FORMATS),
        *(slow(name, "float16", 20, 0) for name in FORMATS),
    ],
)
def test_a_matrix_is_multiplied_on_tensor_cores(name, dtype, rows, experts):
    format, shape = FORMATS[name], (experts, 160, 320) if experts else (160, 320)
    matrix, generator = with_random_weights(Linear(shape, dtype, format)), np.random.default_rng(0)
    x, chosen = generator.standard_normal((rows, 320)).astype(dtype), generator.integers(0, 4, (rows, 2), "i")

    def multiply(matrix, x, chosen):
        return matrix.multiply("ni,nkoi->nko", x, chosen) if experts else matrix(x)

    structure, leaves = jax.tree.structure(matrix), jax.tree.leaves(matrix)
    step = lambda leaves, *others: multiply(jax.tree.unflatten(structure, leaves), *others)  # noqa: E731
    target = always_grouped() if experts else always_wide()
    (call,) = (s.call for s in plan_of(step, leaves, x, chosen, target=target).schedule.stages if s.call)
    assert call.whole.format.uses_mma and call.whole.format.weight_bytes == format.bits / 8

    planes = matrix.arrays._replace(scales=widened(matrix.arrays.scales))
    weight = np.asarray(format.decode(planes, "float32"), float)
    exact = (
        np.einsum("ni,nkoi->nko", x.astype(float), weight[chosen]) if experts else x.astype(float) @ weight.T
    )
    ours = np.asarray(compiled(step, target=target)(leaves, x, chosen), float)
    assert 0.5 < exact.std() < 2
    np.testing.assert_allclose(ours, exact, rtol=float(jnp.finfo(dtype).eps), atol=1e-4)


@pytest.mark.parametrize(("dtype", "experts"), [("bfloat16", 4), slow("float16", 0), slow("float32", 0)])
def test_nvfp4_rounds_only_its_results(dtype, experts):
    """Each output meets one scale, and together they meet every float8 number."""
    matrix = with_random_weights(Linear((experts, 254, 96) if experts else (254, 96), dtype, Nvfp4()))
    scales = np.delete(np.arange(256, dtype=np.uint8), [127, 255]).view(jnp.float8_e4m3fn)[:, None]
    matrix.scales.set_value(jnp.broadcast_to(scales, matrix.scales.shape))
    x, chosen = (
        np.random.default_rng(0).integers(-8, 8, (3, 96)).astype(dtype),
        np.int32([[3, 0], [1, 1], [2, 3]]),
    )

    def multiply(matrix, x, chosen):
        return matrix.multiply("ni,nkoi->nko", x, chosen) if experts else matrix(x)

    packed = np.asarray(matrix.weight[...])
    nibbles = np.stack([packed % 16, packed // 16], -1).reshape(matrix.shape)
    weight = nibbles.view(jnp.float4_e2m1fn).astype(float) * scales.astype(float)
    weight *= np.asarray(matrix.tensor_scale[...])[..., None]
    wide, limits = x.astype(float), jnp.finfo(dtype)
    exact = np.einsum("ni,nkoi->nko", wide, weight[chosen]) if experts else wide @ weight.T
    for step in (jax.jit(multiply), compiled(multiply)):
        ours = np.asarray(step(matrix, x, chosen), float)
        np.testing.assert_allclose(ours, exact, rtol=float(limits.eps), atol=float(limits.smallest_subnormal))


def widened(scales):
    return scales if scales.dtype == np.uint8 else scales.astype("float32")


@pytest.mark.parametrize(
    ("shape", "name", "batch"),
    [
        ("qwen3-4b", "awq+int4", 1),
        ("gpt-oss-20b", "mxfp4", 1),
        slow("gpt-oss-20b", "mxfp4", 8),
        *(slow("qwen3-8b", name, batch) for name in PUBLISHED for batch in (1, 32)),
        *(slow("qwen3-30b-a3b", name, 8) for name in ("awq", "gptq-ordered", "fp8-block")),
    ],
)
def test_a_real_size_has_no_slow_path(shape, name, batch):
    workload = Workload(shape, abstract_model(shape, quantize=name, num_hidden_layers=1), batch)
    report = jax_mpk.explain(workload.step(), *workload.abstract_arguments(), target="h100")
    assert "No slow paths" in str(report), str(report)


@pytest.mark.parametrize(
    ("shape", "name"),
    [slow("gpt-oss-20b", "mxfp4"), slow("qwen3-30b-a3b", "fp8-block"), slow("qwen3-30b-a3b", "nvfp4")],
)
def test_the_benchmark_finds_parity(shape, name):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "vocab_size": 512}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_experts": 8, "num_local_experts": 8}
    model = abstract_model(shape, quantize=name, num_hidden_layers=2, num_experts_per_tok=2, **sizes)
    result = measure(Workload(shape, model, steps=2), 1e10, ("mpk",), 1)
    assert result.features == [f"{name} weights"]
    assert result.timings["mpk"].parity_error <= result.timings["mpk"].parity_allowed
