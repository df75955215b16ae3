import os
import subprocess
import sys
import textwrap
from pathlib import Path

import jax
import pytest

# For the tests of tensor parallelism. It must be set before any back end starts.
jax.config.update("jax_num_cpu_devices", 4)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and jax.default_backend() != "gpu":
        pytest.skip("JAX has no CUDA device here")


@pytest.fixture(scope="session", autouse=True)
def _temporary_kernel_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        if not os.environ.get("JAX_MPK_CACHE_DIR"):
            patch.setenv("JAX_MPK_CACHE_DIR", str(tmp_path_factory.mktemp("kernel-cache")))
        yield


@pytest.fixture
def run_python(request, tmp_path):
    """Runs a script in a fresh process, which can import the test's neighbours. Returns its output."""

    def run(script, **environment):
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
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()

    return run
