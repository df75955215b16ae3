// Attention over tiles of query rows, which share one read of each tile of the cache.
//
// The loaders produce a piece's tiles, each for all heads of its pass in turn. The compute warps consume them
// with no barrier between them: each has up to 16 rows of one head, and takes only its own team's tiles.
#pragma once

#include "cuda/head_attention.h"
#include "tiled_attention_shape.h"

namespace mpk {

template <class S>
struct TiledAttention : Attention<S> {
  using Dealt = typename S::Dealt;
  using Piece = typename Dealt::Piece;
  using Whole = Attention<S>;
  using Keys = typename Whole::Keys;
  using Values = typename Whole::Values;
  using Query = typename S::Query;
  using Rows = typename Whole::Rows;

  template <class Routine>
  static MPK_INLINE void stream(Worker& w, Addresses addresses, int task) {
    const auto crews = Routine::tables(w, addresses, task).crews;
    const auto stretch = S::template look_up<Routine>(w, addresses, task);
    const auto keys_of = Routine::keys(w, addresses, task);
    const auto values_of = Routine::values(w, addresses, task);
    Routine::await_streams(w, addresses, task);
    Dealt::pieces_of(w, stretch, crews, [&](Piece piece) {
      MPK_ROLLED for (int tile = piece.first; tile < piece.end; ++tile) {
        const int count = S::kSlots % S::kTileSlots == 0 ? S::kTileSlots : S::kSlots - tile * S::kTileSlots;
        MPK_ROLLED for (int head = 0; head < piece.crew.heads; ++head) {
          const auto keys = keys_of(w, piece.member_of(head), tile);
          const auto values = values_of(w, piece.member_of(head), tile);
          ring::produce(w, [&](char* data) {
            const u32 loader = thread_id() - kThreads;
            Keys{data}.fill(loader, count, [&](int slot, int k) { return keys(w, slot, k); });
            Values{data + Keys::kBytes}.fill(loader, count,
                                             [&](int slot, int v) { return values(w, slot, v); });
          });
        }
      }
    });
  }

  // `queries` has room for each warp's rows.
  template <class Routine>
  static MPK_INLINE void attend(Worker& w, Addresses addresses, int task, typename Dealt::Stretch stretch,
                                Local<Query> queries) {
    Dealt::pieces_of(w, stretch, Routine::tables(w, addresses, task).crews, [&](Piece piece) {
      if (Whole::kRowBlocks == 1 || piece.crew.warp_rows() == Dealt::kBlockRows)
        return attend_to<Routine, 1>(w, addresses, task, piece, queries);
      attend_to<Routine, Whole::kRowBlocks>(w, addresses, task, piece, queries);
    });
  }

 private:
  static constexpr int kSteps = Whole::kSteps;

  // With kBlocks blocks of eight rows in each warp.
  template <class Routine, int kBlocks>
  static MPK_INLINE void attend_to(Worker& w, Addresses addresses, int task, Piece piece,
                                   Local<Query> query) {
    const auto& crew = piece.crew;
    const int lane = lane_id(), warp = warp_id(), team = warp / crew.warps, member = piece.member_of(team);
    const int first_row = (warp & crew.warps - 1) * kBlocks * Dealt::kBlockRows;
    const auto own_row = [&](int row) { return max(min(first_row + row, crew.rows - 1), 0); };
    query.data += warp * S::kRows * S::kQueryPitch;
    const auto query_of = Routine::queries(w, addresses, task);
    send_for<kBlocks>(lane, query, [&](int row, int k) { return query_of(w, member, own_row(row), k); });
    const auto functions_of = Routine::functions(w, addresses, task);
    const auto of_row = [&](int block, int side) {
      return functions_of(w, member, own_row(Whole::row_of(lane, block, side)));
    };
    const decltype(of_row(0, 0)) functions[] = {of_row(0, 0), of_row(0, 1), of_row(kBlocks - 1, 0),
                                                of_row(kBlocks - 1, 1)};
    ptx::wait_for_copies();
    __syncwarp();

    Rows blocks[kBlocks] = {};
    MPK_UNROLL for (int block = 0; block < kBlocks; ++block) Whole::begin(lane, blocks[block], block, query);
    const int count = (piece.end - piece.first) * crew.heads, last_team = crew.teams() - 1;
    const int own_team = first_row < crew.rows ? team : -1, head_bits = __ffs(crew.heads) - 1;
    MPK_ROLLED for (int number = 0; number < count; ++number) {
      ring::consume(w, [&](char* data) {
        if ((number & last_team) != own_team) return;
        const int first_slot = (piece.first + (number >> head_bits)) * S::kTileSlots;
        MPK_ROLLED for (int row = 0; row < S::kTileSlots; row += Whole::kWarpSlots)
            visit<Routine>(w, blocks, functions, query, data, row, first_slot + row);
      });
    }
    if (own_team < 0) return;
    float* const parts =
        Routine::parts(w, addresses, task).data + crew.part_of(piece.pass, task, warp_id(), 0);
    MPK_UNROLL for (int block = 0; block < kBlocks; ++block)
        store(blocks[block], block, crew.rows - first_row, parts);
  }

  template <int kBlocks, class Address>
  static MPK_INLINE void send_for(int lane, Local<Query> query, Address address) {
    constexpr int kChunk = kChunkBytes / sizeof(Query), kRowChunks = S::kKeySize / kChunk;
    __syncwarp();  // the last piece's query is read no more
    MPK_ROLLED for (int at = lane; at < min(8 * kBlocks, S::kRows) * kRowChunks; at += 32) {
      const int row = at / kRowChunks, k = at % kRowChunks * kChunk;
      ptx::copy_async(ptx::shared_address(query.data + row * S::kQueryPitch + k), address(row, k), true);
    }
  }

  // Takes in a warp's worth of slots, from `row` of a tile on.
  template <class Routine, int kBlocks, class Functions>
  static MPK_INLINE void visit(Worker& w, Rows (&blocks)[kBlocks], const Functions (&functions)[4],
                               Local<Query> query, char* data, int row, int first_slot) {
    const int lane = lane_id();
    const Keys keys{data};
    const Values values{data + Keys::kBytes};
    float held[kBlocks][kSteps][4] = {};
    if constexpr (kBlocks == 1) {
      MPK_UNROLL for (int step = 0; step < kSteps; ++step) Whole::template find_logits<Routine>(
          lane, held[0][step], blocks[0], 0, query, keys, row + step * 16);
    } else {
      find_logits(lane, held, query, keys, row);
    }
    MPK_UNROLL for (int at = 0; at < 2 * kBlocks; ++at) {
      const Functions& own = functions[at];
      Whole::weigh_row(
          lane, held[at / 2], blocks[at / 2], at % 2, first_slot,
          [&](int s, float logit) { return own.score(w, s, logit); },
          [&](int s) { return own.weight_of(w, s); }, [&](int s) { return own.share_of(w, s); });
    }
    MPK_UNROLL for (int step = 0; step < kSteps; ++step) {
      if constexpr (kBlocks == 1) {
        Whole::template add_values<Routine>(lane, blocks[0], held[0][step], values, row + step * 16);
      } else {
        add_values(lane, blocks, held, step, values, row + step * 16);
      }
    }
  }

  // Two blocks of rows share each fragment of the cache, and its decoding.
  static MPK_INLINE void find_logits(int lane, float (&logits)[2][kSteps][4], Local<Query> query, Keys keys,
                                     int row) {
    u32 words[kSteps][4];
    MPK_UNROLL for (int k = 0; k < Whole::kKeyBlocks; ++k) {
      u32 own[2][2];
      MPK_UNROLL for (int block = 0; block < 2; ++block)
          Whole::template load_query<2>(lane, own[block], block, query, 2 * k);
      MPK_UNROLL for (int step = 0; step < kSteps; ++step) {
        const auto [a, b, c, d] = Whole::key_fragment(lane, words[step], keys, row + step * 16, k).words;
        MPK_UNROLL for (int block = 0; block < 2; ++block)
            ptx::mma<Query>(logits[block][step], a, b, c, d, own[block][0], own[block][1]);
      }
    }
  }

  static MPK_INLINE void add_values(int lane, Rows (&blocks)[2], const float (&weights)[2][kSteps][4],
                                    int step, Values values, int row) {
    using Weight = typename S::Weight;
    u32 words[4], own[2][2];
    MPK_UNROLL for (int at = 0; at < 4; ++at) {
      const float* two = weights[at / 2][step] + at % 2 * 2;
      own[at / 2][at % 2] = ptx::transpose_matrix(ptx::narrow_pair<Weight>({two[0], two[1]}));
    }
    MPK_UNROLL for (int v = 0; v < Whole::kValueBlocks; ++v) {
      const auto [a, b, c, d] = Whole::template value_fragment<Weight>(lane, words, values, row, v).words;
      MPK_UNROLL for (int block = 0; block < 2; ++block)
          ptx::mma<Weight>(blocks[block].out[v], a, b, c, d, own[block][0], own[block][1]);
    }
  }

  static MPK_INLINE void store(Rows& rows, int block, int count, float* parts) {
    const int lane = lane_id();
    Whole::total_shares(rows);
    MPK_UNROLL for (int side = 0; side < 2; ++side) {
      const int m = Whole::row_of(lane, block, side);
      if (m >= count) continue;
      float* const part = parts + m * Dealt::kPartPitch;
      MPK_UNROLL for (int v = 0; v * 8 < S::kValueSize; ++v) part[Whole::column_of(lane, v)] =
          rows.out[v / 2][v % 2 * 2 + side];
      if (lane < 4) part[S::kTop] = rows.top[side], part[S::kSum] = rows.sum[side];
    }
  }
};

}  // namespace mpk
