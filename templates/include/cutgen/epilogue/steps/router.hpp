// Chooses each row's experts from its logits, and stores their ids and weights, best first.
#pragma once

#include <cutgen/epilogue/row_steps.hpp>
#ifdef __CUDACC__
#include <cutgen/epilogue/row_fragment.cuh>
#endif

namespace cutgen::step {

enum class Scoring { softmax, sigmoid };

// A bias is added to the scores only to choose. The experts are `Groups` equal groups, of which `Kept` may be chosen
// from.
template <Scoring How, int TopK, bool kRenormalises, bool kHasBias, int Groups, int Kept, Type Id>
struct Router : RowStep {
  static constexpr bool kNeedsWholeRows = true, kKeepsOut = false;
  static constexpr int kMostExperts = kWidestWholeRow;

  struct Params {
    cutgen_tensor ids, weights, bias, scale;
  };

  template <class Arguments> static Params bind(RowBinder& binder, Arguments const& args) {
    constexpr int kFewest = Groups * max(ceil_div(TopK, Kept), kHasBias && Groups > 1 ? 2 : 1);
    long long const n = binder.n;
    binder.planner.require(n >= kFewest && n <= kMostExperts, "this router takes from %d to %d experts, and N is %lld",
                           kFewest, kMostExperts, n);
    binder.planner.require(n % Groups == 0, "N is %lld, and that many experts do not make %d equal groups", n, Groups);
    binder.unstored = n;
    Params params{binder.output("topk_ids", binder.for_each_row(args.topk_ids, Id, TopK)),
                  binder.output("topk_weights", binder.for_each_row(args.topk_weights, Type::fp32, TopK))};
    if constexpr (kHasBias)
      params.bias = binder.input("router_bias", View::of(args.in_router_bias, Type::fp32, 1, n, binder.batch));
    params.scale = binder.scalar("routed_scale", args.in_routed_scale);
    return params;
  }

#ifdef __CUDACC__
  template <class Fragment> struct State : RowStep::Stateless {
    static constexpr int kSize = Fragment::kSize;
    float biases[kHasBias ? kSize : 1], scale;

    CUTGEN_DEVICE void begin(Params const& params, RowPlace const&) { scale = load<Type::fp32>(params.scale, 0, 0, 0); }

    CUTGEN_DEVICE void read_span(Params const& params, RowPlace const& place, Fragment const& row) {
#pragma unroll
      for (int i = 0; i < kSize * kHasBias; ++i)
        biases[i] = row.valid(i) ? *address<Type::fp32>(params.bias, 0, row.offset(i), place.batch) : 0.0f;
    }

    // A key is 0 for an expert that cannot be chosen, and becomes its rank, from 1, once it is. Any other is far
    // larger.
    CUTGEN_DEVICE void apply(Params const& params, RowPlace const& place, Fragment& row) const {
      uint32_t keys[kSize];
      // Without a bias the logits are in the scores' order, and still differ where the scores saturate.
      if constexpr (!kHasBias) each([&](int i) { keys[i] = key_of(row.values[i]); });
      to_scores(row);
      if constexpr (kHasBias) each([&](int i) { keys[i] = key_of(row.values[i] + biases[i]); });
      each([&](int i) { keys[i] = row.valid(i) ? keys[i] : 0; });
      if constexpr (Kept < Groups) drop_groups(row, keys);
#pragma unroll 1
      for (int rank = 1; rank <= TopK; ++rank) {
        int const chosen = Winner::of(row, [&](int i) { return keys[i]; }).offset;
        each([&](int i) { keys[i] = row.offset(i) == chosen ? rank : keys[i]; });
      }
      auto const is_chosen = [&](int i) { return keys[i] - 1 < TopK; };
      float factor = scale;
      if constexpr (kRenormalises) {
        float sum = 0;
        each([&](int i) { sum += is_chosen(i) ? row.values[i] : 0.0f; });
        factor /= Fragment::sum(sum) + 1e-20f;
      }
      each([&](int i) {
        if (!place.exists || !is_chosen(i)) return;
        *address<Id>(params.ids, place.row, keys[i] - 1, place.batch) = row.offset(i);
        *address<Type::fp32>(params.weights, place.row, keys[i] - 1, place.batch) = row.values[i] * factor;
      });
    }

   private:
    template <class F> CUTGEN_DEVICE static void each(F body) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) body(i);
    }

    CUTGEN_DEVICE static void to_scores(Fragment& row) {
      if constexpr (How == Scoring::softmax) {
        float const inverse = 1 / exponentiate(row, value_of_key(Fragment::largest(key_of(mask_and_max(row)))));
        each([&](int i) { row.values[i] *= inverse; });
      } else {
        each([&](int i) { row.values[i] = op::sigmoid(row.values[i]); });
      }
    }

    // A group counts for its best expert, or with a bias for the sum of its best two.
    CUTGEN_DEVICE static void drop_groups(Fragment const& row, uint32_t (&keys)[kSize]) {
      uint32_t const size = row.cols / Groups;
      auto const is_within = [&](int i, int start) { return uint32_t(row.offset(i) - start) < size; };
      uint32_t of_group[kSize]{};
#pragma unroll(kSize <= 8 ? 4 : 1)
      for (int group = 0; group < Groups; ++group) {
        uint32_t best = 0, second = 0;
        each([&](int i) {
          uint32_t const key = is_within(i, group * size) ? keys[i] : 0;
          second = max(second, min(best, key)), best = max(best, key);
        });
        uint32_t key;
        if constexpr (kHasBias) {
          Winner const top = Winner{best, row.own}.among<Fragment>();
          key = key_of(value_of_key(top.key) + value_of_key(Fragment::largest(top.offset == row.own ? second : best)));
        } else {
          key = Fragment::largest(best);
        }
        each([&](int i) { of_group[i] = is_within(i, group * size) ? key : of_group[i]; });
      }
#pragma unroll 1
      for (int kept = 0; kept < Kept; ++kept) {
        int const start = Winner::of(row, [&](int i) { return of_group[i]; }).offset;
        each([&](int i) { of_group[i] = is_within(i, start) ? 0 : of_group[i]; });
      }
      each([&](int i) { keys[i] = of_group[i] ? 0 : keys[i]; });
    }
  };
#endif
};

}  // namespace cutgen::step
