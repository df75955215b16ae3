import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest
import tiny_step

from jax_mpk import _native, runtime
from jax_mpk.runtime import compilations, nvrtc

SPILLING = """
extern "C" __global__ void __launch_bounds__(1024) mpk_step(volatile float* data) {
  float held[100];
#pragma unroll
  for (int i = 0; i < 100; ++i) held[i] = data[i];
#pragma unroll
  for (int i = 0; i < 100; ++i) data[i] = held[99 - i];
}
"""


@pytest.mark.parametrize("arch", [80, 90])
def test_cuda_compiles_with_no_gpu_and_a_hit_keeps_its_log(arch, monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_MPK_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compilations, "_binaries", {})
    before = runtime.compilation_count()
    binary = runtime.compile_cuda(tiny_step.source(), arch)
    assert binary.cubin.startswith(b"\x7fELF") and f"sm_{arch}" in binary.log
    assert binary.registers > 0 and binary.spill_bytes == binary.stack_bytes == 0
    compilations._binaries.clear()  # so that the hit is the disk's
    assert runtime.compile_cuda(tiny_step.source(), arch) == binary
    assert runtime.compilation_count() == before + 1


def test_spills_are_reported():
    binary = runtime.compile_cuda(SPILLING, 90)
    assert binary.spill_bytes > 0 and binary.stack_bytes > 0


def test_a_cuda_error_carries_the_log():
    with pytest.raises(RuntimeError, match="undeclared_name"):
        runtime.compile_cuda(tiny_step.source("undeclared_name"), 90)
    with pytest.raises(RuntimeError, match="sm_1"):
        runtime.compile_cuda(tiny_step.source(), 1)


def test_the_library_has_every_file_of_csrc():
    root = Path(__file__).parents[2] / "csrc"
    files = {
        path.relative_to(root).as_posix(): path.read_bytes() for path in root.rglob("*") if path.is_file()
    }
    assert runtime.kernel_headers() == files, "csrc/ has changed: install the package again"


def test_versions_and_the_local_target_are_reported():
    assert re.fullmatch(r"1\d\.\d+", runtime.nvrtc_version())
    assert re.search(r"\d", runtime.cpu_compiler_version())
    target = runtime.local_target()
    assert target.platform == {"gpu": "cuda", "cpu": "cpu"}[jax.default_backend()]
    assert target.workers >= 1 and target.bandwidth > 1e9


@pytest.mark.gpu
def test_the_driver_describes_the_card():
    device, target = jax.local_devices()[0], runtime.local_target()
    assert target.arch == int(device.compute_capability.replace(".", ""))
    assert target.workers == device.core_count
    assert re.fullmatch(r"1\d\.\d+", runtime.driver_version())


@pytest.mark.parametrize(("driver", "first"), [(12_040, 12), (13_000, 13)])
def test_the_wheel_that_the_driver_supports_is_tried_first(driver, first, tmp_path, monkeypatch):
    wheels = {12: "nvidia/cuda_nvrtc/lib/libnvrtc.so.12", 13: "nvidia/cu13/lib/libnvrtc.so.13"}
    for wheel in wheels.values():
        (tmp_path / wheel).parent.mkdir(parents=True)
        (tmp_path / wheel).touch()
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(_native, "driver_version", lambda: driver)
    assert nvrtc.candidates()[0] == str(tmp_path / wheels[first])


def test_a_missing_nvrtc_is_named_with_its_cure(monkeypatch, tmp_path):
    monkeypatch.setattr(nvrtc, "candidates", lambda: [str(tmp_path / "libnvrtc.so.13")])
    with pytest.raises(RuntimeError, match=r"(?s)NVRTC.*was not found.*pip install.*libnvrtc\.so\.13"):
        nvrtc.load_nvrtc.__wrapped__()


@pytest.mark.slow
@pytest.mark.parametrize("release", ["12.1", "12.9"])
def test_the_nvrtc_of_the_cuda12_extra_is_found_and_compiles_a_model(release, tmp_path, run_python):
    install = [
        "pip",
        "install",
        "--quiet",
        "--target",
        tmp_path / "site",
        f"nvidia-cuda-nvrtc-cu12=={release}.*",
        f"nvidia-nvjitlink-cu12=={release}.*",
    ]
    subprocess.run([sys.executable, "-m", *install], check=True)
    found = run_python(f"""
        import sys
        sys.path[:0] = [{str(tmp_path / "site")!r}, {str(Path(__file__).parents[1])!r}]
        from benchmarks.tuning import retuned
        from support.plans import shared_program
        from jax_mpk import _native, runtime

        _native.driver_version = lambda: 12_090
        target = retuned(runtime.resolve_target("h100"), inlined_lines=0, busiest_lines=300, compiled_units=2)
        binary = runtime.compile_cuda(shared_program(target).source, 90)
        print(runtime.nvrtc_version(), binary.cubin[1:4].decode(), "info    : used" in binary.log)
    """)
    assert found == f"{release} ELF {release != '12.1'}"  # that nvJitLink does not tell its version
