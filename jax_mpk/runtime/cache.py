"""The cache on disk. It is only ever a short cut: trouble with the disk is a miss, not an error.

An entry is a file named by its key's hash. It holds a checksum of key and value, then the value.
"""

import contextlib
import hashlib
import os
import stat
import tempfile
import time
from pathlib import Path

import jax

_DEFAULT_LIMIT_MB = 512
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_ENTRY_SUFFIX = ".entry"
_PARTIAL_PREFIX = "partial."
_ABANDONED_AFTER_SECONDS = 3600


def cache_folder() -> Path | None:
    """Where entries are kept, or None if the user has no cache folder."""
    # A subfolder of our own, so that its mode and its trimming never touch the user's files.
    if chosen := os.environ.get("JAX_MPK_CACHE_DIR"):
        return Path(chosen, "kernels")
    if os.path.isabs(xdg := os.environ.get("XDG_CACHE_HOME", "")):
        return Path(xdg, "jax_mpk/kernels")
    return Path(home, ".cache/jax_mpk/kernels") if (home := os.environ.get("HOME")) else None


def keep_xla_programs() -> None:
    """Turns on JAX's persistent cache, beside ours and as large, unless it has a folder already.

    That changes the whole process, so only the commands do it. It must precede JAX's first compilation.
    """
    if jax.config.values["jax_compilation_cache_dir"] or not (folder := cache_folder()) or not _limit_bytes():
        return
    with contextlib.suppress(OSError):
        (folder := folder.with_name("xla")).mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()) and os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
            jax.config.update("jax_compilation_cache_max_size", _limit_bytes())
            jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def cache_get(key: str) -> bytes | None:
    """The value stored under `key`, or None if it is missing or damaged."""
    if (folder := cache_folder()) is None:
        return None
    with contextlib.suppress(OSError), open(_entry(folder, key), "rb", opener=_open_no_link) as file:
        status = os.fstat(file.fileno())
        if stat.S_ISREG(status.st_mode) and _is_private(status) and status.st_size <= _limit_bytes():
            checksum, value = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(key, value):
                with contextlib.suppress(OSError):  # a read-only cache still serves
                    os.utime(file.fileno())  # marks it as recently used
                return value
    return None


def cache_put(key: str, value: bytes) -> bool:
    """Stores `value` if the cache can take it, and returns whether it did."""
    folder, limit, contents = cache_folder(), _limit_bytes(), _checksum(key, value) + value
    if folder is None or len(contents) > limit:
        return False
    with contextlib.suppress(OSError):
        folder.mkdir(0o700, parents=True, exist_ok=True)
        if _is_private(folder.stat()):
            try:
                _write_atomically(_entry(folder, key), contents)
            finally:
                _trim(folder, limit)
            return True
    return False


def _limit_bytes() -> int:
    megabytes = os.environ.get("JAX_MPK_CACHE_MAX_MB") or str(_DEFAULT_LIMIT_MB)
    if not megabytes.isdecimal():
        raise RuntimeError(f"JAX_MPK_CACHE_MAX_MB must be a whole number of at least 0, not {megabytes!r}")
    return int(megabytes) << 20


def _entry(folder: Path, key: str) -> Path:
    return folder / (hashlib.sha256(key.encode()).hexdigest() + _ENTRY_SUFFIX)


def _checksum(key: str, value: bytes) -> bytes:
    return hashlib.sha256(hashlib.sha256(key.encode()).digest() + value).digest()


def _open_no_link(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK)  # opening a FIFO would otherwise block


def _is_private(status: os.stat_result) -> bool:
    """Entries are executable code, so one that another user could have written is never loaded."""
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _write_atomically(path: Path, contents: bytes) -> None:
    descriptor, partial = tempfile.mkstemp(prefix=_PARTIAL_PREFIX, dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        os.replace(partial, path)
    except BaseException:
        Path(partial).unlink(missing_ok=True)
        raise


def _trim(folder: Path, limit: int) -> None:
    """Removes the least recently used entries beyond the limit, and what crashed writers left behind."""
    entries = []
    for file in list(os.scandir(folder)):
        with contextlib.suppress(OSError):  # other processes trim too
            status = file.stat(follow_symlinks=False)
            age = time.time() - status.st_mtime
            if file.name.endswith(_ENTRY_SUFFIX):
                entries.append((status.st_mtime_ns, status.st_size, file.path))
            elif file.name.startswith(_PARTIAL_PREFIX) and age > _ABANDONED_AFTER_SECONDS:
                os.unlink(file)
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            with contextlib.suppress(OSError):
                os.unlink(path)
