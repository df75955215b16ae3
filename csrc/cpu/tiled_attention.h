// Tiled attention. Only a GPU's plan has it, which a CPU runs to test it, so this plays each warp in turn.
#pragma once

#include "cpu/attention.h"
#include "tiled_attention_shape.h"

namespace mpk {

template <class S>
struct TiledAttention : Attention<S> {
  using Dealt = typename S::Dealt;

  template <class Routine>
  static void attend(Worker& w, Addresses addresses, int task, typename Dealt::Stretch stretch,
                     Local<typename S::Query> query) {
    const auto crews = Routine::tables(w, addresses, task).crews;
    const auto query_of = Routine::queries(w, addresses, task);
    const auto functions_of = Routine::functions(w, addresses, task);
    float* const parts = Routine::parts(w, addresses, task).data;
    Dealt::pieces_of(w, stretch, crews, [&](typename Dealt::Piece piece) {
      const auto& crew = piece.crew;
      for (int warp = 0; warp < kWarps; ++warp) {
        const int team = warp / crew.warps, member = piece.member_of(team),
                  first_row = warp % crew.warps * crew.warp_rows();
        if (first_row >= crew.rows) continue;
        const auto own_row = [&](int m) { return op_min(first_row + m, crew.rows - 1); };
        const auto of_row = [&](int m) { return functions_of(w, member, own_row(m)); };
        for (int m = 0; m < S::kRows; ++m)
          memcpy(query.data + m * S::kQueryPitch, query_of(w, member, own_row(m), 0),
                 S::kKeySize * sizeof *query.data);
        float sums[S::kRows * S::kPitch];
        using Whole = Attention<S>;
        const auto keys = BySlot<Routine>::keys(w, addresses, task);
        Whole::template sum_values<BySlot<Routine>>(
            w, addresses, task, member, {piece.first + team / crew.heads, crew.turns(), piece.end},
            Whole::template logit_adder<Routine, S::kKeySize>(w, member, query.data, keys, NoPatch()),
            [&](int m, int s, float logit) { return of_row(m).score(w, s, logit); },
            [&](int m, int s) { return of_row(m).weight_of(w, s); },
            [&](int m, int s) { return of_row(m).share_of(w, s); }, NoPatch(), {sums});
        for (int m = 0; m < S::kRows; ++m)
          memcpy(parts + crew.part_of(piece.pass, task, warp, m), sums + m * S::kPitch,
                 S::kPitch * sizeof(float));
      }
    });
  }

 private:
  // The routine, with addresses by slot and not by tile.
  template <class Routine>
  struct BySlot : Routine {
    template <class OfTile>
    static auto by_slot(OfTile of_tile) {
      return [=](Worker& w, int member, int s, int at) {
        return of_tile(w, member, s / S::kTileSlots)(w, s % S::kTileSlots, at);
      };
    }
    static auto keys(Worker& w, Addresses addresses, int task) {
      return by_slot(Routine::keys(w, addresses, task));
    }
    static auto values(Worker& w, Addresses addresses, int task) {
      return by_slot(Routine::values(w, addresses, task));
    }
  };
};

}  // namespace mpk
