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
    Sums own[kPairs] = {};
    int slab = 0, now = S::kSlabs - 1;
    const auto next_slab = [&] {
      ptx::wait_for_groups<kAhead - 1>();
      ptx::show_to_tensor_cores();
      w.sync();
      now = after(now, 1);
      Operand::send_for(w, x, task, slab++ + kAhead, Slab(sums, after(now, kAhead)));
    };
    MPK_ROLLED for (u32 done = 0; done < S::kDepth; done += S::kTileDepth) {
      const u32 in_slab = done % S::kSlabDepth * (S::kTileDepth < S::kSlabDepth);
      if (in_slab == 0) next_slab();
      const u32 first_k = Operand::place(task, slab - 1) + in_slab;
      ring::consume(w, [&](char* tile) {
        const Place place;
        const Weights weights{place.lane, place.slice, tile, place.k};
        Descriptor rows = Slab(sums, now).descriptor(place.row, in_slab + place.k);
        MPK_UNROLL for (int step = 0; step < S::kTileDepth; step += Operand::kTurns * S::kStretch) {
          if (step > 0 && step % S::kSlabDepth == 0)
            next_slab(), rows = Slab(sums, now).descriptor(place.row, place.k);
          const auto scale = [&](int group, int within) {
            const u32 k = first_k + place.k + step + within, column = Blocks::column_of(group, place.lane);
            return S::scale(scales, round, place.slice * kWarpWidth + column,
                            Operand::kIsEven ? k : min(k, S::kDepth - 1u));
          };
          MPK_UNROLL for (int pair = 0; pair < kPairs; ++pair) multiply_stretch(
              own[pair], weights, pair, step, rows.moved(0, step % S::kSlabDepth), scale, spilled);
        }
      });
    }
    ptx::wait_for_products<0>();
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
  // A batch is decoded while the one before multiplies. A lone one would need its own registers too soon.
  static constexpr int kBatch = S::kBatchDepth / 16;
  static constexpr int kPending = kPairs * S::kTileDepth > Operand::kTurns* S::kBatchDepth;

  // This thread's part of a tile. It is found anew each time, since registers are scarce.
  struct Place {
    const u32 thread = thread_id(), lane = thread % 32, slice = thread / 32 % S::kColumnWarps;
    const u32 row = thread / 128 % S::kRowWarps * S::kWarpRows;
    const u32 turn = thread / 128 % Operand::kTurns, k = turn * S::kStretch;
  };

  static MPK_INLINE int after(int slab, int count) {
    return slab + count - (slab + count >= S::kSlabs ? S::kSlabs : 0);
  }

  // 64 columns, by as much of k as a warpgroup takes at a time. Scales that follow a sum cover all of that.
  template <class Scale, class Spilled>
  static MPK_INLINE void multiply_stretch(Sums& sums, const Weights& weights, int pair, int step,
                                          Descriptor rows, Scale scale, Spilled spilled) {
    constexpr int kRun = S::kScaleSpan % S::kStretch == 0 ? S::kStretch : Blocks::kShortestRun;
    Sums run;
    ColumnScale<S> columns[2];
    MPK_UNROLL for (int first = 0; first < S::kStretch; first += S::kBatchDepth) {
      Fragment<X> batch[kBatch];
      MPK_UNROLL for (int at = 0; at < kBatch; ++at) {
        const int within = first + at * 16;
        if (at % 2 == 0) weights.load_two(batch + at, pair, step + within, spilled);
        MPK_UNROLL for (int word = 0; S::kScaleSpan != 0 && word < 4; ++word) {
          if (word < 2 && within % kRun == 0) columns[word] = scale(2 * pair + word, within);
          batch[at].words[word] = columns[word % 2].applied(batch[at].words[word]);
        }
      }
      ptx::begin_group_of_products();
      MPK_UNROLL for (int at = 0; at < kBatch; ++at) {
        start<0>(kScalesRuns ? run : sums, batch[at], rows.moved(0, first + at * 16),
                 !kScalesRuns || first + at > 0);
      }
      ptx::end_group_of_products();
      ptx::wait_for_products<kPending>();
    }
    if constexpr (kScalesRuns) {
      ptx::wait_for_products<0>();
      ptx::pin(run);
      MPK_UNROLL for (int at = 0; at < S::kWarpRows / 2; ++at) sums[at] =
          fmaf(run[at], columns[at / 2 % 2].factor, sums[at]);
    }
  }

  // The rows from kFirst on, a power of two at a time.
  template <int kFirst, int kCount = 256>
  static MPK_INLINE void start(Sums& sums, const Fragment<X>& weights, Descriptor rows, bool adds) {
    if constexpr (kCount >= 8 && kFirst + kCount <= S::kWarpRows) {
      ptx::wgmma<X, kCount>(sums + kFirst / 2, weights.words, rows.moved(kFirst, 0).bits(), adds);
      start<kFirst + kCount, kCount / 2>(sums, weights, rows, adds);
    } else if constexpr (kCount > 8) {
      start<kFirst, kCount / 2>(sums, weights, rows, adds);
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
