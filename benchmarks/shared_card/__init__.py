"""Several ranks on one GPU, each on its share of the SMs with buffers of its own.

One card cannot be two of JAX's devices, so ranks.cc stands in for XLA. The kernel, its system-scope stores
and the host's set-up are the real ones. Only the link between cards is missing.
"""

import ctypes
import dataclasses
import functools
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from jax_mpk import runtime
from jax_mpk.api import trace
from jax_mpk.compiler.pipeline import plan_jaxpr, program_of
from jax_mpk.report.kernels import find_kernels
from jax_mpk.runtime.cuda_compiler import log_and_cubin
from jax_mpk.runtime.custom_call import operands_of, outputs_of, result_types

_SOURCES = ("cuda_ranks", "cuda_team", "cuda_kernel", "cuda_driver", "step")


class Run(NamedTuple):
    outputs: list[list[jax.Array]]  # of each rank's last step
    results: list[list[jax.Array]]  # the same as the kernel has them, a profile's clocks last
    seconds: float
    error: str


@functools.cache
def _library() -> ctypes.CDLL:
    root = Path(__file__).resolve().parents[2]
    sources = [Path(__file__).with_name("ranks.cc"), *(root / "ffi" / f"{name}.cc" for name in _SOURCES)]
    with tempfile.TemporaryDirectory() as folder:
        flags = "-std=c++17", "-O1", "-shared", "-fPIC", "-pthread", f"-I{root}"
        subprocess.run(["c++", *flags, *sources, "-ldl", "-o", f"{folder}/ranks.so"], check=True)
        library = ctypes.CDLL(f"{folder}/ranks.so")
    library.open_card.restype, library.run_card.restype = ctypes.c_void_p, ctypes.c_char_p
    return library


def jaxpr_of_a_rank(sharded: Callable[..., Any], *args: Any) -> Any:
    """The kernel inside a `shard_map`, from the whole arrays."""
    (jaxpr,), _ = find_kernels(trace(sharded, *args).jaxpr, runtime.resolve_target("cpu"), fallback=False)
    return jaxpr


def on_axis(step: Callable[..., Any], name: str, ranks: int) -> Callable[..., Any]:
    """A `shard_map` in which each rank's arrays have the shapes that it is given."""
    whole = PartitionSpec()
    return jax.shard_map(
        step, mesh=AbstractMesh((ranks,), (name,)), in_specs=whole, out_specs=whole, check_vma=False
    )


class SharedCard:
    def __init__(self, jaxpr: Any, ranks: int, profile: bool = False) -> None:
        card = runtime.local_target()
        share = dataclasses.replace(card, workers=card.workers // ranks, bandwidth=card.bandwidth / ranks)
        self.plan = plan_jaxpr(jaxpr, share, profile=profile)
        self._program = program = program_of(self.plan)
        assert program.ranks == ranks
        cubin = log_and_cubin(program.source, card.arch)[1]
        numbers = card.arch, program.workers, program.threads, program.shared_bytes, ranks
        sizes = map(ctypes.c_size_t, (program.mailbox_bytes, len(cubin)))
        labels = "\n".join(program.labels).encode()
        self._card = ctypes.c_void_p(_library().open_card(labels, *numbers, next(sizes), cubin, next(sizes)))

    def run(
        self,
        arguments: Sequence[Sequence[Any]],
        steps: int | Sequence[int] = 1,
        carried: Mapping[int, int] | None = None,
        pauses: Sequence[float] | None = None,
        timeout_ms: int = 0,
        chaos_seed: int = 0,
    ) -> Run:
        """`arguments` is flat, for each rank. `carried` maps outputs to the arguments that they become.

        Arrays on the device that the step updates are overwritten, as if they were donated.
        """
        program, ranks = self._program, len(arguments)
        counts = np.broadcast_to(steps, ranks).astype(np.int32)
        args = [[*map(jnp.asarray, own), jnp.int32(rank)] for rank, own in enumerate(arguments)]
        buffers = jax.block_until_ready([self._buffers(own, carried or {}) for own in args])
        pointers = np.array([array.unsafe_buffer_pointer() for array in jax.tree.leaves(buffers)], np.uint64)
        waits = np.array(pauses or [0] * ranks, np.float64)
        start = time.perf_counter()
        error = _library().run_card(
            self._card,
            pointers.ctypes,
            len(buffers[0][0]),
            ctypes.c_size_t(program.arena_bytes),
            counts.ctypes,
            waits.ctypes,
            ctypes.c_uint64(timeout_ms * 10**6),
            ctypes.c_uint64(chaos_seed),
        )
        seconds = time.perf_counter() - start
        last = (own[(count - 1) % 2] for own, count in zip(buffers, counts, strict=True))
        results = [list(map(jnp.copy, own[-len(program.results) - 1 : -1])) for own in last]
        outputs = [outputs_of(program, *each) for each in zip(args, results, strict=True)]
        return Run(outputs, results, seconds, error.decode())

    def _buffers(self, args: Sequence[jax.Array], carried: Mapping[int, int]) -> list[list[jax.Array]]:
        """For even steps and for odd ones, between which a carried array and its successor change places."""
        program = self._program
        operands = operands_of(program, args, list(map(jnp.array, program.constants)))
        results = [jnp.zeros(result.shape, result.dtype) for result in result_types(program)]
        for operand, result in program.aliases.items():
            results[result] = operands[operand]
        even, odd = [*operands, *results], [*operands, *results]
        for output, argument in carried.items():
            old, new = program.operands.index(argument), len(operands) + program.outputs[output].position
            odd[old], odd[new] = even[new], even[old]
        return [even, odd]
