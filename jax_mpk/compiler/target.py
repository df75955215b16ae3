"""Each card, with all of its tuning. No figure here can change a result's tolerance, only a plan's speed."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

KB = 1024
WARP = 32
MAX_CHAINED_ROWS = 32


@dataclass(frozen=True)
class Tuning:
    """Times are in nanoseconds, and rates in bytes a nanosecond for one SM.

    The defaults are for an H100, and every measurement cited is from one. A figure with none is a bound, or
    a weight in the cost model that was not measured on its own.
    """

    # A block.
    warps: int = 8  # that compute
    loader_warps: int = 4
    fetch_registers: int = 72  # for a thread's loads in flight; ptxas spills beyond
    tile_bytes: int = 16 * KB  # of the ring
    ring_tiles: int = 16  # at most
    memory_latency: int = 1000  # under load
    # How long the loads under way take at an SM's fair share, by the ratio of a step's streaming to its hops.
    # Qwen3-8B is fastest with 64 KB in flight, Llama-3.2-1B with 48 and Qwen3-0.6B with 32.
    loading_times: tuple[tuple[int, int], ...] = ((10, 2500), (3, 1900), (0, 1250))

    # Hand-offs. Profiles of small models show 1 to 2 us for a stage whose weights have all arrived.
    hop: int = 1500  # from one SM's store to the first result of another that polls it
    poll_rate: int = 40  # from L2, with every SM reading
    summed_bytes: int = 88 * KB  # of partial sums that each reader adds up: 40 KB take 1.1 us, and a stage 2
    gathered_bytes: int = 120 * KB  # of other terms that each reader adds up: 512 KB took 14 us
    summing_stage: int = 500  # what a stage for the others takes, beyond its hop and its traffic
    polled_parts: int = 16  # a reader of more spills registers
    cleared_bytes: int = 8192 * KB  # of mailboxes, which take 3 us to clear; in a wide plan with more,
    counted_bytes: int = 128 * KB  # those of this size go behind a counter

    # Products.
    held_registers: int = 104  # for a prologue's loads, and for weights so few that they wait for x there
    product_rows: int = 16  # the side of a tensor core's tile; float arithmetic has registers for half
    float_rows: int = 8  # more go to tensor cores, even if x or the weights must be converted for them
    product_columns: int = 128  # of one tile, at most
    ring_rate: int = 110  # from the ring into products
    overlapped_bytes: int = (
        2048 * KB
    )  # of a task's weights, beyond which that rate stops counting for a split
    float_rate: int = 150  # instructions of a product that uses no tensor cores
    catch_up: float = 1.4  # how far beyond its fair share of bandwidth one SM can pull
    round_time: int = 120  # the barriers and the epilogue between two tiles of columns
    epilogue_time: int = 300  # of a round, where nothing hides it
    tile_time: int = 20  # the wait for one tile of the ring
    # How much longer memory takes in runs that are not a multiple of 32 bytes, of 64, or are under 128.
    # A probe of [in, out] matrices needs strips of 64 bytes for full speed.
    run_penalties: tuple[float, float, float] = (1.4, 1.12, 1.02)
    # Likewise for 16-bit [out, in] matrices, in runs under 256 bytes and under 512. Measured on Qwen3-8B.
    page_penalties: tuple[float, float] = (1.05, 1.015)
    # Cycles of a team of warps: for each tile, each block along k, and each fragment of 16 bits or others.
    team_cycles: tuple[int, int, int, int] = (200, 30, 10, 40)
    steering_bytes: int = 32 * KB  # of a router's weights for one task, which can then hold them
    steering_time: int = 12_000  # from a router's operand to the experts' first bytes, with room to spare
    adapter_terms: int = 40_000  # of an adapter's second product, that one task adds up without tensor cores
    held_scales: int = 8192  # by one task
    spare_bytes: int = 8 * KB  # of a product's shared memory, for its generated phases

    # Grouped products.
    grouped_from_rows: int = 9  # fewer are most likely one token's, which never choose alike
    most_grouped_rows: int = 4096  # forming crews compares every row with every other
    grouped_share: float = 0.85  # of the bytes, at most, that crews may be expected to read
    grouping_time: int = 3000  # for the stages that form them
    crew_task_bytes: int = 256 * KB  # of weights: about what the ring holds

    # Wide products.
    wide_rows: int = 64  # at most
    wide_from_rows: int = 8  # one tensor core's worth; Qwen3-8B gains from there on
    wide_margin: int = 0  # by which one must win
    warp_sums: int = 48  # in each thread's registers
    shifted_sums: int = 24  # likewise, beside the sums of x that zero points need
    slabs: int = 3  # of x in shared memory, at most
    short_run_penalty: float = 1.12  # measured, for tiles that take under 128 bytes of each row
    l2_rate: int = 42  # of weights and x together, with every SM reading
    wide_round_time: int = 1200  # the first slab's trip, the sum over the warps, and the epilogue
    # Cycles: for each tile, each slab, a tensor core's instruction, a load of 512 bytes, a pair decoded.
    wide_cycles: tuple[float, float, float, float, float] = (120, 150, 1.6, 4, 1)

    # Wide products on wgmma. The cycles are fitted to Qwen3-8B's MLP, from 16 to 256 rows.
    warpgroup_rows: int = 256  # at most; with 0, no plan uses wgmma
    warpgroup_from_rows: int = 9
    warpgroup_margin: int = 0  # by which it must win over mma.sync
    warpgroup_registers: int = 144  # for each thread's sums and decoded weights
    borrowed_registers: int = 40  # that each then takes from the loaders, who lose twice as many
    warpgroup_l2_rate: int = 63  # as `l2_rate`, which is higher where many SMs read the same x
    large_tile_bytes: int = 24 * KB  # for three pairs of columns, which leave a usual tile a quarter empty
    large_tile_penalty: float = 1.06  # for what other stages lose, since the ring then holds fewer tiles
    slab_bytes: int = 64 * KB  # of all slabs together, unless the sums take more room anyway
    slab_latency: int = 1100  # of x from L2, under load
    # Cycles: for each tile, each slab, each batch, each row of a product, and a product at least.
    warpgroup_cycles: tuple[float, float, float, float, float] = (160, 60, 120, 0.5, 14)

    # Attention. 128 slots take one SM 1.4 us, so a hop to share them would gain nothing.
    solo_bytes: int = 128 * KB  # a span of up to this many bytes is not split,
    solo_slots: int = 256  # nor one of up to this many slots
    attention_members: int = 4  # groups of one task, at most
    attention_splits: int = 16  # the leader holds every other split's sums in registers
    float_splits: int = 12  # likewise, beside float32's terms
    wide_head_splits: int = 16  # likewise, for values of over 128 features
    attention_tile_slots: int = 128
    sliced_rows: int = 16  # of one task, for heads that the warps share by slices
    sliced_tile_time: int = 1700  # for one of its tiles
    sliced_solo_tiles: int = 4  # that one task takes sooner than a stage merges their parts
    merging_time: int = 6000  # that parts must save on a full cache, since an empty one pays for their hop
    attention_parts: int = 64  # at most; with 128, DeepSeek-V2-Lite's layers take 5 us more at 32,000 slots
    tiled_from_rows: int = 512  # query rows of all heads, from which they go by tiles; never if 0
    attention_warp_rows: int = 16  # of such a tile, at most
    least_tiles: int = 2  # for a worker, since each leaves partial sums
    # A tile takes 0.7 us to read. If each warp has one block of eight rows for it, or two, it takes longer.
    crew_tile_costs: tuple[int, int, int] = (4, 6, 9)
    mask_per_task: int = 4096  # slots of a mask that each task scans; more get a stage

    # Recurrences.
    state_rate: int = 25  # through a task's sums, and back to memory

    # Exchanges between devices.
    exchanged_elements: int = 128  # the least for one task
    exchanged_bytes: int = 16 * KB  # from all ranks to one task, at most: its threads poll them all at once
    link_latency: int = 2000  # of a store to another card; this and the rate are NVLink's, and not measured
    link_rate: int = 370  # for the whole card, of the 450 that its makers give
    link_bytes: int = 8192 * KB  # pushed in one exchange, beyond which it is a slow path

    # Light work.
    vector_bytes: int = 16  # of one access to a mailbox. A wider vector takes two, and each half a sector
    unrolled_ops: int = 200  # of a short loop that waits for no memory
    shared_level: int = 8192  # elements for each worker, up to which a cache's writes run side by side
    task_terms: int = 2048  # the least for one task: a vector for each thread
    repeated_terms: int = 1 << 16  # that a task may reduce though others do too, or stand idle
    whole_reduction: int = 16384  # terms, up to which one task is quicker than a second hop
    reduced_outputs: int = 1024  # of one task; they pass through shared memory
    table_bytes: int = 16 * KB  # of one table in shared memory; a task has room for two such
    repeated_rate: int = 45  # operations of a prologue, whose code is mostly run once; measured on RWKV-7
    staging_margin: int = 2100  # that a stage must save over repeating its work in its readers
    run_bytes: int = 64  # of each row, that a task reads where it cannot read them whole
    transposed_bytes: int = 32 * KB  # of one task
    aside_elements: int = 1 << 18  # of a value that is computed beside the critical path,
    aside_light_elements: int = 1 << 14  # or of one that only light stages read

    # Compiling. NVRTC takes less than half as long over routines that are called, but a call saves registers.
    inlined_heavy_routines: int = 12  # a dense model has about 9; a kernel with more,
    inlined_lines: int = 4000  # or with more generated code, calls its routines,
    busiest_lines: int = 900  # but for this much of the heavy ones that most stages run
    compiled_units: int = 12  # the called routines are compiled in so many parts at once; 1 needs no linker

    # The estimate of a step's time, which steers no plan. docs/performance.md has its errors.
    launch: int = 9000  # measured: the gaps around the kernel in XLA's loop
    hand_off: int = 1250  # fitted to small models, whose layers are all hops
    barrier: int = 150  # with the latency of the step before it
    phase_time: int = 60  # for the code of a loop that runs once
    batch_latency: int = 800  # of a loop's loads from device memory
    load_rate: int = 50  # of generated code, from L2
    xla_rate: int = 2400  # terms of its matmuls, on one SM
    xla_unhidden: float = 0.3  # of those or of their loads; fitted to Qwen3-8B at 64 to 256 rows
    xla_histogram_rate: int = 12  # terms, on the whole card; measured on the engine's sampler
    xla_kernel: int = 3000  # what each reduction adds to a step under XLA; fitted to generated steps
    drain: int = 300  # from a stage's last byte to its last store
    bandwidth_use: float = 0.94  # Qwen3-8B streams at 2.99 TB/s, and a plain read at 3.17
    reread_misses: float = 0.32  # of L2; fitted to 32 and 64 rows
    operation_rate: float = 90  # of generated code
    merge_round: tuple[int, int] = (180, 30)  # of a sort: its search, and each of a thread's keys
    ordered_join: int = 80  # of a warp's 32 floats with a table
    poll_latency: int = 400  # of a load whose address another has just brought
    cycles_per_ns: float = 1.7
    attention_rate: float = 60  # through a cache
    float_attention_rate: float = 7  # in elements, each of which becomes two terms for tensor cores
    cached_bytes: int = 1024 * KB  # an operand up to this size counts once, since L2 serves its rereads


@dataclass(frozen=True)
class Target:
    """A device to plan for."""

    name: str
    platform: Literal["cuda", "cpu"]
    arch: int  # compute capability, as in sm_90; 0 for a CPU
    workers: int  # SMs, or threads on a CPU
    shared_bytes: int  # the most shared memory that one block may have
    bandwidth: float  # bytes a second from main memory

    def require_usable(self) -> None:
        if self.workers < 1 or self.shared_bytes < 96 * KB:
            raise ValueError(f"{self} needs at least one worker and 96 KB of shared memory.")
        if self.platform == "cuda" and self.arch < 80:
            raise ValueError(f"{self.name} is sm_{self.arch}; the kernel needs sm_80 (Ampere) or newer.")

    @cached_property
    def tuning(self) -> Tuning:
        """The H100's, less what this device lacks."""
        tuning = Tuning()
        if self.platform == "cpu":
            tuning = replace(tuning, warps=1, held_registers=0)
        elif self.arch < 90:  # ptxas needs more registers for the same code
            tuning = replace(
                tuning,
                fetch_registers=31,
                held_registers=0,
                product_columns=96,
                warp_sums=36,
                shifted_sums=9,
                sliced_rows=8,
                attention_warp_rows=8,
                attention_splits=12,
                wide_head_splits=8,
            )
        elif self.arch >= 100:  # and for each poll and sum
            tuning = replace(tuning, fetch_registers=31, warp_sums=36, shifted_sums=18)
        # With little shared memory, smaller tiles keep the ring deep.
        return tuning if self.shared_bytes >= 128 * KB else replace(tuning, tile_bytes=8 * KB)

    @property
    def threads(self) -> int:
        """Those of a block that compute."""
        return self.tuning.warps * WARP

    @property
    def has_ring(self) -> bool:
        return self.platform == "cuda"

    @property
    def local_bytes(self) -> int:
        """The shared memory that one task may use. What the largest leaves goes to the ring."""
        return self.shared_bytes * 2 // 5

    @property
    def wide_local_bytes(self) -> int:
        """The same for a task of so many rows that it is bound by arithmetic, and needs less ring."""
        return self.shared_bytes * 2 // 3

    @property
    def chained_rows(self) -> int:
        """Of a scatter, that may each become a write of their own. Tiled attention needs one for all."""
        return 8 if self.has_ring and self.tuning.tiled_from_rows else MAX_CHAINED_ROWS

    @property
    def has_warpgroups(self) -> bool:
        """Only Hopper has wgmma."""
        return self.arch == 90 and self.tuning.warpgroup_rows > 0

    @property
    def operand_bytes(self) -> int:
        """The part of a task's shared memory for a narrow product's small operand."""
        return self.local_bytes * 3 // 4

    @property
    def worker_bandwidth(self) -> float:
        """One worker's fair share of memory bandwidth, in bytes a nanosecond."""
        return self.bandwidth / self.workers / 1e9


def cpu_target(workers: int) -> Target:
    """A host with this many threads. Its "shared memory" is a part of each thread's stack."""
    return Target("cpu", "cpu", 0, workers, 227 * KB, 2e10)


# The H100's bandwidth is what a streaming read measures; the others are the makers' figures.
_CARDS = {
    card.name: card
    for card in (
        Target("a100", "cuda", 80, 108, 163 * KB, 2.04e12),
        Target("rtx3090", "cuda", 86, 82, 99 * KB, 0.94e12),
        Target("l40s", "cuda", 89, 142, 99 * KB, 0.86e12),
        Target("rtx4090", "cuda", 89, 128, 99 * KB, 1.01e12),
        Target("h100", "cuda", 90, 132, 227 * KB, 3.17e12),
        Target("h200", "cuda", 90, 132, 227 * KB, 4.8e12),
        Target("b200", "cuda", 100, 148, 227 * KB, 8.0e12),
        Target("rtx5090", "cuda", 120, 170, 99 * KB, 1.79e12),
    )
}


def named_target(name: str) -> Target:
    """The target for a card's short name, such as "h100", or for "cpu"."""
    key = name.lower()
    if key == "cpu":
        return cpu_target(2)
    if key not in _CARDS:
        raise ValueError(f"Unknown target {name!r}. Use one of cpu, {', '.join(_CARDS)}, or a Target.")
    return _CARDS[key]


def known_bandwidth(arch: int) -> float | None:
    """That of the first named card with this compute capability."""
    return next((card.bandwidth for card in _CARDS.values() if card.arch == arch), None)
