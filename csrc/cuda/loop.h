// The loops of generated code, on a block's compute threads.
#pragma once

#include "cuda/memory.h"

namespace mpk {

// Combines the values of kLanes neighbouring lanes. A whole warp has instructions that do so for integers.
template <int kLanes, class Combiner, class T>
MPK_INLINE T across_lanes(T value) {
  constexpr bool kHasInstruction = kLanes == 32 && (kSame<T, u32> || kSame<T, i32>);
  if constexpr (kHasInstruction && kSame<Combiner, Add>) {
    return __reduce_add_sync(~0u, value);
  } else if constexpr (kHasInstruction && kSame<Combiner, Max>) {
    return __reduce_max_sync(~0u, value);
  } else if constexpr (kHasInstruction && kSame<Combiner, Min>) {
    return __reduce_min_sync(~0u, value);
  } else if constexpr (kLanes == 32 && kSame<T, u64> && kSame<Combiner, Max>) {  // as in top_k and argmax
    const u32 high = __reduce_max_sync(~0u, u32(value >> 32));
    return u64(high) << 32 | __reduce_max_sync(~0u, value >> 32 == high ? u32(value) : 0);
  } else {
    MPK_UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) value =
        Combiner::apply(value, ptx::shuffle_xor(value, distance));
    return value;
  }
}

// kTeam threads share a row, counted from kFirstThread. A thread takes every kTeam-th step, in batches of
// kUnroll whose loads are all in flight at once. Neighbouring threads take neighbouring steps, or, where
// memory runs across the rows, neighbouring rows.
template <int kRows, int kSteps, int kTeam, int kUnroll, int kFirstThread, bool kIsAcross = false>
struct Loop {
  static constexpr int kHeld = kUnroll, kRowsAtOnce = kThreads / kTeam, kBatch = kTeam * kUnroll;

  int first_row = 0, first_step = 0;
  const u32 thread = (thread_id() - kFirstThread) % kThreads;

  static MPK_INLINE u32 row_of(u32 thread) { return kIsAcross ? thread % kRowsAtOnce : thread / kTeam; }
  MPK_INLINE u32 member() const { return kIsAcross ? thread / kRowsAtOnce : thread % kTeam; }
  MPK_INLINE int row() const { return first_row + row_of(thread); }
  MPK_INLINE int step(int held) const { return first_step + held * kTeam + member(); }
  MPK_INLINE bool has_row() const { return kRows % kRowsAtOnce == 0 || row() < kRows; }
  MPK_INLINE bool has_step(int held) const {
    return has_row() && (kSteps % kBatch == 0 || step(held) < kSteps);
  }

  // Whole warps enter, since `fold` shuffles.
  template <class Body>
  MPK_INLINE void rows(Body body) {
    MPK_ROLLED for (first_row = 0; first_row < kRows; first_row += kRowsAtOnce) {
      if (kRows % kRowsAtOnce == 0 || first_row + row_of(thread / 32 * 32) < kRows)
        body(min(row(), kRows - 1));
    }
  }

  template <class Body>
  MPK_INLINE void batches(Body body) {
    MPK_ROLLED for (first_step = 0; first_step < kSteps; first_step += kBatch) body();
  }

  template <class Body>
  MPK_INLINE void steps(Body body) const {
    MPK_UNROLL for (int held = 0; held < kUnroll; ++held) {
      if (has_step(held)) body(step(held), held);
    }
  }

  // Leaves one part of kSize elements for each warp of the team. The totals' rows count from kFirst.
  template <class Combiner, int kSize, int kFirst, class T, int kCount>
  MPK_INLINE void fold(T (&totals)[kCount], Local<T> parts) const {
    if constexpr (kIsAcross) {
      MPK_UNROLL for (T& total : totals) {
        MPK_UNROLL for (int distance = 16; distance >= kRowsAtOnce; distance /= 2) total =
            Combiner::apply(total, ptx::shuffle_xor(total, distance));
      }
      if (!has_row() || thread % 32 >= kRowsAtOnce) return;
      T* const own = parts.data + (kRowsAtOnce < 32 ? thread / 32 : member()) * kSize + kFirst;
      MPK_UNROLL for (int lane = 0; lane < kCount; ++lane) own[row() * kCount + lane] = totals[lane];
    } else {
      constexpr int kLanes = kTeam < 32 ? kTeam : 32;
      const T total = across_lanes<kLanes, Combiner>(totals[0]);
      if (has_row() && thread % kLanes == 0) parts.data[member() / 32 * kSize + kFirst + row()] = total;
    }
  }
};

// Prepares a table for `join`. A barrier must follow.
template <int kParts, int kSize, class T>
MPK_INLINE void clear(Local<T> table, T identity) {
  for (int at = thread_id(); at < kParts * kSize; at += kThreads) table.data[at] = identity;
}

// The lanes that land on one element combine their values in a tree: each takes in what the next of them
// holds, and then points where that one did. A call, since loops unroll it many times.
template <class Combiner, class T>
MPK_OUTLINE void join_in_order(T* part, u32 present, int at, T value) {
  const int lane = lane_id();
  const u32 peers = __match_any_sync(present, at);
  int next = at >= 0 ? __ffs(peers & ~1u << lane) - 1 : -1;
  MPK_ROLLED while (__any_sync(present, next >= 0)) {
    const int from = next >= 0 ? next : lane;
    const T theirs = T(__shfl_sync(present, value, from));
    value = next >= 0 ? Combiner::apply(value, theirs) : value;
    next = __shfl_sync(present, next, from);
  }
  if (at >= 0 && lane == __ffs(peers) - 1) part[at] = Combiner::apply(part[at], value);
  __syncwarp(present);
}

// Combines a value with the element that it lands on, within a loop of one row and kSteps steps.
// A table of one part holds integers, whose order cannot show. In any other, each warp has a part of its own.
template <class Combiner, int kParts, int kSize, int kSteps, class T>
MPK_INLINE void join(Local<T> table, int step, bool lands, int at, T value) {
  if constexpr (kParts == 1) {
    static_assert(kSame<T, i32> || kSame<T, u32>);
    if (!lands) return;
    if constexpr (kSame<Combiner, Add>) atomicAdd(table.data + at, value);
    if constexpr (kSame<Combiner, Max>) atomicMax(table.data + at, value);
    if constexpr (kSame<Combiner, Min>) atomicMin(table.data + at, value);
    if constexpr (kSame<Combiner, And>) atomicAnd(table.data + at, value);
    if constexpr (kSame<Combiner, Or>) atomicOr(table.data + at, value);
    if constexpr (kSame<Combiner, Xor>) atomicXor(table.data + at, value);
  } else {
    static_assert(kParts == kWarps);
    const int lane = lane_id(), lanes = kSteps - (step - lane);
    const u32 present = kSteps % 32 == 0 || lanes >= 32 ? ~0u : (1u << lanes) - 1;
    if (__any_sync(present, lands))
      join_in_order<Combiner>(table.data + warp_id() * kSize, present, lands ? at : -1, value);
  }
}

// One batch of a loop's loads from one array, held in registers. If guarded, an index may be Skipped.
template <int kLanes, bool kIsGuarded, class LoopT, class T, Space kSpace, class IndexOf>
struct Fetch {
  using Vector = Pack<T, kLanes, kSpace == Space::kMailbox>;

  const LoopT loop;
  const Array<T, kSpace> array;
  const IndexOf index_of;
  Vector vectors[LoopT::kHeld];

  MPK_INLINE void issue(int held) {
    const auto index = index_of(loop.row(), loop.step(held), held);
    if constexpr (kIsGuarded) {
      if (is_skipped(index)) return;
    }
    const char* from = array.address(index);
    if constexpr (kSpace == Space::kMailbox) {
      ptx::load_relaxed<Vector::kBytes>(vectors[held].words, from);
    } else {
      ptx::load_early<Vector::kBytes>(vectors[held].words, from);
    }
  }

  MPK_INLINE bool misses_any() const {
    bool any = false;
    MPK_UNROLL for (int held = 0; held < LoopT::kHeld; ++held) any |= vectors[held].has_unwritten();
    return any;
  }

  MPK_INLINE void reissue_missing() {
    MPK_UNROLL for (int held = 0; held < LoopT::kHeld; ++held) {
      if (vectors[held].has_unwritten()) issue(held);
    }
  }

  MPK_INLINE Vector get(Worker&, int, int, int held) const { return vectors[held]; }
};

template <int kLanes, bool kIsGuarded = false, class LoopT, class T, Space kSpace, class IndexOf>
MPK_INLINE auto fetch(const LoopT& loop, Array<T, kSpace> array, IndexOf index_of) {
  Fetch<kLanes, kIsGuarded, LoopT, T, kSpace, IndexOf> fetched{loop, array, index_of, {}};
  MPK_UNROLL for (int held = 0; held < LoopT::kHeld; ++held) {
    if (loop.has_step(held)) fetched.issue(held);
  }
  return fetched;
}

// Polls all that is missing at once, so that a hand-off takes one trip to L2 however many arrays it has.
template <class... Fetches>
MPK_INLINE void receive(Worker& w, Fetches&... fetches) {
  w.wait_while([&] { return (fetches.misses_any() | ...); }, [&] { (fetches.reissue_missing(), ...); });
}

}  // namespace mpk
