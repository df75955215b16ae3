import hashlib
import os
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from jax_mpk import runtime
from jax_mpk.runtime import cache_folder, cache_get, cache_put

COUNT_COMPILATIONS = """
    from tiny_step import *
    assert jitted()(X)[0][0] == 1
    print(runtime.compilation_count())
"""


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_MPK_CACHE_DIR", str(tmp_path / "a folder"))


def entry(key):
    return cache_folder() / f"{hashlib.sha256(key.encode()).hexdigest()}.entry"


@pytest.mark.parametrize("length", [0, 55, 56, 64, 1000])
def test_a_value_comes_back_from_a_private_file_named_by_its_hash(length):
    key, value = ("../" * length)[:length], os.urandom(length)
    assert cache_get(key) is None
    assert cache_put(key, value)
    assert cache_get(key) == value
    assert list(cache_folder().iterdir()) == [entry(key)]
    assert [stat.S_IMODE(path.stat().st_mode) for path in (cache_folder(), entry(key))] == [0o700, 0o600]


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: path.write_bytes(b""),
        lambda path: path.write_bytes(path.read_bytes()[:-1]),
        lambda path: path.write_bytes(path.read_bytes()[:-1] + b"?"),
        lambda path: path.write_bytes(entry("other").read_bytes()),
        lambda path: path.chmod(0o666),
    ],
    ids=["empty", "truncated", "changed", "misplaced", "writable by others"],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(damage):
    cache_put("key", b"value")
    cache_put("other", b"another")
    damage(entry("key"))
    assert cache_get("key") is None
    assert cache_put("key", b"value")
    assert cache_get("key") == b"value"


def test_the_least_recently_used_entries_go_first(monkeypatch):
    monkeypatch.setenv("JAX_MPK_CACHE_MAX_MB", "1")
    value = bytes(300_000)
    for age, key in enumerate("abc"):
        cache_put(key, value)
        os.utime(entry(key), (age, age))
    (cache_folder() / "notes").write_bytes(value)
    cache_get("a")
    cache_put("d", value)
    assert [key for key in "abcd" if cache_get(key)] == ["a", "c", "d"]
    assert not cache_put("too big", value * 4)
    assert (cache_folder() / "notes").exists()


def test_a_bad_limit_is_named(monkeypatch):
    monkeypatch.setenv("JAX_MPK_CACHE_MAX_MB", "lots")
    with pytest.raises(RuntimeError, match="JAX_MPK_CACHE_MAX_MB"):
        cache_put("key", b"value")


def test_the_default_folder_is_the_users_own(monkeypatch, tmp_path):
    monkeypatch.delenv("JAX_MPK_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert cache_folder() == tmp_path / "jax_mpk/kernels"


def test_a_reader_never_sees_half_an_entry():
    values = [bytes([n]) * 200_000 for n in range(4)]
    cache_put("key", values[0])

    def churn(value):
        return all(cache_put("key", value) and cache_get("key") in values for _ in range(10))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(churn, values))


def test_two_processes_fill_the_cache_and_a_third_compiles_nothing(run_python):
    with ThreadPoolExecutor(2) as pool:
        assert "1" in list(pool.map(run_python, [COUNT_COMPILATIONS] * 2))
    assert run_python(COUNT_COMPILATIONS) == "0"
    (kernel,) = cache_folder().iterdir()
    kernel.write_bytes(kernel.read_bytes()[:1000])
    assert run_python(COUNT_COMPILATIONS) == "1"


def test_a_folder_that_cannot_be_written_only_costs_a_compilation(run_python, tmp_path):
    # Permissions do not stop root, but a file where a folder should be does.
    (tmp_path / "a folder").write_text("")
    assert not cache_put("key", b"value")
    assert run_python(COUNT_COMPILATIONS) == "1"


def test_the_headers_are_part_of_the_key(run_python, tmp_path):
    (tmp_path / "csrc").mkdir()
    for name, text in runtime.kernel_headers().items():
        (tmp_path / "csrc" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "csrc" / name).write_bytes(text)
    assert run_python(COUNT_COMPILATIONS, JAX_MPK_CSRC_DIR=tmp_path / "csrc") == "1"
    with (tmp_path / "csrc/launch.h").open("a") as header:
        header.write("// changed\n")
    assert run_python(COUNT_COMPILATIONS, JAX_MPK_CSRC_DIR=tmp_path / "csrc") == "1"
