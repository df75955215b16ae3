"""What XLA's compiler for GPUs makes of the program around a call."""

import importlib.util
import json
import os
import sys
from pathlib import Path

import jax
import pytest
from stored_steps import CONTRACTS
from support.harnesses import build

from jax_mpk.runtime import RANKS_CALL_NAME

# `make test` installs it aside: in the environment itself, every process would look for a GPU.
ASIDE = Path(sys.prefix, "xla-gpu")


@pytest.fixture
def compile_for_gpu(run_python):
    has_plugin = any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13))
    if not has_plugin and not ASIDE.is_dir():
        pytest.skip("XLA's CUDA plugin is not installed")
    tests = Path(__file__).parent
    path = [tests, tests.parent, *([] if has_plugin else [ASIDE]), os.environ.get("PYTHONPATH", "")]
    environment = {"PYTHONPATH": os.pathsep.join(map(str, path)), "JAX_PLATFORMS": "cpu"}
    if not has_plugin:
        environment["XLA_FLAGS"] = f"--xla_gpu_cuda_data_dir={ASIDE / 'nvidia/cu13'}"
    return lambda script: run_python(f"from gpu_compiler import *; {script}", **environment).splitlines()


@pytest.mark.parametrize("seeds", [range(6), pytest.param(range(6, 100), marks=pytest.mark.slow)])
def test_no_surrounding_is_fused_into_a_call_or_takes_its_alias(compile_for_gpu, seeds):
    for program, calls in json.loads(compile_for_gpu(f"print_calls({seeds})")[0]).items():
        assert calls, program
        assert all(call == {"is_fused": False, "aliases": "{{0}: (0, {})}"} for call in calls), program


def test_a_loop_copies_no_cache_and_each_card_gets_its_own_plan(compile_for_gpu):
    copies, *plans = compile_for_gpu("print_copies_in_a_loop(); print_plans()")
    assert "f32[128]" in copies and "f32[64,128]" not in copies
    assert plans == ["90 132", "80 108"]


def test_a_kernel_runs_between_a_message_and_its_reply_in_a_loop_that_needs_no_wait(compile_for_gpu):
    assert compile_for_gpu("print_calls_around_a_host_call()") == [
        "jax_mpk_post jax_mpk_step jax_mpk_collect 64"
    ]


def test_a_sharded_step_is_one_call_with_no_collective_and_no_copy(compile_for_gpu):
    assert compile_for_gpu("print_calls_on_a_mesh()") == [str([f'custom_call_target="{RANKS_CALL_NAME}"'])]


def test_xla_holds_no_second_copy_of_packed_weights(compile_for_gpu):
    """Of eight matrices. The workspace of cuBLAS counts as one."""
    assert float(compile_for_gpu("print_matrices_unpacked_at_once()")[0]) < 3


@pytest.mark.slow
def test_xla_keeps_the_rounding_of_a_chunks_own_keys(compile_for_gpu):
    assert compile_for_gpu("print_whether_keys_pass_through_fp8()") == ["True"]


@pytest.mark.skipif(jax.default_backend() == "gpu", reason="the real driver would be loaded instead")
def test_the_driver_gets_exactly_the_cubin_and_a_stored_step_needs_no_nvrtc(compile_for_gpu, tmp_path):
    shared = ["-shared", "-fPIC"]
    driver = build(tmp_path / "driver.so", *shared, "-Wl,-soname,libcuda.so.1", "tests/ffi/fake_driver.cc")
    probe = build(
        tmp_path / "probe.so", *shared, "-isystem", jax.ffi.include_dir(), "tests/ffi/loading_probe.cc"
    )
    *stored, refusal, compilers, fresh = compile_for_gpu(
        f"print_what_the_driver_loads('{probe}', '{driver}')"
    )
    assert stored == ["True ELF"] * len(CONTRACTS)
    assert "another version of jax_mpk" in refusal and "export it again" in refusal
    assert compilers == "0 0"
    assert fresh == "True"
