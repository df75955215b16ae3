// The ring in shared memory. Loader warps fill its tiles ahead of the compute warps, across tasks.
#pragma once

#include "cuda/memory.h"
#include "streams.h"

namespace mpk {
namespace ring {

MPK_INLINE u32 full(int tile) { return ptx::shared_address(shared_memory + kBarriersAt + tile * 16); }
MPK_INLINE u32 empty(int tile) { return full(tile) + 8; }

MPK_INLINE void initialize(int tile) {
  ptx::barrier_init(full(tile), kLoaders);
  ptx::barrier_init(empty(tile), kWarps);
}

MPK_INLINE void await(Worker& w, u32 barrier, u32 parity) {
  if (__builtin_expect(!ptx::barrier_has_passed(barrier, parity), 0))
    w.wait_while([&] { return !ptx::barrier_has_passed(barrier, parity); });
}

// For loaders. A hand-off between SMs queues behind the loads under way, so their number is capped.
template <class Fill>
MPK_INLINE void produce(Worker& w, Fill fill) {
  await(w, empty(w.next.tile), w.next.parity ^ 1);
  if (w.in_flight == kTilesInFlight) {
    await(w, full(w.oldest_in_flight.tile), w.oldest_in_flight.parity);
    w.oldest_in_flight.advance();
  } else {
    ++w.in_flight;
  }
  // ptxas before 13.4 emits an illegal instruction for a copy with a cache policy, if it finds a term of the
  // destination that the whole warp shares. It cannot see that this one is.
  const u32 tile = ptx::shared_address(shared_memory + w.next.tile * kTileBytes) ^ w.hidden_zero;
  fill(ptx::shared_pointer<char>(tile));
  ptx::barrier_arrive_after_copies(full(w.next.tile));
  w.next.advance();
}

MPK_INLINE void await_tile(Worker& w, RingCursor at) {
  const u32 began = w.profile_clock();
  await(w, full(at.tile), at.parity);
  w.starved_ns += w.profile_clock() - began;
  __syncwarp();
}

// A barrier shows only the parity of its lap, so a team may skip tiles only while the lap before is surely
// over. It is for the tiles that the loaders had waited for, before they sent one that the team has seen.
MPK_INLINE constexpr bool can_skip(int teams) { return teams + kTilesInFlight <= kRingTiles; }

// For kTeams teams of compute warps, which take the next `count` tiles in turn, and meet at a barrier after.
template <int kTeams, class Use>
MPK_INLINE void consume_in_turns(Worker& w, int count, int team, Use use) {
  constexpr int kStride = can_skip(kTeams) ? kTeams : 1;
  const bool arrives = lane_id() < kStride;  // for the warps that skip this tile too
  RingCursor at = w.next.after(team % kStride);
  MPK_ROLLED for (int turn = team % kStride; turn < count; turn += kStride, at.advance(kStride)) {
    await_tile(w, at);
    if (kStride == kTeams || turn % kTeams == team) use(turn, shared_memory + at.tile * kTileBytes);
    __syncwarp();
    if (arrives) ptx::barrier_arrive(empty(at.tile));
  }
  w.next = w.next.after(count);
}

// For all the compute warps, which need the next kCount tiles at once. Each lane looks after one.
template <int kCount, class Use>
MPK_INLINE void consume_together(Worker& w, Use use) {
  static_assert(kCount <= kRingTiles && kRingTiles <= 32);
  const auto ahead = [&](int count) {
    RingCursor at = w.next;
    at.advance(count);
    return at;
  };
  const int lane = lane_id();
  const RingCursor own = ahead(min(lane, kCount - 1));
  await_tile(w, own);
  use([&](int number) { return shared_memory + ahead(number).tile * kTileBytes; });
  __syncwarp();
  if (lane < kCount) ptx::barrier_arrive(empty(own.tile));
  w.next.advance(kCount);
}

// For all the compute warps at once. Each must release a tile before it acquires the next.
MPK_INLINE char* acquire(Worker& w) {
  await_tile(w, w.next);
  return shared_memory + w.next.tile * kTileBytes;
}

MPK_INLINE void release(Worker& w) {
  __syncwarp();
  if (lane_id() == 0) ptx::barrier_arrive(empty(w.next.tile));
  w.next.advance();
}

template <class Use>
MPK_INLINE void consume(Worker& w, Use use) {
  use(acquire(w));
  release(w);
}

}  // namespace ring

// A matrix in the ring. Chunks are permuted within rows, so that eight rows fall in different banks.
template <class T, int kRows, int kColumns>
struct Tile {
  static constexpr int kChunk = kChunkBytes / sizeof(T), kChunks = kColumns / kChunk;
  static constexpr int kRowBytes = kChunks * kChunkBytes, kBytes = kRows * kRowBytes;
  static constexpr int kPermuted = kChunks % 8 == 0 ? 8 : kChunks & -kChunks;  // chunks that trade places

  char* data;

  MPK_INLINE char* chunk(u32 row, u32 index) const {
    const u32 twist = row / (8 / kPermuted) % kPermuted;
    return data + (row * kChunks + (index ^ twist)) * kChunkBytes;
  }

  // The rows from a multiple of eight on, which are permuted as the first are.
  MPK_INLINE Tile from_row(u32 row) const { return {data + row * kRowBytes}; }

  // Of column `column + step`, for a constant step that shares no bit with the column. The step is applied to
  // the finished address, or the compiler would keep an offset for each in a register.
  MPK_INLINE u32 address(u32 row, u32 column, u32 step = 0) const {
    constexpr u32 kSpan = kPermuted * kChunkBytes;
    static_assert(kTileBytes % kSpan == 0);
    const u32 first = ptx::shared_address(chunk(row, column / kChunk)) + column % kChunk * sizeof(T);
    const u32 bytes = step * sizeof(T);
    return (first ^ bytes % kSpan) + bytes / kSpan * kSpan;
  }

  template <int kLanes>
  MPK_INLINE Pack<T, kLanes> get(u32 row, u32 column, u32 step = 0) const {
    return load_plain<Pack<T, kLanes>>(ptx::shared_pointer<char>(address(row, column, step)));
  }

  // Starts to copy `rows` by `columns` elements from `source(row, column)`; the rest become zeros.
  template <class Source>
  MPK_INLINE void fill(u32 loader, int rows, int columns, Source source,
                       u64 policy = ptx::evict_first()) const {
    constexpr int kCount = kRows * kChunks;
    __builtin_assume(loader < kLoaders);
    MPK_UNROLL for (int first = 0; first < kCount; first += kLoaders) {
      // Spelled so that, for the usual sizes, all but one term is a constant.
      constexpr bool kWholeRows = kLoaders % kChunks == 0, kPartRows = kChunks % kLoaders == 0;
      const u32 at = first + loader;
      const u32 row = kWholeRows  ? first / kChunks + loader / kChunks
                      : kPartRows ? first / kChunks
                                  : at / kChunks;
      const u32 index = kWholeRows ? loader % kChunks : kPartRows ? first % kChunks + loader : at % kChunks;
      if (first + kLoaders > kCount && at >= kCount) break;
      const bool is_real = (rows >= kRows || row < rows) && (columns >= kColumns || index * kChunk < columns);
      const T* from = source(is_real ? row : 0, is_real ? index * kChunk : 0);
      ptx::copy_async(ptx::shared_address(chunk(row, index)), from, is_real, policy);
    }
  }
};

}  // namespace mpk
