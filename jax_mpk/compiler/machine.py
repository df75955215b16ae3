"""How a plan uses a target: threads, shared memory, and the pace of the ring."""

from dataclasses import dataclass, replace

from jax_mpk.compiler.target import KB, Target

WARP = 32
MIN_RING_TILES = 3
MAX_RING_TILES = 16


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, multiple: int) -> int:
    return ceil_div(a, multiple) * multiple


@dataclass(frozen=True)
class Machine:
    target: Target
    warps: int  # that compute; a CPU's plan has one
    loader_warps: int = 4
    tile_bytes: int = 16 * KB  # one slot of the ring

    @classmethod
    def of(cls, target: Target) -> "Machine":
        if target.workers < 1 or target.shared_bytes < 96 * KB:
            raise ValueError(f"{target} needs at least one worker and 96 KB of shared memory.")
        if target.platform == "cuda" and target.arch < 80:
            raise ValueError(f"{target.name} is sm_{target.arch}; the kernel needs sm_80 (Ampere) or newer.")
        machine = cls(target, 8 if target.platform == "cuda" else 1)
        # With little shared memory, smaller tiles keep the ring deep.
        return machine if target.shared_bytes >= 128 * KB else replace(machine, tile_bytes=8 * KB)

    @property
    def workers(self) -> int:
        return self.target.workers

    @property
    def threads(self) -> int:
        return self.warps * WARP

    @property
    def fetch_registers(self) -> int:
        """How many registers may hold a thread's loads in flight. More spill, and sooner before Hopper."""
        return 48 if self.target.platform == "cuda" and self.target.arch < 90 else 72

    @property
    def has_ring(self) -> bool:
        return self.target.platform == "cuda"

    @property
    def local_bytes(self) -> int:
        """The shared memory that one task may use. What the largest leaves goes to the ring."""
        return self.target.shared_bytes * 2 // 5

    @property
    def operand_bytes(self) -> int:
        """The part of that for a product's small operand."""
        return self.local_bytes * 3 // 4

    @property
    def worker_bandwidth(self) -> float:
        """One worker's fair share of memory bandwidth, in bytes a nanosecond."""
        return self.target.bandwidth / self.workers / 1e9
