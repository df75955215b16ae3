"""A hand-written Program, which tests the handlers without the compiler."""

import dataclasses
import functools
from pathlib import Path

import jax
import numpy as np

from jax_mpk import runtime
from jax_mpk.compiler.program import Output, Program

LENGTH = 8
ARENA_BYTES = 100
IN_A_GRAPH = {"xla_gpu_graph_min_graph_size": 1}  # for jit's compiler_options
X = np.arange(LENGTH, dtype=np.float32)


def source(offset=1):
    macros = {"LENGTH": LENGTH, "ARENA_BYTES": ARENA_BYTES, "OFFSET": offset}
    text = Path(__file__).with_suffix(".cu").read_text()
    return "".join(f"#define {name} {value}\n" for name, value in macros.items()) + text


def program(offset=1, **changes):
    plain = Program(
        target=runtime.local_target(),
        source=source(offset),
        labels=("first", 'second\n"stage"'),
        workers=4,
        threads=32,
        shared_bytes=64 * 1024,
        arena_bytes=ARENA_BYTES + 1,
        operands=(0,),
        constants=(),
        results=(jax.ShapeDtypeStruct((LENGTH,), np.float32), jax.ShapeDtypeStruct((3,), np.uint32)),
        aliases={},
        outputs=(Output("result", 0), Output("result", 1)),
    )
    return dataclasses.replace(plain, **changes)


def jitted(offset=1, **changes):
    return jax.jit(functools.partial(runtime.call, program(offset, **changes)))
