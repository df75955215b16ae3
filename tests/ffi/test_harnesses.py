"""Builds and runs the C++ harnesses beside this file."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def build(output, *arguments):
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    subprocess.run(
        [*compiler, "-std=c++17", "-I.", "-pthread", "-o", output, *arguments], cwd=ROOT, check=True
    )
    return output


def assert_passes(*command, **environment):
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stdout) == (0, "passed\n"), done.stderr


# The thread sanitizer does not allow new threads after a fork.
@pytest.mark.parametrize("flag", ["-fsanitize=thread", "-DTEST_FORK"])
def test_the_thread_pool(flag, tmp_path):
    sources = ["tests/ffi/pool_harness.cc", "ffi/cpu_pool.cc", "ffi/system.cc"]
    assert_passes(build(tmp_path / "harness", flag, *sources))


def test_the_cuda_launcher_against_a_pretend_driver(tmp_path):
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    driver = build(tmp_path / "libcuda.so.1", *flags, "tests/ffi/fake_driver.cc")
    sources = ["tests/ffi/cuda_harness.cc", "ffi/cuda_kernel.cc", "ffi/cuda_driver.cc", "ffi/step.cc"]
    assert_passes(build(tmp_path / "harness", *sources, driver, "-ldl"), LD_LIBRARY_PATH=str(tmp_path))
