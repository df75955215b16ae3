// One branch's part of a tile of losslessly packed weights: how it is copied, and decoded in registers.
#pragma once

#include "cuda/ring.h"
#include "lossless.h"

namespace mpk {

// Blocks lie by n and then by k. After their words come the scales along k, those along n, and the escapes.
template <class S>
struct LosslessTile {
  static constexpr int kSide = lossless::kSide, kBlockBytes = lossless::kBlockWords * 2;
  static constexpr int kAlongN = S::kPaddedWidth / kSide, kAlongK = S::kTileDepth / kSide;
  static constexpr int kBlocks = kAlongN * kAlongK;
  static constexpr int kKScalesAt = kBlocks * kBlockBytes, kNScalesAt = kKScalesAt + S::kTileDepth * 2;
  static constexpr int kEscapesAt = kNScalesAt + S::kPaddedWidth * 2;
  static constexpr int kBytes = ceil_div(kEscapesAt + kBlocks * 4, kChunkBytes) * kChunkBytes;

  // Two blocks that follow each other along k, as they lie in the tile.
  struct Coded {
    u32 first_words[4], last_words[2];
  };

  char* data;

  // Starts to copy `depth` blocks along k; the rest become zeros. Each source takes a block's n and k.
  template <class Words, class Escapes, class NScales, class KScales>
  MPK_INLINE void fill(u32 loader, int depth, Words words, Escapes escapes, NScales n_scales,
                       KScales k_scales, u64 policy) const {
    constexpr int kWidth = S::kWidth / kSide, kPlaneChunks = lossless::kPlaneWords * 2 / kChunkBytes;
    __builtin_assume(loader < kLoaders);
    const u32 tile = ptx::shared_address(data), chunk = loader % kPlaneChunks;
    const auto copy_block = [&](u32 block, auto copy) {
      const u32 n = block / kAlongK, k = block % kAlongK;
      const bool is_real = (kWidth == kAlongN || n < kWidth) && (depth >= kAlongK || k < depth);
      if (block < kBlocks) copy(is_real ? n : 0, is_real ? k : 0, is_real);
    };
    MPK_UNROLL for (int first = 0; first < kBlocks; first += kLoaders / kPlaneChunks) {
      const u32 block = first + loader / kPlaneChunks;
      copy_block(block, [&](u32 n, u32 k, bool is_real) {
        const u16* from = words(n, k) + chunk * 8;
        MPK_UNROLL for (int at = 0; at < lossless::kBlockWords; at += lossless::kPlaneWords) ptx::copy_async(
            tile + block * kBlockBytes + chunk * kChunkBytes + at * 2, from + at, is_real, policy);
      });
    }
    MPK_UNROLL for (int first = 0; first < kBlocks; first += kLoaders) {
      const u32 block = first + loader;
      copy_block(block, [&](u32 n, u32 k, bool is_real) {
        ptx::copy_word_async(tile + kEscapesAt + block * 4, escapes(n, k), is_real);
      });
    }
    // The last loaders take the scales, since the first have the escapes.
    MPK_UNROLL for (int first = 0; first < 2 * (kAlongK + kAlongN); first += kLoaders) {
      const u32 at = first + kLoaders - 1 - loader, block = at / 2;
      if (block >= kAlongK + kAlongN) break;
      const bool is_k = block < kAlongK, is_real = is_k ? block < depth : block - kAlongK < kWidth;
      const u16* from = is_k ? k_scales(0, is_real ? block : 0) : n_scales(is_real ? block - kAlongK : 0, 0);
      ptx::copy_async(tile + kKScalesAt + at * kChunkBytes, from + at % 2 * 8, is_real);
    }
  }

  // A matrix load whose rows all lie at one address deals out scales as it deals out weights.
  MPK_INLINE void load_k_scales(u32 (&to)[4], u32 lane, u32 k) const {
    ptx::load_matrices<false>(to, ptx::shared_address(data) + kKScalesAt + k * 2 + lane / 8 * kChunkBytes);
  }

  MPK_INLINE void load_n_scales(u32 (&to)[2], u32 lane, u32 n) const {
    ptx::load_matrices<true>(to,
                             ptx::shared_address(data) + kNScalesAt + (2 * n + lane / 8 % 2) * kChunkBytes);
  }

  // For all the branches of a tile: a bit for every two blocks along k, which is set if they have escapes.
  static MPK_INLINE u32 find_escapes(u32 lane, const char* tile) {
    constexpr int kBits = S::kBranches * kBlocks / 2;
    static_assert(kBits <= 32);
    const u32 own = min(lane, kBits - 1u), branch = own / (kBlocks / 2);
    const uint2 both =
        reinterpret_cast<const uint2*>(tile + branch * kBytes + kEscapesAt)[own % (kBlocks / 2)];
    return __ballot_sync(~0u, both.x | both.y);
  }

  static MPK_INLINE u32 bit_of(u32 branch, u32 n, u32 k) {
    return (branch * kAlongN + n) * (kAlongK / 2) + k / (2 * kSide);
  }

  // Of the nth block of columns, from `k` on, which counts weights.
  MPK_INLINE Coded load(u32 lane, u32 n, u32 k) const {
    const u32 words = ptx::shared_address(data) + (n * kAlongK + k / kSide) * kBlockBytes;
    Coded coded;
    ptx::load_matrices<!S::kIsKMajor>(coded.first_words, words + lane * kChunkBytes);
    ptx::load_matrices<!S::kIsKMajor>(coded.last_words, words + (32 + lane % 16) * kChunkBytes);
    return coded;
  }

  // Two operands of a tensor core, but for their escapes.
  static MPK_INLINE void decode(u32 (&to)[8], const Coded& coded, const u32 (&n_scales)[2],
                                const u32 (&k_scales)[4]) {
    const u32 planes[2][3] = {{coded.first_words[0], coded.first_words[1], coded.first_words[2]},
                              {coded.first_words[3], coded.last_words[0], coded.last_words[1]}};
    MPK_UNROLL for (int at = 0; at < 8; ++at) {
      const int n_half = at % 2, k_half = at / 2 % 2;
      const auto& own = planes[at / 4];
      const u32 bits =
          lossless::quadrant(S::kIsKMajor ? at % 4 : k_half + 2 * n_half, own[0], own[1], own[2]);
      to[at] = times(bits, times(n_scales[n_half], k_scales[at / 2]));
    }
  }

  // Puts in the escapes of what `load` gave. `spilled(slot)` is where a block lies that has too many.
  template <class Spilled>
  MPK_INLINE void patch(u32 (&to)[8], u32 lane, u32 n_block, u32 first_k, Spilled spilled) const {
    const uint2 both =
        *reinterpret_cast<const uint2*>(data + kEscapesAt + (n_block * kAlongK + first_k / kSide) * 4);
    MPK_UNROLL for (int first = 0; first < 8; first += 4) {
      u32 escapes = first ? both.y : both.x;
      if (escapes == 0) continue;
      if (__builtin_expect(!lossless::is_spilled(escapes), 1)) {
        do {
          const u32 row = lossless::place_of(escapes) / kSide, column = lossless::place_of(escapes) % kSide;
          const u32 n = S::kIsKMajor ? row : column, k = S::kIsKMajor ? column : row;
          const u32 flip = lane == n % 8 * 4 + k % 8 / 2 ? lossless::flip_of(escapes) << k % 2 * 16 : 0;
          const u32 near = k < 8 ? flip : 0, far = k < 8 ? 0 : flip;
          if (n < 8) {
            to[first] ^= near, to[first + 2] ^= far;
          } else {
            to[first + 1] ^= near, to[first + 3] ^= far;
          }
        } while (escapes >>= 16);
      } else {
        const char* block = reinterpret_cast<const char*>(spilled(lossless::slot_of(escapes)));
        __syncwarp();
        MPK_UNROLL for (int at = 0; at < 4; ++at) {
          const int row = S::kIsKMajor ? at % 2 : at / 2, column = S::kIsKMajor ? at / 2 : at % 2;
          u32& pair = to[first + at];
          ptx::load_early<4>(&pair, block + ((row * 8 + lane / 4) * kSide + column * 8 + lane % 4 * 2) * 2);
          if constexpr (!S::kIsKMajor) pair = ptx::transpose_matrix(pair);
        }
      }
    }
  }

 private:
  static MPK_INLINE u32 times(u32 a, u32 b) { return ptx::fma_pairs<bf16>(a, b, 0x80008000); }
};

}  // namespace mpk
