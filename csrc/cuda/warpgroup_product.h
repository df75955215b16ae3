// Up to 256 rows times a streamed weight, on Hopper's wgmma.
//
// The loaders produce the weight's tiles. Two warpgroups consume them: each decodes a batch of its weights
// into registers, and tensor cores multiply that by all of its rows, which stay in shared memory. One
// meets the other at a slab's barrier before it decodes and one after, so each decodes while the other
// multiplies.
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

    // A step along k must not pass the end of a plane, unless it is of whole planes or starts where one does.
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
    const u32 thread = thread_id();
    const Place place(thread);
    const Descriptor first_rows = Slab(sums, 0).descriptor(place.row, place.k);
    Descriptor rows;
    Sums own[kPairs] = {};
    int slab = 0, now = S::kSlabs - 1;
    u32 first_k, in_slab = 0;  // of this turn
    MPK_ROLLED for (u32 done = 0; done < S::kDepth; done += kTurnDepth) {
      if (kTakesTiles && place.turn == 1) ring::consume(w, [](char*) {});
      const Weights weights(place.lane, place.slice, ring::acquire(w), kTakesTiles ? 0 : place.k);
      first_k = in_slab == 0 ? Operand::place(task, slab) + place.k : first_k + kTurnDepth;
      MPK_UNROLL for (int number = 0; number < kBatches; ++number) {
        const int step = number / kPairBatches * kStep, pair = number % kPairBatches * S::kBatchPairs;
        const bool opens_slab = pair == 0 && step % S::kSlabDepth == 0 && in_slab == 0;
        if (opens_slab && place.is_late) await_slab(w);
        Batch batch;
        decode(batch, weights, pair, step, spilled, [&](int group, u32 along) {
          const u32 k = first_k + along,
                    column = place.slice * kWarpWidth + Blocks::column_of(group, place.lane);
          return S::scale(scales, round, column, Operand::kIsEven ? k : min(k, S::kDepth - 1u));
        });
        if (number + 1 == kBatches) ring::release(w);
        if (opens_slab && !place.is_late) await_slab(w);
        const int free = now;
        if (opens_slab) {
          now = now + 1 == S::kSlabs ? 0 : now + 1;
          rows = first_rows.moved(0, now * S::kSlabDepth);
        }
        Sums runs[kScalesRuns ? S::kBatchPairs : 1] = {};
        start(kScalesRuns ? runs : own + pair, batch, rows.moved(0, in_slab), step % S::kSlabDepth);
        if (opens_slab) Operand::send_for(w, x, task, slab++ + kAhead, Slab(sums, free), thread);
        // Overlapping a warpgroup's own batches gains 3% in a bare kernel, and takes twice the registers.
        ptx::wait_for_products<0>();
        if constexpr (kScalesRuns) add_runs(own + pair, runs, batch);
      }
      if (kTakesTiles && place.turn == 0) ring::consume(w, [](char*) {});
      if (kTurnDepth < S::kSlabDepth) in_slab = (in_slab + kTurnDepth) % S::kSlabDepth;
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
  static constexpr int kAhead = S::kSlabs - 1, kWarpWidth = S::kPaddedWidth / S::kColumnWarps;
  using Operand = Slabs<S, Slab, kAhead>;
  using Weights = WeightFragments<S, kWarpWidth>;
  using Blocks = typename Weights::Blocks;
  using Sums = float[S::kWarpRows / 2];  // of 64 columns, as `mma` has each eight rows
  static constexpr int kPairs = Blocks::kPairs, kPairBatches = kPairs / S::kBatchPairs;
  static constexpr bool kScalesRuns = Blocks::kScalesRuns;
  // Warpgroups that share out k take turns at the batches of a tile, or at whole tiles if those are as deep.
  static constexpr int kStep = Operand::kTurns * S::kBatchDepth;
  static constexpr bool kTakesTiles = kStep > S::kTileDepth;
  static constexpr int kTurnDepth = kTakesTiles ? kStep : S::kTileDepth;
  static constexpr int kBatches = kTurnDepth / kStep * kPairBatches;
  static_assert(!kTakesTiles || S::kDepth % kStep == 0);

  // This thread's part of a tile.
  struct Place {
    u32 lane, slice, row, turn, k;
    bool is_late;

    MPK_INLINE explicit Place(u32 thread)
        : lane(thread % 32),
          slice(thread / 32 % S::kColumnWarps),
          row(thread / 128 % S::kRowWarps * S::kWarpRows),
          turn(thread / 128 % Operand::kTurns),
          k(turn * S::kBatchDepth),
          is_late(__shfl_sync(~0u, thread / 128, 0)) {}
  };

  // The copies have landed by then, so tensor cores see them with no proxy fence, which would cost 1.5%.
  static MPK_INLINE void await_slab(Worker& w) {
    ptx::wait_for_groups<kAhead - 1>();
    w.sync();
  }

  struct Batch {
    Fragment<X> weights[S::kBatchPairs][S::kBatchDepth / 16 * Blocks::kTerms];
    ColumnScale<S> columns[S::kBatchPairs][2];
  };

  template <class Spilled, class Scale>
  static MPK_INLINE void decode(Batch& batch, const Weights& weights, int first_pair, int step,
                                Spilled spilled, Scale scale) {
    // Scales that follow the sums cover a whole batch.
    constexpr int kRun = S::kScaleSpan % S::kBatchDepth == 0 ? S::kBatchDepth : Blocks::kShortestRun;
    if constexpr (Blocks::kIsConverted) {
      static_assert(S::kScaleSpan == 0);
      weights.convert(batch.weights, first_pair, step);
    } else {
      weights.load(batch.weights, first_pair, step, spilled);
    }
    MPK_UNROLL for (int pair = 0; S::kScaleSpan != 0 && pair < S::kBatchPairs; ++pair) {
      MPK_UNROLL for (int k = 0; k < S::kBatchDepth; k += 16) {
        u32(&words)[4] = batch.weights[pair][k / 16].words;
        MPK_UNROLL for (int word = 0; word < 4; ++word) {
          ColumnScale<S>& column = batch.columns[pair][word % 2];
          if (word < 2 && k % kRun == 0) column = scale(2 * (first_pair + pair) + word, step + k);
          words[word] = column.applied(words[word]);
        }
      }
    }
  }

  static MPK_INLINE void start(Sums* sums, const Batch& batch, Descriptor rows, int step) {
    ptx::begin_group_of_products();
    MPK_UNROLL for (int at = 0; at < S::kBatchDepth / 16 * Blocks::kTerms; ++at) {
      const Descriptor own = rows.moved(0, step + at / Blocks::kTerms * 16);
      MPK_UNROLL for (int pair = 0; pair < S::kBatchPairs; ++pair)
          start_rows<0>(sums[pair], batch.weights[pair][at], own, !kScalesRuns || at > 0);
    }
    ptx::end_group_of_products();
  }

  static MPK_INLINE void add_runs(Sums* sums, Sums* runs, const Batch& batch) {
    MPK_UNROLL for (int pair = 0; pair < S::kBatchPairs; ++pair) {
      ptx::pin(runs[pair]);
      MPK_UNROLL for (int at = 0; at < S::kWarpRows / 2; ++at) sums[pair][at] =
          fmaf(runs[pair][at], S::kScaleSpan ? batch.columns[pair][at / 2 % 2].factor : 1, sums[pair][at]);
    }
  }

  // The rows from kFirst on, in as few instructions as may be. kCount goes 256, 192, 128, 96, and so on.
  template <int kFirst, int kCount = 256>
  static MPK_INLINE void start_rows(Sums& sums, const Fragment<X>& weights, Descriptor rows, bool adds) {
    constexpr int kFewer = (kCount % 3 == 0 ? kCount / 3 * 2 : kCount / 4 * 3) / 8 * 8;
    if constexpr (kCount >= 8 && kFirst + kCount <= S::kWarpRows) {
      ptx::wgmma<X, kCount>(sums + kFirst / 2, weights.words, rows.moved(kFirst, 0).bits(), adds);
      start_rows<kFirst + kCount, kFewer>(sums, weights, rows, adds);
    } else if constexpr (kCount > 8) {
      start_rows<kFirst, kFewer>(sums, weights, rows, adds);
    }
  }

  static MPK_INLINE void store(const Sums (&own)[kPairs], float* part) {
    const Place place(thread_id());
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
