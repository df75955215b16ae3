// A product's parameters, and what follows from them on any back end.
#pragma once

#include "streams.h"

namespace mpk {

// Scales apply to the sum over each run, or first, to each weight, which may then be rounded to bfloat16.
enum class Scaling { kAfter, kFirst, kRounded };
// When a run's zero point is taken from its weights, if it has one.
enum class Zeros { kNone, kBeforeScale, kAfterScale };

// Each round multiplies x[kRows, kDepth] by kWidth columns of each of kBranches weights, into
// sums[kRows, kBranches, kPaddedWidth]. Sizes count weights; addresses count stored elements.
template <class P>
struct StreamedShape {
  using WeightCode = typename P::WeightCode;
  using Weight = typename WeightCode::Stored;
  using X = typename P::X;                                   // float means no tensor cores
  static constexpr bool kIsKMajor = P::kIsKMajor;            // whether memory runs along k, as in [out, in]
  static constexpr bool kIsLossless = P::kIsLossless;        // its addresses are then those of blocks
  static constexpr bool kSharesWeights = P::kSharesWeights;  // with tasks for other rows, through L2
  // How many neighbours along k, and along n, share a stored element.
  static constexpr int kPackedK = P::kPackedK, kPackedN = WeightCode::kParts / kPackedK;
  // A word's fields hold its parts in any order: a hexadecimal digit for each, from the lowest up.
  static constexpr u32 kOrder = P::kOrder;
  static constexpr NibbleTable kTable = P::kTable;
  static constexpr int kRows = P::kRows, kDepth = P::kDepth, kXPitch = P::kXPitch;
  static constexpr int kBranches = P::kBranches, kWidth = P::kWidth, kPaddedWidth = P::kPaddedWidth;
  // Along k, a tile of the ring holds kTileDepth, and a warp takes kBlock at a time.
  static constexpr int kTileDepth = P::kTileDepth, kBlock = P::kBlock;
  static constexpr int kColumns = kBranches * kPaddedWidth, kChunk = kChunkBytes / sizeof(Weight);
  // With a span, scales[round, kBranches, kPaddedWidth, kScalePitch] has a factor for each such run along k.
  static constexpr int kScaleSpan = P::kScaleSpan, kScalePitch = P::kScalePitch;
  static constexpr Scaling kScaling = P::kScaling;
  static constexpr Zeros kZeros = P::kZeros;  // they lie in the second half of each row of the scales
  static constexpr bool kHasZeros = kZeros != Zeros::kNone;
  // Whether tensor cores get weights that are scaled already, in X, and that have lost their zero points.
  static constexpr bool kScalesWeights = P::kScalesWeights, kShiftsWeights = kScalesWeights;

  struct Scale {
    float factor, zero;

    // Of one weight or a vector of them.
    template <class Weights>
    MPK_INLINE Weights operator()(Weights weights) const {
      if constexpr (kZeros == Zeros::kBeforeScale) return (weights - zero) * factor;
      if constexpr (kZeros == Zeros::kAfterScale) return weights * factor - zero;
      return weights * factor;
    }

    // Adds a run to `sum`, from its sum of x times its bare weights and its `total` of x alone.
    MPK_INLINE float add(float sum, float run, float total) const {
      if constexpr (kZeros == Zeros::kBeforeScale) return fmaf(fmaf(-zero, total, run), factor, sum);
      if constexpr (kZeros == Zeros::kAfterScale) return fmaf(-zero, total, fmaf(run, factor, sum));
      return sum + run * factor;
    }
  };

  static MPK_INLINE float scaled(float weight, Scale scale) {
    return kScaling == Scaling::kRounded ? round_to<bf16>(scale(weight)) : scale(weight);
  }

  template <class T>
  static MPK_INLINE Scale scale(Local<T> scales, int round, int column, int k) {
    if constexpr (kScaleSpan == 0) {
      return {1, 0};
    } else {
      const int run = quotient<kScaleSpan>(kDepth % kBlock == 0 ? k : op_min(k, kDepth - 1));
      const T* own = scales.data + ((round * kColumns + column) * kScalePitch + run);
      return {widen(own[0]), kHasZeros ? widen(own[kScalePitch / 2]) : 0};
    }
  }
};

template <class P>
struct ProductShape : StreamedShape<P> {
  static constexpr int kTeams = P::kTeams;  // of warps, which take turns at the tiles
};

template <class P>
using HeldProductShape = ProductShape<P>;

// x passes through kSlabs slabs of kSlabDepth along k. The sums, in rows of kSumPitch, then take their place.
template <class P>
struct WideProductShape : StreamedShape<P> {
  static constexpr int kSlabDepth = P::kSlabDepth, kSlabs = P::kSlabs, kSumPitch = P::kSumPitch;
  // The warps form a grid over rows and columns, and as many such grids as there are take turns along k.
  static constexpr int kRowWarps = P::kRowWarps, kColumnWarps = P::kColumnWarps, kWarpRows = P::kWarpRows;
};

// Four warps share each product. They decode a batch at once: kBatchPairs times 64 columns, by kBatchDepth.
template <class P>
struct WarpgroupProductShape : WideProductShape<P> {
  static constexpr int kBatchPairs = P::kBatchPairs, kBatchDepth = P::kBatchDepth;
  static constexpr bool kShiftsWeights = true;
};

}  // namespace mpk
