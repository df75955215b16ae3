"""Installs the package into clean environments outside the checkout, with no NVRTC, and uses it."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.slow


def run(*command, cwd):
    environment = {
        name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "JAX_MPK_CSRC_DIR")
    }
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_an_installed_package_generates_text(form, tmp_path):
    if form == "git":
        requirement = f"git+{ROOT.as_uri()}"
    else:
        run(sys.executable, "-m", "build", f"--{form}", "--outdir", tmp_path / "dist", ROOT, cwd=tmp_path)
        (requirement,) = (tmp_path / "dist").iterdir()
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    programs = tmp_path / "env/bin"
    run(programs / "python", "-m", "pip", "install", requirement, cwd=tmp_path)

    where = run(programs / "python", "-c", "import jax_mpk.models as m; print(m.__file__)", cwd=tmp_path)
    assert Path(where.strip()).is_relative_to(tmp_path)
    options = ["--raw", "--temperature", "0", "--max-tokens", "8"]
    assert "Paris" in run(
        programs / "jax-mpk", "generate", *options, "The capital of France is", cwd=tmp_path
    )


def lowest(dependency):
    requirement = Requirement(dependency)
    [bound] = [specifier.version for specifier in requirement.specifier if specifier.operator == ">="]
    return f"{requirement.name}=={bound}"


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the oldest numpy has no wheels for this Python")
def test_the_lowest_version_of_every_dependency_works(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    pins = map(lowest, [*project["dependencies"], *extras["serve"], *extras["train"]])
    run(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    python = tmp_path / "env/bin/python"
    run(python, "-m", "pip", "install", ROOT, "pytest", "openai", "httpx", *pins, cwd=tmp_path)
    tests = [ROOT / "tests" / path for path in ("models", "cli", "serve", "api/test_convert.py")]
    # Old releases use what their own newer dependencies deprecate.
    options = ["-q", "-p", "no:cacheprovider", "-W", "ignore::DeprecationWarning"]
    assert " passed" in run(python, "-m", "pytest", *options, *tests, cwd=tmp_path)
