"""Plans on disk, among the kernels. An entry is a line of JSON, then the bytes of its constants."""

import contextlib
import dataclasses
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jax_mpk import __version__, compiler
from jax_mpk.compiler.importer.constants import identity_of
from jax_mpk.compiler.importer.fingerprint import fingerprint
from jax_mpk.compiler.program import Output, Program
from jax_mpk.compiler.target import Target
from jax_mpk.runtime.cache import cache_get, cache_put
from jax_mpk.runtime.planner import compile_apart


def _source_digest() -> str:
    files = [Path(__file__), *sorted(Path(compiler.__file__).parent.rglob("*.py"))]
    digests = (hashlib.sha256(file.read_bytes()).digest() for file in files if file.is_file())
    return hashlib.sha256(b"".join(digests)).hexdigest()


# Read at import, since the files may change under a running process.
_COMPILER = f"{__version__} {_source_digest()}"


def cached_program(jaxpr: Any, target: Target, platform: str | None = None, apart: bool = False) -> Program:
    """As `compile_jaxpr`. With `apart`, another process plans it."""
    digest, arrays = fingerprint(jaxpr, platform or target.platform)
    key = f"plan {_COMPILER} {target!r} {digest}"
    if (entry := cache_get(key)) is not None:
        with contextlib.suppress(ValueError, TypeError, LookupError):
            return _decode(entry, target, arrays)
    program = (compile_apart if apart else compiler.compile_jaxpr)(jaxpr, target, platform)
    cache_put(key, _encode(program, arrays))
    return program


def _encode(program: Program, arrays: Sequence[Any]) -> bytes:
    """The step's own large constants are stored by position, so no weight ever reaches the disk."""
    positions = {_place(array): position for position, array in enumerate(arrays)}
    fields = {field.name: getattr(program, field.name) for field in dataclasses.fields(program)}
    del fields["target"]
    fields["results"] = list(map(_type_of, program.results))
    fields["aliases"] = list(program.aliases.items())
    fields["constants"] = [positions.get(_place(array), _type_of(array)) for array in program.constants]
    stored = (array.tobytes() for array in program.constants if _place(array) not in positions)
    return b"".join([json.dumps(fields).encode(), b"\n", *stored])


def _decode(entry: bytes, target: Target, arrays: Sequence[Any]) -> Program:
    header, data = entry.split(b"\n", 1)
    fields: dict[str, Any] = dict(json.loads(header))
    fields |= {name: tuple(value) for name, value in fields.items() if isinstance(value, list)}
    constants, offset = [], 0
    for constant in fields["constants"]:
        if isinstance(constant, int):
            constants.append(arrays[constant])
        else:
            kind = jax.ShapeDtypeStruct(*constant)
            constants.append(np.frombuffer(data, kind.dtype, kind.size, offset).reshape(kind.shape).copy())
            offset += constants[-1].nbytes
    fields["constants"] = tuple(constants)
    fields["results"] = tuple(jax.ShapeDtypeStruct(*result) for result in fields["results"])
    fields["aliases"] = dict(fields["aliases"])
    fields["outputs"] = tuple(Output(*output) for output in fields["outputs"])
    return Program(target=target, **fields)


def _place(array: Any) -> tuple[Any, ...]:
    return identity_of(array), array.shape, array.dtype


def _type_of(array: Any) -> tuple[tuple[int, ...], str]:
    return tuple(array.shape), str(array.dtype)
