// Attention over a cache, a tile of slots at a time, with a running softmax.
#pragma once

#include "attention_shape.h"
#include "cpu/simd.h"

namespace mpk {

template <class S>
struct Attention : S {
  using Keys = Simd<typename S::Key>;
  using Values = Simd<typename S::Value>;
  static constexpr int kPartSize = S::kRows * S::kPitch;

  template <class Routine, class Score, class WeightOf, class ShareOf, class KeyPatch, class ValuePatch>
  static void attend(Worker& w, Addresses addresses, int task, int member, TileRange mine,
                     Local<typename S::Query> query, Score score, WeightOf weight_of, ShareOf share_of,
                     KeyPatch key_patch, ValuePatch value_patch, Local<float> sums, Local<float>) {
    query.data += member * S::kRows * S::kQueryPitch, sums.data += member * kPartSize;
    const auto keys = Routine::keys(w, addresses, task);
    const auto add_logits = logit_adder<Routine, S::kKeySize>(w, member, query.data, keys, key_patch);
    sum_values<Routine>(w, addresses, task, member, mine, add_logits, score, weight_of, share_of, value_patch,
                        sums);
  }

  // Helpers post their sums and leave; the leader adds them to its own. Says whether the task goes on.
  static bool merge(Worker& w, int task, TileRange mine, Local<float> sums, Local<float>,
                    Mailbox<float> exchange) {
    if (S::rank(task) > 0) {
      for (int at = 0; at < kPartSize; ++at) {
        auto posted = pack_for<1>(exchange);
        posted.set(0, sums.data[at]);
        store(exchange, task * kPartSize + at, posted);
      }
      return false;
    }
    for (int helper = 1; helper < mine.stride; ++helper) {
      for (int m = 0; m < S::kRows; ++m) {
        const auto posted = [&](int at) {
          return load<1>(w, exchange, (task - helper) * kPartSize + m * S::kPitch + at)[0];
        };
        float* row = sums.data + m * S::kPitch;
        const float factor = raise_top(row, posted(S::kTop));
        for (int v = 0; v < S::kValueSize; ++v) row[v] += posted(v) * factor;
        row[S::kSum] += posted(S::kSum) * factor;
      }
    }
    return true;
  }

 protected:
  // A function that adds one slot's products with kSize features of the query to each row's logit.
  template <class Routine, int kSize, class Address, class PatchT>
  static auto logit_adder(Worker& w, int member, const typename S::Query* narrow, Address address,
                          PatchT patch) {
    struct {
      float rows[S::kRows][kSize];
    } query;
    for (int m = 0; m < S::kRows; ++m) {
      for (int k = 0; k < kSize; ++k) query.rows[m][k] = widen(narrow[m * S::kQueryPitch + k]);
    }
    return [=, &w](int slot, float* logits) {
      typename Keys::Floats key[kSize / Keys::kLanes];
      read<typename S::Key, S::kKeysAreSlotsLast>(w, key, member, slot, address, patch,
                                                  [](auto raw) { return Routine::decode_key(raw, 0); });
      for (int m = 0; m < S::kRows; ++m) {
        typename Keys::Floats products = {};
        for (int k = 0; k < kSize; k += Keys::kLanes)
          products += key[k / Keys::kLanes] * Keys::of(query.rows[m] + k);
        logits[m] += Keys::sum(products);
      }
    };
  }

  template <class Routine, class AddLogits, class Score, class WeightOf, class ShareOf, class ValuePatch>
  static MPK_INLINE void sum_values(Worker& w, Addresses addresses, int task, int member, TileRange mine,
                                    const AddLogits& add_logits, Score score, WeightOf weight_of,
                                    ShareOf share_of, ValuePatch value_patch, Local<float> sums) {
    const auto value_address = Routine::values(w, addresses, task);
    memset(sums.data, 0, kPartSize * sizeof(float));
    for (int m = 0; m < S::kRows; ++m) sums.data[m * S::kPitch + S::kTop] = minus_infinity();
    for (int tile = mine.first; tile < mine.end; tile += mine.stride) {
      const int first = S::first_slot(mine, tile), end = op_min(first + S::kTileSlots, S::kSlots);
      for (int slot = first; slot < end; ++slot) {
        float logits[S::kRows] = {};
        add_logits(slot, logits);
        typename Values::Floats value[S::kValueSize / Values::kLanes];
        read<typename S::Value, S::kValuesAreSlotsLast>(
            w, value, member, slot, value_address, value_patch,
            [](auto raw) { return Routine::decode_value(raw, 0); });
        for (int m = 0; m < S::kRows; ++m) {
          float* row = sums.data + m * S::kPitch;
          const float power = raise_top(row, score(m, slot, logits[m]));
          const float weight = power * weight_of(m, slot);
          row[S::kSum] += power * share_of(m, slot);
          for (int v = 0; v < S::kValueSize; v += Values::kLanes) {
            const auto total = Values::of(row + v) + value[v / Values::kLanes] * weight;
            memcpy(row + v, &total, sizeof total);
          }
        }
      }
    }
  }

 private:
  // Moves a row's sums to a top score of at least `score`, and returns that score's weight.
  static MPK_INLINE float raise_top(float* row, float score) {
    if (!(score <= row[S::kTop])) {
      const float top = op_max(score, row[S::kTop]), factor = rescale(row[S::kTop], top);
      for (int at = 0; at < S::kPitch; ++at) row[at] *= factor;
      row[S::kTop] = top;
    }
    return rescale(score, row[S::kTop]);
  }

  template <class T, bool kIsSlotsLast, class Floats, int kChunks, class Address, class PatchT, class Decode>
  static MPK_INLINE void read(Worker& w, Floats (&to)[kChunks], int member, int slot, Address address,
                              PatchT patch, Decode decode) {
    constexpr int kLanes = Simd<T>::kLanes;
    const auto gather = [&](auto element) {
      T own[kChunks * kLanes];
      for (int at = 0; at < kChunks * kLanes; ++at) own[at] = element(at);
      for (int chunk = 0; chunk < kChunks; ++chunk)
        to[chunk] = Simd<T>::decoded(own + chunk * kLanes, decode);
    };
    if constexpr (!kSame<PatchT, NoPatch>) {
      if (patch.is_new(slot)) return gather([&](int at) { return narrow<T>(patch.value(slot, at)); });
    }
    if constexpr (kIsSlotsLast) return gather([&](int at) { return *address(w, member, slot, at); });
    for (int chunk = 0; chunk < kChunks; ++chunk)
      to[chunk] = Simd<T>::decoded(address(w, member, slot, chunk * kLanes), decode);
  }
};

// One thread needs no slices.
template <class S>
struct SlicedAttention : Attention<S> {
  using Whole = Attention<S>;

  template <class Routine, class Score, class WeightOf, class ShareOf, class KeyPatch, class ValuePatch,
            class RestPatch>
  static void attend(Worker& w, Addresses addresses, int task, int, TileRange mine,
                     Local<typename S::Query> query, Score score, WeightOf weight_of, ShareOf share_of,
                     KeyPatch key_patch, ValuePatch value_patch, Local<float> sums, RestPatch rest_patch) {
    const auto sum_by = [&](const auto& add_logits) {
      Whole::template sum_values<Routine>(w, addresses, task, 0, mine, add_logits, score, weight_of, share_of,
                                          value_patch, sums);
    };
    const auto keys = Routine::keys(w, addresses, task);
    const auto first = Whole::template logit_adder<Routine, S::kKeySize>(w, 0, query.data, keys, key_patch);
    if constexpr (S::kRestSize == 0) {
      sum_by(first);
    } else {
      const auto rests = Routine::rests(w, addresses, task);
      const auto rest = Whole::template logit_adder<Routine, S::kRestSize>(w, 0, query.data + S::kRestAt,
                                                                           rests, rest_patch);
      sum_by([&](int slot, float* logits) { first(slot, logits), rest(slot, logits); });
    }
  }
};

}  // namespace mpk
