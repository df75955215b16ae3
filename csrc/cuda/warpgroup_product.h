// Up to 256 rows times a streamed weight, on Hopper's wgmma.
//
// The loaders produce the weight's tiles. Two warpgroups consume them: each decodes its weights once, into
// registers, while tensor cores multiply the last ones by all of its rows, which stay in shared memory.
//
//   weights [64 columns, 16 of k]  x  x [16 of k, rows]  ->  sums [64 columns, rows]
#pragma once

#include "cuda/slabs.h"
#include "cuda/weight_fragments.h"
#include "cuda/wgmma.h"

namespace mpk {

// x as tensor cores read it: for each 64 along k, rows of 128 bytes whose chunks are permuted.
template <class S>
struct SwizzledSlab {
  static constexpr u32 kRowBytes = 128, kRowDepth = 64, kPatternBytes = 8 * kRowBytes;
  static constexpr u32 kPlaneBytes = S::kRowWarps * S::kWarpRows * kRowBytes;

  u32 start;

  MPK_INLINE SwizzledSlab(Local<float> sums, int number)
      : start((ptx::shared_address(sums.data) + kPatternBytes - 1) / kPatternBytes * kPatternBytes +
              number * (S::kSlabDepth / kRowDepth * kPlaneBytes)) {}

  MPK_INLINE u32 address(u32 first, u32 row, u32 k) const {
    const u32 own =
        k / kRowDepth * kPlaneBytes + row * kRowBytes + (k / 8 ^ (first % 8 + row)) % 8 * kChunkBytes;
    return start + own + first * kRowBytes;
  }

  // What tells tensor cores where some rows begin, from a multiple of eight on. Its fields count chunks.
  struct Descriptor {
    u32 low;

    // A step along k must not pass the end of a plane, unless it starts at the beginning of one.
    MPK_INLINE Descriptor moved(u32 rows, u32 k) const {
      return {low + (k / kRowDepth * kPlaneBytes + rows * kRowBytes) / kChunkBytes + k % kRowDepth / 8};
    }
    MPK_INLINE u64 bits() const { return u64(1) << 62 | u64(kPatternBytes / kChunkBytes) << 32 | low; }
  };

  // The shuffle shows the assembler that a warp's lanes agree, and saves it three instructions a product.
  MPK_INLINE Descriptor descriptor(u32 row, u32 k) const {
    return {__shfl_sync(~0u, Descriptor{1 << 16 | start % (1 << 18) / kChunkBytes}.moved(row, k).low, 0)};
  }
};

template <class S>
struct WarpgroupProduct : ProductStream<S> {
  template <class Routine>
  static MPK_INLINE void stream(Worker& w, Addresses addresses, int task) {
    ProductStream<S>::template stream<Routine>(w, addresses, task, Operand::place(task, 0));
  }

  template <class Routine>
  static MPK_INLINE void begin(Worker& w, Addresses addresses, int task, Local<float> sums) {
    Operand::template send_for_first<Routine>(w, addresses, task, sums);
  }

  template <class Routine, class Scales>
  static MPK_INLINE void multiply(Worker& w, Addresses addresses, int task, int round, Scales scales,
                                  Local<float> sums) {
    if (round > 0) {
      w.sync();  // the last round's epilogue reads the sums
      begin<Routine>(w, addresses, task, sums);
    }
    const auto x = Routine::operand(w, addresses, task);
    const auto spilled = Blocks::template spills_of<Routine>(w, addresses, task, round);
    int slab = 0, now = S::kSlabs - 1;
    const auto next_slab = [&] {
      ptx::wait_for_groups<kAhead - 1>();
      ptx::show_to_tensor_cores();
      w.sync();
      now = after(now, 1);
      Operand::send_for(w, x, task, slab++ + kAhead, Slab(sums, after(now, kAhead)));
    };
    Place place;
    Weights weights;
    u32 first_k;  // of this warpgroup's part of the tile
    Batch next = {};
    // Decodes a batch of the tile that starts `done` along k.
    const auto prepare = [&](int number, u32 done) {
      const Position at(number);
      const u32 in_slab = S::kTileDepth < S::kSlabDepth ? done % S::kSlabDepth : 0;
      if (at.step % S::kSlabDepth + at.pair + at.within == 0) {
        if (in_slab == 0) next_slab();
        next.rows = Slab(sums, now).descriptor(place.row, in_slab + place.k);
      }
      if (number == 0) {
        first_k = Operand::place(task, slab - 1) + in_slab + place.k;
        weights = Weights(place.lane, place.slice, ring::acquire(w), place.k);
      }
      decode(next, weights, at, spilled, [&](int group, u32 step) {
        const u32 k = first_k + step,
                  column = place.slice * kWarpWidth + Blocks::column_of(group, place.lane);
        return S::scale(scales, round, column, Operand::kIsEven ? k : min(k, S::kDepth - 1u));
      });
      if (number + 1 == kBatches) ring::release(w);
    };

    Sums own[kPairs] = {}, run = {};
    prepare(0, 0);
    // No product is under way between turns of this loop, or ptxas would hold its registers for the whole
    // kernel. So a tile's first batch is decoded in the turn before.
    MPK_ROLLED for (u32 done = 0; done < S::kDepth; done += S::kTileDepth) {
      MPK_UNROLL for (int number = 0; number < kBatches; ++number) {
        const Position at(number);
        const Batch batch = next;
        start(kScalesRuns ? run : own[at.pair], batch, at);
        ptx::wait_for_products<1>();
        if (number + 1 < kBatches) {
          prepare(number + 1, done);
        } else if (next = {}; done + S::kTileDepth < S::kDepth) {
          place = Place();
          prepare(0, done + S::kTileDepth);
        }
        const bool ends_run = kScalesRuns && at.within + S::kBatchDepth == S::kStretch;
        if (ends_run || number + 1 == kBatches) ptx::wait_for_products<0>();
        if (ends_run) add_run(own[at.pair], run, batch);
      }
    }
    MPK_UNROLL for (Sums& each : own) ptx::pin(each);
    w.sync();
    store(own, sums.data);
    w.sync();
    Operand::add_parts(w, sums);
  }

 private:
  using X = typename S::X;
  using Slab = SwizzledSlab<S>;
  using Descriptor = typename Slab::Descriptor;
  // One slab is in use, and the last products on the one before may still be running.
  static constexpr int kAhead = S::kSlabs - 2, kWarpWidth = S::kPaddedWidth / S::kColumnWarps;
  using Operand = Slabs<S, Slab, kAhead>;
  using Weights = WeightFragments<S, kWarpWidth>;
  using Blocks = typename Weights::Blocks;
  using Sums = float[S::kWarpRows / 2];  // of 64 columns, as `mma` has each eight rows
  static constexpr int kPairs = Blocks::kPairs;
  static constexpr bool kScalesRuns = Blocks::kScalesRuns;
  // A warpgroup decodes a batch while the one before multiplies.
  static constexpr int kInStretch = S::kStretch / S::kBatchDepth, kStep = Operand::kTurns * S::kStretch;
  static constexpr int kBatches = S::kTileDepth / kStep * kPairs * kInStretch;
  static_assert(kBatches > 1);

  // This thread's part of a tile. It is found anew each time, since registers are scarce.
  struct Place {
    u32 thread = thread_id(), lane = thread % 32, slice = thread / 32 % S::kColumnWarps;
    u32 row = thread / 128 % S::kRowWarps * S::kWarpRows;
    u32 turn = thread / 128 % Operand::kTurns, k = turn * S::kStretch;
  };

  // Of a batch in its tile: a stretch along k, 64 of the columns, and how far into the stretch it starts.
  struct Position {
    int step, pair, within;

    MPK_INLINE explicit Position(int number)
        : step(number / kInStretch / kPairs * kStep),
          pair(number / kInStretch % kPairs),
          within(number % kInStretch * S::kBatchDepth) {}
  };

  struct Batch {
    Fragment<X> weights[S::kBatchDepth / 16];
    ColumnScale<S> columns[2];
    Descriptor rows;  // where the tile's first stretch in this slab begins
  };

  static MPK_INLINE int after(int slab, int count) {
    return slab + count - (slab + count >= S::kSlabs ? S::kSlabs : 0);
  }

  template <class Spilled, class Scale>
  static MPK_INLINE void decode(Batch& batch, const Weights& weights, Position at, Spilled spilled,
                                Scale scale) {
    // Scales that follow the sums cover a whole stretch.
    constexpr int kRun = S::kScaleSpan % S::kStretch == 0 ? S::kStretch : Blocks::kShortestRun;
    MPK_UNROLL for (int k = 0; k < S::kBatchDepth; k += 16) {
      u32(&words)[4] = batch.weights[k / 16].words;
      if (k % 32 == 0) weights.load_two(batch.weights + k / 16, at.pair, at.step + at.within + k, spilled);
      MPK_UNROLL for (int word = 0; S::kScaleSpan != 0 && word < 4; ++word) {
        if (word < 2 && (at.within + k) % kRun == 0)
          batch.columns[word] = scale(2 * at.pair + word, at.step + at.within + k);
        words[word] = batch.columns[word % 2].applied(words[word]);
      }
    }
  }

  static MPK_INLINE void start(Sums& sums, const Batch& batch, Position at) {
    ptx::begin_group_of_products();
    MPK_UNROLL for (int k = 0; k < S::kBatchDepth; k += 16) {
      const Descriptor rows = batch.rows.moved(0, at.step % S::kSlabDepth + at.within + k);
      start_rows<0>(sums, batch.weights[k / 16], rows, !kScalesRuns || at.within + k > 0);
    }
    ptx::end_group_of_products();
  }

  static MPK_INLINE void add_run(Sums& sums, Sums& run, const Batch& last) {
    ptx::pin(run);
    MPK_UNROLL for (int at = 0; at < S::kWarpRows / 2; ++at) sums[at] =
        fmaf(run[at], last.columns[at / 2 % 2].factor, sums[at]);
  }

  // The rows from kFirst on, a power of two at a time.
  template <int kFirst, int kCount = 256>
  static MPK_INLINE void start_rows(Sums& sums, const Fragment<X>& weights, Descriptor rows, bool adds) {
    if constexpr (kCount >= 8 && kFirst + kCount <= S::kWarpRows) {
      ptx::wgmma<X, kCount>(sums + kFirst / 2, weights.words, rows.moved(kFirst, 0).bits(), adds);
      start_rows<kFirst + kCount, kCount / 2>(sums, weights, rows, adds);
    } else if constexpr (kCount > 8) {
      start_rows<kFirst, kCount / 2>(sums, weights, rows, adds);
    }
  }

  static MPK_INLINE void store(const Sums (&own)[kPairs], float* part) {
    const Place place;
    part += place.turn * Operand::kPartSize + (place.row + place.lane % 4 * 2) * S::kSumPitch +
            place.slice * kWarpWidth;
    MPK_UNROLL for (int group = 0; group < 2 * kPairs; ++group) {
      MPK_UNROLL for (int at = 0; at < S::kWarpRows / 4; ++at) {
        part[(at / 2 * 8 + at % 2) * S::kSumPitch + Blocks::column_of(group, place.lane)] =
            own[group / 2][at / 2 * 4 + group % 2 * 2 + at % 2];
      }
    }
  }
};

}  // namespace mpk
