// Attention in which a warp has whole heads, with a running softmax.
//
// A warp takes 32 slots at a time. Scores are held transposed, slots by query rows, so that eight rows
// fill a tensor-core tile: a lane has every eighth slot from `lane / 4`, for rows `lane % 4 * 2` and the
// next.
#pragma once

#include "attention_shape.h"
#include "cuda/cache_tile.h"
#include "cuda/codes.h"
#include "cuda/float_mma.h"

namespace mpk {

// Before Hopper, the assembler needs more registers for the same code.
constexpr int kRowRegisters = ptx::kIsHopperOrLater ? 64 : 32;

template <class Weight>
struct NarrowTerm {
  using Type = Weight;
};
template <>
struct NarrowTerm<float> {
  using Type = bf16;
};

template <class S>
struct Attention : S {
  using Keys = CacheTile<typename S::Key, S::kTileSlots, S::kKeySize, S::kKeysAreSlotsLast>;
  using Values = CacheTile<typename S::Value, S::kTileSlots, S::kValueSize, S::kValuesAreSlotsLast>;
  using Query = typename S::Query;
  using Weight = typename S::Weight;
  // Before Hopper, the assembler decodes all of a warp's float8 values at once, and has room for half.
  static constexpr bool kTakesFew = !ptx::kIsHopperOrLater && S::ValueCode::kCoding == Coding::kE4M3;
  static constexpr int kSteps = S::kTileSlots > 16 && !kTakesFew ? 2 : 1, kWarpSlots = 16 * kSteps;
  static constexpr int kTileWarps = S::kTileSlots / kWarpSlots, kTurns = kWarps / kTileWarps;
  // How many of a cache's elements share half a word on their way into tensor cores.
  static constexpr int kKeysPerHalf = kSame<Query, float> ? 1 : 2 / sizeof(typename S::Key);
  static constexpr int kValuesPerHalf = kSame<Weight, float> ? 1 : 2 / sizeof(typename S::Value);
  static constexpr int kRowBlocks = (S::kRows + 7) / 8;
  static constexpr int kKeyBlocks = (S::kKeySize + 15) / 16, kValueBlocks = (S::kValueSize + 15) / 16;
  static constexpr int kPartSize = S::kRows * S::kPitch, kAllRows = S::kMembers * S::kRows;
  // Wide rows leave few registers beside their sums: they read the query for each tile, and unroll less.
  static constexpr bool kIsWide = kRowBlocks * (2 * kKeyBlocks + 4 * kValueBlocks) > kRowRegisters;
  // So does float8, in a kernel where the assembler keeps much for the warpgroups.
  static constexpr bool kHoldsQuery =
      !kIsWide && !kSame<Query, float> && !(kLentRegisters > 0 && kIsE4M3<typename S::KeyCode>);

  // Whether registers hold the terms that take float32 weights to tensor cores.
  static constexpr bool kHoldsTerms = ptx::kIsHopperOrLater || S::kValueSize <= 128;
  // Three bfloat16 terms hold a float32 weight exactly, so it can meet bfloat16 values on tensor cores.
  static constexpr bool kSplitsWeights =
      kHoldsTerms && kSame<Weight, float> && kSame<typename S::Value, bf16> &&
      S::ValueCode::kCoding == Coding::kVerbatim && S::kValueSize % 16 == 0;

  // One block of eight query rows, as one warp has seen the cache so far.
  struct Rows {
    u32 query[2 * kKeyBlocks];
    float top[2], sum[2], out[kValueBlocks][4];
  };

  template <class Routine>
  static MPK_INLINE void stream(Worker& w, Addresses addresses, int task) {
    const u32 loader = thread_id() - kThreads;
    const auto key = Routine::keys(w, addresses, task);
    const auto value = Routine::values(w, addresses, task);
    const auto tiles_of = Routine::own_tiles(w, addresses, task);
    MPK_ROLLED for (int member = 0; member < S::kMembers; ++member) {
      const TileRange mine = tiles_of(w, member);
      if (mine.is_idle) return;
      MPK_ROLLED for (int tile = mine.first; tile < mine.end; tile += mine.stride) {
        const int first = S::first_slot(mine, tile);
        const int count = S::kSlots % S::kTileSlots == 0 ? S::kTileSlots : S::kSlots - first;
        ring::produce(w, [&](char* data) {
          Keys{data}.fill(loader, count, [&](int s, int k) { return key(w, member, first + s, k); });
          Values{data + Keys::kBytes}.fill(loader, count,
                                           [&](int s, int v) { return value(w, member, first + s, v); });
        });
      }
    }
  }

  template <class Routine, class Score, class WeightOf, class ShareOf, class KeyPatch, class ValuePatch>
  static MPK_INLINE void attend(Worker& w, Addresses, int, int member, TileRange mine, Local<Query> query,
                                Score score, WeightOf weight_of, ShareOf share_of, KeyPatch key_patch,
                                ValuePatch value_patch, Local<float> parts, Local<float> tops) {
    query.data += member * S::kRows * S::kQueryPitch;
    parts.data += member * kPartSize, tops.data += member * S::kRows;
    const u32 thread = thread_id();
    const int lane = thread % 32, warp = thread / 32;
    Rows blocks[kRowBlocks] = {};
    MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block) begin(lane, blocks[block], block, query);
    const int row = warp % kTileWarps * kWarpSlots;
    const int span = max(mine.end - mine.first, 0),
              tiles = mine.stride == 1 ? span : ceil_div(span, mine.stride);
    ring::consume_in_turns<kTurns>(w, tiles, warp / kTileWarps, [&](int turn, char* data) {
      const int lane = lane_id();  // anew, or a register would hold each address for the whole loop
      const Keys keys{data};
      const Values values{data + Keys::kBytes};
      const int slot = S::first_slot(mine, mine.first + turn * mine.stride) + row;
      apply<typename S::Key, S::kKeySize>(lane, key_patch, keys, row, slot);
      apply<typename S::Value, S::kValueSize>(lane, value_patch, values, row, slot);
      __syncwarp();
      MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block) {
        float held[kSteps][4] = {};
        MPK_UNROLL for (int step = 0; step < kSteps; ++step) {
          find_logits<Routine>(lane, held[step], blocks[block], block, query, keys, row + step * 16);
        }
        weigh(lane, held, blocks[block], block, slot, score, weight_of, share_of);
        MPK_UNROLL for (int step = 0; step < kSteps; ++step) {
          add_values<Routine>(lane, blocks[block], held[step], values, row + step * 16);
        }
      }
    });
    MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block) {
      MPK_UNROLL for (int side = 0; side < 2; ++side) {
        const int m = row_of(lane, block, side);
        if (lane < 4 && m < S::kRows) tops.data[warp * kAllRows + m] = blocks[block].top[side];
      }
    }
    w.sync();
    MPK_UNROLL for (int block = 0; block < kRowBlocks; ++block)
        store_part(lane, warp, blocks[block], block, parts, tops);
    if (member + 1 == S::kMembers) w.sync();
  }

  // Helpers post their sums and leave; the leader adds them to its own. Says whether the task goes on.
  // A task that is split has one member.
  static MPK_INLINE bool merge(Worker& w, int task, TileRange mine, Local<float> parts, Local<float> tops,
                               Mailbox<float> exchange) {
    if (S::rank(task) > 0) {
      for (int at = thread_id(); at < kPartSize; at += kThreads) {
        auto posted = pack_for<1>(exchange);
        posted.set(0, total<kWarps, kPartSize, Add>(parts, at));
        store(exchange, task * kPartSize + at, posted);
      }
      return false;
    }
    if (mine.stride == 1) return true;
    constexpr int kLanes = S::kRows * S::kValueSize > kThreads ? 2 : 1;
    MPK_ROLLED for (int at = thread_id() * kLanes; at < S::kRows * S::kValueSize; at += kThreads * kLanes) {
      merge_columns<kLanes>(w, task, mine.stride - 1, at / S::kValueSize, at % S::kValueSize, parts, tops,
                            exchange);
    }
    w.sync();
    return true;
  }

 protected:
  static MPK_INLINE int row_of(int lane, int block, int side) { return block * 8 + lane % 4 * 2 + side; }
  static MPK_INLINE int column_of(int lane, int v) {
    return (v / kValuesPerHalf * 8 + lane / 4) * kValuesPerHalf + v % kValuesPerHalf;
  }
  static MPK_INLINE int real_row(int m) { return min(m, S::kRows - 1); }

  static MPK_INLINE void begin(int lane, Rows& rows, int block, Local<Query> query) {
    rows.top[0] = rows.top[1] = minus_infinity();
    if constexpr (kHoldsQuery) load_query<2 * kKeyBlocks>(lane, rows.query, block, query, 0);
  }

  // kCount fragments of eight columns, from the `first`.
  template <int kCount>
  static MPK_INLINE void load_query(int lane, u32* to, int block, Local<Query> query, int first) {
    const Query* own = query.data + real_row(block * 8 + lane / 4) * S::kQueryPitch + first * 8;
    MPK_UNROLL for (int at = 0; at < kCount; at += kKeysPerHalf) {
      load_matching<kKeysPerHalf>(to + at, own + at * 8 + lane % 4 * 2 * kKeysPerHalf);
    }
  }

  // The loaded copy of a new slot is replaced, never multiplied by zero: it may hold anything.
  template <class T, int kSize, int kCount = kWarpSlots, class PatchT, class TileT>
  static MPK_INLINE void apply(int lane, PatchT patch, TileT tile, int row, int first_slot) {
    if constexpr (!kSame<PatchT, NoPatch>) {
      const int slot = first_slot + lane % kCount;
      u32 pending = __ballot_sync(~0u, slot < S::kSlots && patch.is_new(slot)) & ~0u >> (32 - kCount);
      MPK_ROLLED for (; pending; pending &= pending - 1) {
        const int at = __ffs(pending) - 1;
        // All are read before any is stored, or each load would wait for the store before it.
        T fresh[ceil_div(kSize, 32)];
        MPK_UNROLL for (int first = 0; first < kSize; first += 32) {
          fresh[first / 32] = narrow<T>(patch.value(first_slot + at, min(first + lane, kSize - 1)));
        }
        MPK_UNROLL for (int first = 0; first < kSize; first += 32) {
          if (kSize % 32 == 0 || first + lane < kSize)
            *ptx::shared_pointer<T>(tile.address(row + at, lane, first)) = fresh[first / 32];
        }
      }
    }
  }

  // 16 slots by the kth 16 features. `words` keeps what was loaded for the next k, if it has that too.
  static MPK_INLINE Fragment<Query> key_fragment(int lane, u32 (&words)[4], Keys keys, int row, int k) {
    if (k % kKeysPerHalf == 0) {
      const u32 column = lane / 16 * Keys::kChunk;
      keys.template load_matrices<false>(words, row, lane % 16, column, 16 * k);
    }
    const auto key = [&](int half, int at) {
      return decode_pair<typename S::KeyCode, Query>(words[at / kKeysPerHalf % 2 * 2 + half],
                                                     at % kKeysPerHalf);
    };
    return {{key(0, 2 * k), key(1, 2 * k), key(0, 2 * k + 1), key(1, 2 * k + 1)}};
  }

  // Likewise the vth 16 features by 16 slots.
  template <class X>
  static MPK_INLINE Fragment<X> value_fragment(int lane, u32 (&words)[4], Values values, int row, int v) {
    if (v % kValuesPerHalf == 0) {
      const u32 slot = lane % 8 + lane / 16 * 8, column = lane / 8 % 2 * Values::kChunk;
      values.template load_matrices<true>(words, row, slot, column, 16 * v);
    }
    const auto value = [&](int half, int at) {
      return decode_pair<typename S::ValueCode, X>(words[half * 2 + at / kValuesPerHalf % 2],
                                                   at % kValuesPerHalf);
    };
    return {{value(0, 2 * v), value(0, 2 * v + 1), value(1, 2 * v), value(1, 2 * v + 1)}};
  }

  template <class Routine, bool kIsHeld = kHoldsQuery, bool kUnrolls = kIsHeld>
  static MPK_INLINE void find_logits(int lane, float (&logits)[4], const Rows& rows, int block,
                                     Local<Query> query, Keys keys, int row) {
    if constexpr (kSame<Query, float>) {
      find_float_logits<Routine>(lane, logits, query.data + real_row(block * 8 + lane / 4) * S::kQueryPitch,
                                 keys, row);
    } else {
      float odd[4] = {};
      u32 words[4], loaded[2];
#pragma unroll(kUnrolls ? kKeyBlocks : 2 * kKeysPerHalf)
      for (int k = 0; k < kKeyBlocks; ++k) {
        if constexpr (!kIsHeld) load_query<2>(lane, loaded, block, query, 2 * k);
        const u32* own = kIsHeld ? rows.query + 2 * k : loaded;
        const auto [a, b, c, d] = key_fragment(lane, words, keys, row, k).words;
        ptx::mma<Query>(k % 2 ? odd : logits, a, b, c, d, own[0], own[1]);
      }
      MPK_UNROLL for (int at = 0; at < 4; ++at) logits[at] += odd[at];
    }
  }

  // A sum's order is free, so each lane takes a run of neighbouring features.
  template <class Routine>
  static MPK_INLINE void find_float_logits(int lane, float (&logits)[4], const float* query, Keys keys,
                                           int row) {
    constexpr int kRun = Keys::kChunk < 4 ? Keys::kChunk : 4, kWhole = S::kKeySize / (4 * kRun) * 4 * kRun;
    const auto add = [&](int first, int step, bool is_real) {
      const auto own = load_plain<Pack<float, kRun>>(reinterpret_cast<const char*>(query + first + step));
      const auto upper = keys.template get<kRun>(row + lane / 4, first, step);
      const auto lower = keys.template get<kRun>(row + lane / 4 + 8, first, step);
      const auto key = [&](auto stored) { return is_real ? Routine::decode_key(stored, 0) : 0.f; };
      MPK_UNROLL for (int at = 0; at < kRun; at += 2) {
        multiply_floats<kHasOneTerm<typename S::KeyCode>>(
            logits, {key(upper[at]), key(lower[at]), key(upper[at + 1]), key(lower[at + 1])},
            is_real ? own[at] : 0.f, is_real ? own[at + 1] : 0.f);
      }
    };
#pragma unroll(!ptx::kIsHopperOrLater ? 1 : kIsWide ? 2 : 4)
    for (int k = 0; k < kWhole; k += 4 * kRun) add(lane % 4 * kRun, k, true);
    if constexpr (kWhole < S::kKeySize) {
      const int first = kWhole + lane % 4 * kRun;
      add(min(first, S::kKeySize - kRun), 0, first < S::kKeySize);
    }
  }

  // Turns logits into weights, and moves what the rows hold to their new top scores.
  template <int kCount, class Score, class WeightOf, class ShareOf>
  static MPK_INLINE void weigh(int lane, float (&held)[kCount][4], Rows& rows, int block, int first_slot,
                               Score score, WeightOf weight_of, ShareOf share_of) {
    MPK_UNROLL for (int side = 0; side < 2; ++side) {
      const int m = real_row(row_of(lane, block, side));
      weigh_row(
          lane, held, rows, side, first_slot, [&](int s, float logit) { return score(m, s, logit); },
          [&](int s) { return weight_of(m, s); }, [&](int s) { return share_of(m, s); });
    }
  }

  template <int kCount, class Score, class WeightOf, class ShareOf>
  static MPK_INLINE void weigh_row(int lane, float (&held)[kCount][4], Rows& rows, int side, int first_slot,
                                   Score score, WeightOf weight_of, ShareOf share_of) {
    float scores[2 * kCount], weights[2 * kCount], shares[2 * kCount], top = rows.top[side];
    MPK_UNROLL for (int at = 0; at < 2 * kCount; ++at) {
      const int slot = first_slot + at * 8 + lane / 4;
      const bool is_real = S::kSlots % S::kTileSlots == 0 || slot < S::kSlots;
      scores[at] = is_real ? score(slot, held[at / 2][at % 2 * 2 + side]) : minus_infinity();
      weights[at] = is_real ? weight_of(slot) : 0.f;
      shares[at] = is_real ? share_of(slot) : 1.f;
      top = op_max(top, scores[at]);
    }
    MPK_UNROLL for (int distance = 4; distance < 32; distance *= 2) top =
        op_max(top, ptx::shuffle_xor(top, distance));
    const float factor = rescale(rows.top[side], top);
    rows.top[side] = top;
    rows.sum[side] *= factor;
    MPK_UNROLL for (int at = 0; at < 2 * kValueBlocks; ++at) rows.out[at / 2][at % 2 * 2 + side] *= factor;
    MPK_UNROLL for (int at = 0; at < 2 * kCount; ++at) {
      const float power = rescale(scores[at], top);
      rows.sum[side] += power * shares[at];
      held[at / 2][at % 2 * 2 + side] = power * weights[at];
    }
  }

  template <class Routine>
  static MPK_INLINE void add_values(int lane, Rows& rows, const float (&weights)[4], Values values, int row) {
    if constexpr (kSame<Weight, float> && !kHoldsTerms) {
      MPK_UNROLL for (int half = 0; half < 2; ++half) {
#pragma unroll(kIsWide ? 1 : 2)
        for (int slot = 0; slot < 8; ++slot) {
          const float even = __shfl_sync(~0u, weights[2 * half], slot * 4 + lane % 4);
          const float odd = __shfl_sync(~0u, weights[2 * half + 1], slot * 4 + lane % 4);
          MPK_UNROLL for (int v = 0; v * 8 < S::kValueSize; ++v) {
            const int column = min(lane / 4, S::kValueSize - 1 - v * 8);
            const float value =
                Routine::decode_value(values.template get<1>(row + half * 8 + slot, column, v * 8)[0], 0);
            float* out = rows.out[v / 2] + v % 2 * 2;
            out[0] = fmaf(even, value, out[0]), out[1] = fmaf(odd, value, out[1]);
          }
        }
      }
    } else if constexpr (kSame<Weight, float> && !kSplitsWeights) {
      add_float_values<Routine>(lane, rows, weights, values, row);
    } else {
      using Narrow = typename NarrowTerm<Weight>::Type;
      constexpr int kTerms = kSplitsWeights ? 3 : 1;
      float left[4] = {weights[0], weights[1], weights[2], weights[3]};
      u32 low[kTerms], high[kTerms];
      MPK_UNROLL for (int term = 0; term < kTerms; ++term) {
        Pack<Narrow, 4> narrowed;
        MPK_UNROLL for (int at = 0; at < 4; ++at) narrowed.set(at, left[at]);
        MPK_UNROLL for (int at = 0; at < 4; ++at) left[at] -= narrowed[at];
        low[term] = ptx::transpose_matrix(narrowed.words[0]);
        high[term] = ptx::transpose_matrix(narrowed.words[1]);
      }
      u32 words[4];
      MPK_UNROLL for (int v = 0; v < kValueBlocks; ++v) {
        const auto [a, b, c, d] = value_fragment<Narrow>(lane, words, values, row, v).words;
        MPK_UNROLL for (int term = 0; term < kTerms; ++term)
            ptx::mma<Narrow>(rows.out[v], a, b, c, d, low[term], high[term]);
      }
    }
  }

  // Of each eight slots, a lane takes `lane % 4 * 2` and the next, with their weights for row `lane / 4`.
  template <class Routine>
  static MPK_INLINE void add_float_values(int lane, Rows& rows, const float (&weights)[4], Values values,
                                          int row) {
#pragma unroll(kIsWide || !ptx::kIsHopperOrLater ? 1 : 2)
    for (int half = 0; half < 2; ++half) {
      if constexpr (!ptx::kIsHopperOrLater) lane = lane_id();  // anew, or registers would hold the addresses
      const auto weight = [&](int next) -> Terms {
        const int holder = (lane % 4 * 2 + next) * 4 + lane / 8;
        const float even = __shfl_sync(~0u, half ? weights[2] : weights[0], holder);
        const float odd = __shfl_sync(~0u, half ? weights[3] : weights[1], holder);
        return lane / 4 % 2 ? odd : even;
      };
      const auto value = [&](int next, int first) {
        if (first >= S::kValueSize) return 0.f;
        const int slot = row + half * 8 + lane % 4 * 2 + next,
                  column = min(lane / 4, S::kValueSize - 1 - first);
        return Routine::decode_value(values.template get<1>(slot, column, first)[0], 0);
      };
      const Terms first = weight(0), second = weight(1);
      MPK_UNROLL for (int v = 0; v < kValueBlocks; ++v) {
        multiply_floats<kHasOneTerm<typename S::ValueCode>>(
            rows.out[v], {value(0, 16 * v), value(0, 16 * v + 8), value(1, 16 * v), value(1, 16 * v + 8)},
            first, second);
      }
    }
  }

  static MPK_INLINE void total_shares(Rows& rows) {
    MPK_UNROLL for (int distance = 4; distance < 32; distance *= 2) {
      MPK_UNROLL for (float& sum : rows.sum) sum += ptx::shuffle_xor(sum, distance);
    }
  }

  // Writes this warp's part, scaled to the block's top score, so that the parts simply add up.
  static MPK_INLINE void store_part(int lane, int warp, Rows& rows, int block, Local<float> parts,
                                    Local<float> tops) {
    // Both sides first, so that their latencies overlap.
    float highest[2], factors[2];
    MPK_UNROLL for (int side = 0; side < 2; ++side) {
      highest[side] = total<kWarps, kAllRows, Max>(tops, real_row(row_of(lane, block, side)));
      factors[side] = rescale(rows.top[side], highest[side]);
    }
    total_shares(rows);
    MPK_UNROLL for (int side = 0; side < 2; ++side) {
      const int m = row_of(lane, block, side);
      const float top = highest[side], factor = factors[side], sum = rows.sum[side];
      if (m >= S::kRows) continue;
      float* part = parts.data + (warp * kAllRows + m) * S::kPitch;
      MPK_UNROLL for (int v = 0; v * 8 < S::kValueSize; ++v) {
        const int column = column_of(lane, v);
        if (S::kValueSize % 8 == 0 || column < S::kValueSize)
          part[column] = rows.out[v / 2][v % 2 * 2 + side] * factor;
      }
      if (lane < 4) part[S::kTop] = warp == 0 ? top : 0.f, part[S::kSum] = sum * factor;
    }
  }

  template <int kLanes>
  static MPK_INLINE void merge_columns(Worker& w, int task, int helpers, int m, int column,
                                       Local<float> parts, Local<float> tops, Mailbox<float> exchange) {
    constexpr int kHelpers = S::kSplits - 1;
    Pack<float, kLanes, true> values[kHelpers];
    Pack<float, 2, true> totals[kHelpers];
    const int own = task * kPartSize + m * S::kPitch;
    const char *own_values = exchange.address(own + column), *own_totals = exchange.address(own + S::kTop);
    w.wait_while([&] {
      MPK_UNROLL for (int helper = 0; helper < kHelpers; ++helper) {
        if (helper >= helpers) continue;
        const int back = (helper + 1) * kPartSize * Pack<float, 1, true>::kCellBytes;
        ptx::load_relaxed<4 * kLanes>(values[helper].words, own_values - back);
        ptx::load_relaxed<8>(totals[helper].words, own_totals - back);
      }
      bool missing = false;
      MPK_UNROLL for (int helper = 0; helper < kHelpers; ++helper) {
        missing |= values[helper].has_unwritten() | totals[helper].has_unwritten();
      }
      return missing;
    });
    const float own_top = total<kWarps, S::kRows, Max>(tops, m);
    float top = own_top;
    MPK_UNROLL for (int helper = 0; helper < kHelpers; ++helper) {
      if (helper < helpers) top = op_max(top, totals[helper][0]);
    }
    const auto add_up = [&](int at, auto of_helper) {
      float sum = total<kWarps, kPartSize, Add>(parts, at) * rescale(own_top, top);
      MPK_UNROLL for (int helper = 0; helper < kHelpers; ++helper) {
        if (helper < helpers) sum = fmaf(of_helper(helper), rescale(totals[helper][0], top), sum);
      }
      MPK_UNROLL for (int warp = 0; warp < kWarps; ++warp) parts.data[warp * kPartSize + at] =
          warp == 0 ? sum : 0.f;
    };
    MPK_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      add_up(m * S::kPitch + column + lane, [&](int helper) { return values[helper][lane]; });
    }
    if (column == 0) {
      add_up(m * S::kPitch + S::kSum, [&](int helper) { return totals[helper][1]; });
      parts.data[m * S::kPitch + S::kTop] = top;
    }
  }
};

}  // namespace mpk
