"""Real models' steps compile for each card with no spills, and fit it. None of this needs a GPU."""

import re

import jax
import pytest
from support.plans import plan_of, shared_program
from support.tiers import slow, slow_but_for

from benchmarks import logits
from benchmarks.architectures import ARCHITECTURES
from benchmarks.tuning import retuned
from jax_mpk import explain, runtime
from jax_mpk.bench import Workload
from jax_mpk.compiler.pipeline import program_of
from jax_mpk.generation import Sampling
from jax_mpk.generation.step import Extras, ModelStep, Scored
from jax_mpk.models import abstract_model
from jax_mpk.runtime.linker import find_linker

pytestmark = pytest.mark.host

REGISTERS_PER_SM = 65_536
ARCHES = {"a100": 80, "rtx3090": 86, "rtx4090": 89, "h100": 90, "b200": 100, "rtx5090": 120}
# A call saves its caller's registers, and the report cannot tell that from a spill.
INLINED = {"inlined_lines": 10**6, "inlined_heavy_routines": 100}


def assert_builds_and_fits(program, card):
    target = runtime.resolve_target(card)
    assert program.workers <= target.workers and program.shared_bytes <= target.shared_bytes
    binary = runtime.compile_cuda(program.source, ARCHES[card])
    assert binary.spill_bytes == 0, binary.log
    assert "wgmma" not in binary.log, "ptxas waits for each one"
    assert binary.registers * program.threads <= REGISTERS_PER_SM


def program_for(card, shape, batch=1, dtype="bfloat16", quantize=None, devices=1, tuning=None, **options):
    depth = {"n_layer" if shape == "gpt2" else "num_hidden_layers": 2}
    model = abstract_model(shape, dtype, quantize=quantize, devices=devices, **depth)
    workload = Workload(shape, model, batch, capacity=1024, **options)
    target = retuned(runtime.resolve_target(card), **tuning or {})
    (plan,) = explain(workload.step(), *workload.abstract_arguments(), target=target).plans
    return program_of(plan)


@pytest.mark.parametrize(
    ("card", "shape", "batch"),
    [
        ("a100", "smollm2-135m", 1),
        ("rtx3090", "qwen3-8b", 1),
        ("rtx4090", "qwen3-8b", 16),
        ("rtx5090", "llama-3.2-1b", 8),
        ("h100", "llama-3.2-1b", 1),
        ("b200", "qwen3-0.6b", 8),
        ("h100", "qwen3-8b", 64),
    ],
)
def test_a_step_builds_for_each_card(card, shape, batch):
    assert_builds_and_fits(program_for(card, shape, batch), card)


@pytest.mark.slow
@pytest.mark.parametrize("card", ARCHES)
def test_a_step_with_an_fp8_cache_builds(card):
    assert_builds_and_fits(program_for(card, "qwen3-8b", 8, page_size=64, kv_cache_dtype="fp8"), card)


@pytest.mark.parametrize(
    ("shape", "batch", "tokens", "quantize"),
    [
        ("qwen3-8b", 4, 16, "int4"),
        slow("qwen3-8b", 256, 1, None),
        slow("qwen3-8b", 2, 64, "fp8"),
        slow("qwen3-8b", 64, 1, "nvfp4"),
        slow("qwen3-8b", 200, 1, "lossless"),
        slow("llama-3.2-1b", 37, 1, "int8"),
        slow("qwen3-30b-a3b", 16, 16, None),
    ],
)
def test_warpgroups_build(shape, batch, tokens, quantize):
    program = program_for("h100", shape, batch, quantize=quantize, tokens=tokens, page_size=64)
    assert "WarpgroupProduct<" in program.source
    assert_builds_and_fits(program, "h100")


@pytest.mark.slow
@pytest.mark.parametrize(("card", "batch"), [("h100", 16), ("h100", 64), ("a100", 32), ("rtx5090", 32)])
def test_many_rows_of_float32_build(card, batch):
    assert_builds_and_fits(program_for(card, "llama-3.2-1b", batch, "float32"), card)


@pytest.mark.slow
@pytest.mark.parametrize("card", ARCHES)
@pytest.mark.parametrize(("shape", "cache"), [("qwen3-8b", None), ("qwen3-8b", "fp8"), ("gemma-2-9b", None)])
def test_tiled_attention_builds_for_every_card(card, shape, cache):
    options = {"tokens": 16, "page_size": 64, "kv_cache_dtype": cache}
    program = program_for(card, shape, 4, **options)
    assert "TiledAttention<" in program.source
    assert_builds_and_fits(program, card)


@pytest.mark.parametrize(
    ("card", "shape", "batch", "devices"),
    [
        ("h100", "llama-3.1-70b", 1, 4),
        slow("a100", "qwen3-8b", 8, 2),
        slow("rtx4090", "qwen3-30b-a3b", 1, 4),
        slow("a100", "qwen3-30b-a3b", 1, 2),
        slow("b200", "llama-3.1-70b", 64, 8),
    ],
)
def test_a_sharded_step_builds(card, shape, batch, devices):
    program = program_for(card, shape, batch, devices=devices)
    assert program.ranks == devices
    assert_builds_and_fits(program, card)


def test_packed_weights_build():
    assert_builds_and_fits(program_for("a100", "llama-3.2-1b", quantize="lossless"), "a100")


@pytest.mark.slow
@pytest.mark.parametrize("card", ARCHES)
@pytest.mark.parametrize(
    ("shape", "batch", "dtype"),
    [
        ("qwen3-32b", 1, "bfloat16"),
        ("gemma-2-9b", 4, "float16"),
        ("gpt2", 3, "float32"),
        ("qwen3-8b", 1, "float32"),
        ("gemma-3-1b", 16, "bfloat16"),
    ],
)
def test_other_sizes_and_types_build_for_every_card(card, shape, batch, dtype):
    assert_builds_and_fits(program_for(card, shape, batch, dtype), card)


@pytest.mark.slow
@pytest.mark.parametrize("card", ARCHES)
@pytest.mark.parametrize(
    ("batch", "quantize"),
    [(32, None), (64, None), (48, "fp8"), (64, "int4"), (1, "lossless"), (8, "lossless"), (64, "lossless")],
)
def test_many_rows_and_formats_build_for_every_card(card, batch, quantize):
    assert_builds_and_fits(program_for(card, "qwen3-8b", batch, quantize=quantize), card)


@pytest.mark.parametrize("card", slow_but_for(ARCHES, ["a100"]))
@pytest.mark.parametrize(("batch", "quantize"), [(8, None), slow(16, "int4"), slow(16, "lossless")])
def test_shared_experts_build_for_every_card(card, batch, quantize):
    program = program_for(card, "qwen3-30b-a3b", batch, quantize=quantize, tuning=INLINED)
    assert "Grouped<" in program.source
    assert_builds_and_fits(program, card)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"tokens": 16}, {"batch": 8, "page_size": 16}])
def test_several_tokens_and_pages_build_on_the_card_with_least_room(options):
    assert_builds_and_fits(program_for("a100", "llama-3.2-1b", **options), "a100")


@pytest.mark.parametrize(
    ("card", "name"),
    [
        ("a100", "top_k_5"),
        ("h100", "penalty_multiply"),
        slow("rtx4090", "top_p"),
        slow("b200", "penalty_set"),
    ],
)
def test_work_on_logits_builds(card, name):
    step, args, _ = logits.make_cases(1, 128_256)[name]
    assert_builds_and_fits(program_of(plan_of(step, *args, target=runtime.resolve_target(card))), card)


@pytest.mark.slow
def test_a_sampled_step_builds():
    sampling = Sampling(top_k=40, top_p=0.9)
    assert_builds_and_fits(program_for("h100", "llama-3.2-1b", sampling=sampling), "h100")


@pytest.mark.slow
def test_a_profiled_step_builds():
    assert_builds_and_fits(shared_program(runtime.resolve_target("h100"), profile=True), "h100")


@pytest.mark.parametrize("card", slow_but_for(ARCHES, ["h100"]))
@pytest.mark.parametrize(
    ("name", "layers", "batch"),
    [
        ("mamba2", 1, 1),
        ("deepseek-absorbed", 1, 1),
        slow("gemma4-e2b", 5, 1),
        slow("qwen3-next", 1, 3),
        slow("grok1", 1, 1),
    ],
)
def test_states_and_wide_heads_build_for_every_card(card, name, layers, batch):
    model = ARCHITECTURES[name].replace(layers=layers, batch=batch, position=4000)
    target = retuned(runtime.resolve_target(card), **INLINED)
    plan = plan_of(model.step, *model.abstract_arguments(), target=target)
    assert_builds_and_fits(program_of(plan), card)


@pytest.mark.parametrize(("card", "units"), [("h100", 3), slow("a100", 3), slow("b200", 3), slow("h100", 1)])
def test_called_routines_are_compiled_apart_and_linked(card, units):
    if units > 1 and not find_linker():
        pytest.skip("nvJitLink is not installed")
    target = retuned(runtime.resolve_target(card), inlined_lines=0, busiest_lines=100, compiled_units=units)
    arrays = [jax.ShapeDtypeStruct(shape, "bfloat16") for shape in [(1024,), (1024, 4096), (4096, 1024)]]
    program = program_of(plan_of(lambda x, up, down: jax.nn.silu(x @ up) @ down, *arrays, target=target))
    binary = runtime.compile_cuda(program.source, ARCHES[card])
    assert b"call_task" in binary.cubin and binary.registers * program.threads <= REGISTERS_PER_SM
    assert bool(re.search(r"info    : used \d+ registers, used 2 barriers", binary.log)) == (units > 1)


@pytest.mark.parametrize(("rows", "is_greedy"), [(8, True), slow(1, False), slow(128, False)])
def test_a_masked_sampler_builds(rows, is_greedy):
    vocabulary, shaped = 151_936, jax.ShapeDtypeStruct
    sampling = Sampling() if is_greedy else Sampling(1.0, top_k=20, top_p=0.9)
    controls = sampling.controls(rows)._replace(
        allowed=shaped((rows, vocabulary // 32), "uint32"),
        biases=shaped((rows + 1, vocabulary), "float32"),
        bias_rows=shaped((rows,), "int32"),
    )
    scored = Scored(shaped((rows, vocabulary), "bfloat16"), shaped((rows,), "int32"))
    step, features = ModelStep(None, rates_processed=True), sampling.features._replace(logprobs=True)
    report = explain(
        lambda *given: step.sample(*given, features), scored, Extras(None, None, []), controls, target="h100"
    )
    assert_builds_and_fits(program_of(report.plans[0]), "h100")
