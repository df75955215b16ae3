import contextlib
import gc
import os
import re
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import pytest
from support.simulator import simulating

# For the tests of tensor parallelism. It must be set before any back end starts.
jax.config.update("jax_num_cpu_devices", 8)

# A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Where tests run kernels on JAX's default device, unless they are marked `host`.
ON_THE_BACKEND = (
    "kernel",
    "parity",
    "ffi/test_handlers.py",
    "generation/test_batches.py",
    "generation/test_engine.py",
    "generation/test_generate.py",
    "generation/test_prefill.py",
    "generation/test_sampling.py",
    "generation/test_speculating_batches.py",
    "report/test_profile.py",
)


def pytest_addoption(parser):
    parser.addoption("--shard", metavar="K/N", help="run only the Kth of N shares of the selected tests")
    parser.addoption("--simulate", action="store_true", help="with no GPU, run plans through their CUDA code")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    for item in items:
        runs_kernels = any(item.path.is_relative_to(Path(__file__).parent / path) for path in ON_THE_BACKEND)
        is_marked = item.get_closest_marker("gpu") or item.get_closest_marker("cuda")
        if is_marked or (runs_kernels and not item.get_closest_marker("host")):
            item.add_marker("backend")
    yield  # -m and -k select here
    if shard := config.getoption("shard"):
        match = re.fullmatch(r"(\d+)/(\d+)", shard)
        if not match or not 1 <= int(match[1]) <= int(match[2]):
            raise pytest.UsageError(f"--shard takes K/N, with K from 1 to N, not {shard!r}")
        items[:] = items[int(match[1]) - 1 :: int(match[2])]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("JAX has no CUDA device here")


@pytest.fixture(autouse=True)
def _simulator(request):
    is_wanted = request.config.getoption("simulate") or request.node.get_closest_marker("cuda")
    with simulating() if is_wanted else contextlib.nullcontext():
        yield


@pytest.fixture(scope="session", autouse=True)
def _temporary_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("JAX_MPK_CACHE_DIR"):
            patch.setenv("JAX_MPK_CACHE_DIR", str(tmp_path_factory.mktemp("kernel-cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def _room_for_more_programs():
    """Each program that jax keeps has memory mappings of its own, and Linux allows a process 65,530."""
    if Path("/proc/self/maps").read_bytes().count(b"\n") > 35_000:
        jax.clear_caches()
        gc.collect()


@pytest.fixture
def run_python(request, tmp_path):
    """Runs a script in a fresh process, which can import the test's neighbours.

    Returns its output, or its errors if it is meant to end with another `status` than 0.
    """

    def run(script, status=0, **environment):
        path = os.pathsep.join(filter(None, [str(request.path.parent), os.environ.get("PYTHONPATH")]))
        defaults = {"PYTHONPATH": path, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
        command = [str(script)] if isinstance(script, Path) else ["-c", textwrap.dedent(script)]
        done = subprocess.run(
            [sys.executable, *command],
            env=os.environ | defaults | {name: str(value) for name, value in environment.items()},
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=600,
        )
        assert done.returncode == status, done.stderr
        return (done.stderr if status else done.stdout).strip()

    return run
