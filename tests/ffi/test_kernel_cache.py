import hashlib
import os
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest
from tiny_step import X, jitted

from jax_mpk import runtime
from jax_mpk.runtime import cache_folder, cache_get, cache_put, compilations, cpu_compiler

COUNT_COMPILATIONS = """
    from tiny_step import *
    assert jitted()(X)[0][0] == 1
    print(runtime.compilation_count())
"""


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_MPK_CACHE_DIR", str(tmp_path / "a folder"))


@pytest.mark.parametrize("mode", [0o700, 0o777])
def test_xlas_programs_are_kept_beside_the_kernels_unless_others_could_change_them(run_python, mode):
    (folder := cache_folder().with_name("xla")).mkdir(parents=True)
    folder.chmod(mode)
    run_python("""
        import jax
        from jax_mpk.runtime.cache import keep_xla_programs

        keep_xla_programs()
        jax.jit(lambda x: x + 1)(1)
    """)
    assert bool(list(folder.glob("jit__lambda*"))) == (mode == 0o700)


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
        lambda path: path.symlink_to(path.rename(path.with_name("moved"))),
        lambda path: path.unlink() or os.mkfifo(path, 0o600),
    ],
    ids=["empty", "truncated", "changed", "misplaced", "writable by others", "link", "fifo"],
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


def test_only_old_files_of_crashed_writers_are_removed():
    cache_put("key", b"value")
    old, fresh = cache_folder() / "partial.old", cache_folder() / "partial.fresh"
    old.touch()
    fresh.touch()
    os.utime(old, (0, 0))
    cache_put("key", b"value")
    assert fresh.exists() and not old.exists()


def test_nothing_is_stored_in_a_folder_that_others_can_write():
    cache_folder().mkdir(parents=True)
    cache_folder().chmod(0o777)
    assert not cache_put("key", b"value") and not any(cache_folder().iterdir())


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


def test_threads_that_want_one_kernel_compile_it_once_with_no_cache(monkeypatch):
    monkeypatch.setenv("JAX_MPK_CACHE_MAX_MB", "0")
    before = runtime.compilation_count()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: jitted(201).lower(X), range(4)))
    jitted(201).lower(X)
    assert runtime.compilation_count() == before + 1


def test_different_kernels_compile_side_by_side(monkeypatch):
    meeting, x = threading.Barrier(2, timeout=60), jax.device_put(X, jax.devices("cpu")[0])
    monkeypatch.setattr(compilations, "_binaries", {})
    monkeypatch.setattr(cpu_compiler, "_compile", lambda *_: f"arrival {meeting.wait()}".encode())
    with ThreadPoolExecutor(2) as pool:
        texts = "".join(pool.map(lambda offset: jitted(offset).lower(x).as_text(), (1, 2)))
    assert "arrival 0" in texts and "arrival 1" in texts


def test_whole_line_comments_are_not_part_of_the_key():
    def built(source):
        return compilations.compile_once("a test's compiler", source, source.encode)

    first = built("// model.py:3\nint a;\n  // model.py:4\nint b;\n")
    assert built("int a;\n  // model.py:14\n  // model.py:15\nint b;\n") == first
    for other in ("int a;\nint c;\n", "int a;\nint b;\nint c;  // more\n", "int a;\n// \\\nint b;\n"):
        assert built(other) == other.encode()


def test_the_headers_are_part_of_the_key(run_python, tmp_path):
    (tmp_path / "csrc").mkdir()
    for name, text in runtime.kernel_headers().items():
        (tmp_path / "csrc" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "csrc" / name).write_bytes(text)
    assert run_python(COUNT_COMPILATIONS, JAX_MPK_CSRC_DIR=tmp_path / "csrc") == "1"
    with (tmp_path / "csrc/launch.h").open("a") as header:
        header.write("// changed\n")
    assert run_python(COUNT_COMPILATIONS, JAX_MPK_CSRC_DIR=tmp_path / "csrc") == "1"
