"""Builds and runs the C++ harnesses beside this file."""

import pytest
from support.harnesses import assert_passes, build


# The thread sanitizer does not allow new threads after a fork.
@pytest.mark.parametrize("flag", ["-fsanitize=thread", "-DTEST_FORK"])
def test_the_thread_pool(flag, tmp_path):
    sources = ["tests/ffi/pool_harness.cc", "ffi/cpu_pool.cc", "ffi/system.cc"]
    assert_passes(build(tmp_path / "harness", flag, *sources))


def test_the_check_of_buffers(tmp_path):
    assert_passes(build(tmp_path / "harness", "tests/ffi/buffers_harness.cc", "ffi/buffers.cc"))


@pytest.mark.parametrize(
    "own",
    [
        ["tests/ffi/cuda_harness.cc"],
        ["tests/ffi/ranks_harness.cc", "ffi/cuda_ranks.cc", "ffi/cuda_team.cc", "-fsanitize=thread"],
        ["tests/ffi/host_call_harness.cc", "ffi/host_call.cc"],
    ],
    ids=["one card", "several", "host calls"],
)
def test_the_cuda_launcher_against_a_pretend_driver(own, tmp_path):
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    driver = build(tmp_path / "libcuda.so.1", *flags, "tests/ffi/fake_driver.cc")
    sources = [*own, "ffi/cuda_kernel.cc", "ffi/cuda_driver.cc", "ffi/step.cc"]
    assert_passes(build(tmp_path / "harness", *sources, driver, "-ldl"), LD_LIBRARY_PATH=str(tmp_path))
