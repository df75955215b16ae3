// Attention over tiles of query rows: how a step's work is dealt out, on any back end.
//
// A crew is the rows that read the same slots. Its heads are taken a few at a time, in passes over its
// visible tiles. All crews' passes lie end to end, each as long as it should take, and each worker takes an
// equal stretch, wherever that cuts them:
//
//   crew    |0      |1                              |2  |
//   pass    |0      |0              |1              |0  |
//   worker  |0          |1          |2          |3      |
//
// What a worker has of one pass is a piece. Each of its warps leaves partial sums, which a later stage
// merges.
#pragma once

#include "attention_shape.h"

namespace mpk {

struct Tables {
  Mailbox<i32> deal, crews;
};

// P has the crews' sizes, and is all that both stages must agree on.
template <class P>
struct Deal {
  // A crew is a run of units, and is named by its first.
  static constexpr int kUnits = P::kUnits, kUnitRows = P::kUnitRows, kCrewRows = P::kCrewRows,
                       kHeads = P::kHeads;
  static constexpr int kTiles = P::kTiles, kPassCost = P::kPassCost;  // in tiles, of each head
  static constexpr int kBlockRows = 8, kWarpRows = P::kWarpRows;      // at most
  static constexpr int kPieces = P::kPieces, kUnitPasses = P::kUnitPasses;
  // A row of partial sums has the weighted values, the top score and the sum of shares.
  static constexpr int kValueSize = P::kValueSize, kPartPitch = kValueSize + 4;

  struct Crew {
    int unit, rows, first_tile, tiles, start;
    int cost;   // of one head's tile
    int warps;  // of a team, which share a tile and each have some of its rows
    int heads;  // of a pass, each with a team. Further teams take turns at their tiles

    // After a timeout its record may be junk, so whatever leads to an address is clamped.
    template <class Record>
    MPK_INLINE Crew(int unit, Record record)
        : unit(unit),
          rows(clamp<0, kCrewRows>(record[0] & (1 << P::kRowBits) - 1)),
          first_tile(clamp<0, kTiles>(record[1])),
          tiles(op_min(clamp<0, kTiles>(record[2]), kTiles - first_tile)),
          start(clamp<0, (1 << 30)>(record[3])),
          cost(clamp<1, P::kMostTileCost>(record[0] >> P::kRowBits)),
          warps(1) {
      MPK_UNROLL for (int fewer = 1; fewer < P::kWarps && fewer * kBlockRows < kCrewRows; fewer *= 2) {
        if (rows > fewer * kBlockRows) warps = 2 * fewer;
      }
      heads = op_min(teams(), kHeads & -kHeads);
    }

    // A warp takes two blocks only if it must: more teams would each leave partial sums.
    MPK_INLINE int warp_rows() const { return rows <= P::kWarps * kBlockRows ? kBlockRows : kWarpRows; }
    MPK_INLINE int teams() const { return P::kWarps / warps; }
    MPK_INLINE int turns() const { return teams() / heads; }
    MPK_INLINE int tile_cost() const { return heads * cost; }
    MPK_INLINE int pass_cost() const { return tile_cost() * (kPassCost + tiles); }
    // Where a pass's tiles begin.
    MPK_INLINE int begin_of(int pass) const { return start + pass * pass_cost() + tile_cost() * kPassCost; }

    // Where a warp's partial sums for a row lie.
    MPK_INLINE int part_of(int pass, int worker, int warp, int row) const {
      const int piece = op_min(unit * kUnitPasses + pass + worker, kPieces - 1);
      return ((piece * P::kWarps + warp) * kWarpRows + row) * kPartPitch;
    }
  };

  // The tiles from `first` to `end`, for each head of a pass.
  struct Piece {
    Crew crew;
    int pass, first, end;

    MPK_INLINE int member_of(int team) const {
      return crew.unit * kHeads + pass * crew.heads + (team & crew.heads - 1);
    }
  };

  static MPK_INLINE int quota_from(int stored) {
    return clamp<P::kLeastQuota, (1 << 30) / P::kWorkers>(stored);
  }

  // A worker's stretch, and the crew in which it begins.
  struct Stretch {
    int low, high;
    Crew first;
  };

  // `deal` has each worker's first unit and the quota, and `crews` each unit's record.
  static MPK_INLINE Stretch stretch_of(Worker& w, int worker, Tables tables) {
    const auto dealt = load<2>(w, tables.deal, 2 * worker);
    const int quota = quota_from(dealt[1]), unit = clamp<0, kUnits - 1>(dealt[0]);
    return {worker * quota, (worker + 1) * quota, Crew(unit, load<4>(w, tables.crews, 4 * unit))};
  }

  template <class Use>
  static MPK_INLINE void pieces_of(Worker& w, Stretch stretch, Mailbox<i32> crews, Use use) {
    const int low = stretch.low, high = stretch.high;
    MPK_ROLLED for (Crew crew = stretch.first;;) {
      int pass = op_max(low - crew.start, 0) / crew.pass_cost();
      MPK_ROLLED for (; crew.tiles > 0 && pass * crew.heads < kHeads; ++pass) {
        const int begin = crew.begin_of(pass);
        if (begin >= high) return;
        const auto tile_at = [&](int place) {
          return op_min(ceil_div(op_max(place - begin, 0), crew.tile_cost()), crew.tiles);
        };
        const Piece piece{crew, pass, crew.first_tile + tile_at(low), crew.first_tile + tile_at(high)};
        if (piece.first < piece.end) use(piece);
      }
      const int unit = crew.unit + op_max(ceil_div(crew.rows, kUnitRows), 1);
      if (unit >= kUnits) return;
      crew = Crew(unit, load<4>(w, crews, 4 * unit));
    }
  }

  // The partial sums of one row of one head: a part for each turn of each worker that had a piece.
  struct Parts {
    int first = 0, count = 0, turn_bits = 0, turn_pitch = 0;

    MPK_INLINE Parts(Worker& w, Mailbox<i32> deal, Mailbox<i32> crews, int unit, int head, int row) {
      const int quota = quota_from(load<1>(w, deal, 1)[0]);
      const Crew crew(unit, load<4>(w, crews, 4 * unit));
      if (crew.tiles == 0) return;
      const int pass = head / crew.heads, begin = crew.begin_of(pass);
      const int worker = begin / quota, last = (begin + (crew.tiles - 1) * crew.tile_cost()) / quota;
      const int warp = head % crew.heads * crew.warps + op_min(row / crew.warp_rows(), crew.warps - 1);
      first = crew.part_of(pass, worker, warp, row & crew.warp_rows() - 1);
      count = op_min(last - worker + 1, kPieces - first / kPieceSize) * crew.turns();
      turn_bits = op_population_count(crew.turns() - 1),
      turn_pitch = crew.heads * crew.warps * kWarpRows * kPartPitch;
    }

    MPK_INLINE int operator[](int part) const {
      return first + (part >> turn_bits) * kPieceSize + (part & (1 << turn_bits) - 1) * turn_pitch;
    }
  };

 private:
  static constexpr int kPieceSize = P::kWarps * kWarpRows * kPartPitch;
};

// To each warp it is attention of kRows rows.
template <class P>
struct TiledAttentionShape : AttentionShape<P> {
  using Dealt = Deal<P>;

  template <class Routine>
  static MPK_INLINE auto look_up(Worker& w, Addresses addresses, int task) {
    return Dealt::stretch_of(w, task, Routine::tables(w, addresses, task));
  }
};

// A task merges kRows rows, into sums[kRows, kPartPitch].
template <class P>
struct MergeShape : Deal<P> {
  static constexpr int kRows = P::kRows, kPitch = Deal<P>::kPartPitch;
};

// Where a row's partial sums were made.
struct Seat {
  int unit, head, row;
};

// What a row does with each slot. The functions hold whatever is the same for all slots.
template <class Score, class WeightOf, class ShareOf>
struct RowFunctions {
  Score score;
  WeightOf weight_of;
  ShareOf share_of;
};

template <class... Functions>
MPK_INLINE RowFunctions<Functions...> row_functions(Functions... functions) {
  return {functions...};
}

}  // namespace mpk
