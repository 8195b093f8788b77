// Plans a whole expert layer: sort, gather and multiply, multiply again, and add each token's rows. Plain C++.
#pragma once

#include <cutgen/grouped/plan.hpp>

namespace cutgen::grouped {

// `Given` is the type of the caller's tokens, and `Hidden` the one that the first product's results are rounded to.
// `Id` is that of the top-k ids.
template <class Spec, class DownSpec, class Config, Type Given, Type Hidden, Type Id, bool Maps> struct Layer {
  struct UpSpec : Spec {
    static constexpr Type kTypeOut = Hidden;
  };

  using Up = Product<UpSpec, Config, true>;
  using Down = Product<DownSpec, Config, false>;
  static constexpr bool kScaled = Up::kScaled;

  // Gives `factors` an FP8 A in the workspace, and returns the launch that fills it.
  static QuantiseParams quantised(Planner& planner, Factors& factors, View const& offsets, char const* name,
                                  cutgen_tensor const& static_scale) {
    View const from = factors.a;
    factors.a = reserve_rows(planner, Spec::kTypeA, from.rows, from.cols);
    if (Up::kScalesTokens) {
      factors.a_scale = reserve_rows(planner, Type::fp32, from.rows, token_scales<Up>({}, from).cols);
      factors.a_scale = token_scales<Up>(factors.a_scale.tensor(), from);
    } else {
      planner.require(static_scale.data || static_scale.value > 0, "%s must be positive, got %g", name,
                      static_scale.value);
    }
    return {from, factors.a, factors.a_scale, offsets, static_scale};
  }

  static SortParams sorting(Planner& planner, Call<Spec> const& call) {
    SortParams sort{View::of(call.topk_ids, Id, call.m, call.top_k, 1), {}, int(call.experts)};
    checked(planner, "topk_ids", sort.ids, {});
    if (Maps) {
      sort.expert_map = View::of(call.expert_map, Type::int32, call.all_experts, 1, 1);
      checked(planner, "expert_map", sort.expert_map, {});
    }
    sort.offsets = planner.reserve<int>(call.experts);
    sort.token_ids = planner.reserve<int>(call.m * call.top_k);
    sort.positions = planner.reserve<int>(call.m * call.top_k);
    return sort;
  }

  // Only the last launch writes `out`, so `out` may alias `a`.
  static void plan_products(Planner& planner, Call<Spec> const& call, Written const& written, CombineParams& combine) {
    int64_t const rows = call.m * call.top_k, width = call.n / Up::kHalves;
    SortParams const sort = sorting(planner, call);
    combine.positions = View::of({sort.positions, call.top_k, 1}, Type::int32, call.m, call.top_k, 1);
    Operands<UpSpec> up{};
    Operands<DownSpec> down{};
    up.offsets = down.offsets = View::of({sort.offsets, 1}, Type::int32, call.experts, 1, 1);
    up.token_ids = View::of({sort.token_ids, 1}, Type::int32, rows, 1, 1);
    up.out = reserve_rows(planner, Hidden, rows, width);
    down.out = combine.rows = reserve_rows(planner, Spec::kTypeOut, rows, call.k);

    auto const& b_down = call.down.arrays;
    Factors first = factors_of<Up>(call, Given, call.m);
    Factors second{
        up.out,
        {},
        {{b_down[0], b_down[1], b_down[2]}, width, call.k, call.experts, {"b_down", "b_down_scale", "b_down_zero"}}};
    View const last_offset = View::repeating(sort.offsets + call.experts - 1, Type::int32);
    QuantiseParams between{};
    if (kScaled) between = quantised(planner, second, last_offset, "hidden_scale", call.down.static_scale);
    check_tokens<Up>(planner, first, {});
    if (width) bind_epilogue(planner, call.first.inputs, call.n, call.experts, written, up);
    bind_epilogue(planner, call.down.inputs, call.k, call.experts, written, down);
    if (!planner.ok()) return;
    if (Given != Spec::kTypeA) {
      if (!first.a.is_whole_vectors(Layout::row_major)) first.a = stage(planner, first.a, Layout::row_major);
      plan_quantise(planner, quantised(planner, first, {}, "a_scale", call.first.static_scale), Config::kScaleA);
    }
    if (width) bind_product<Up>(planner, first, up);
    bind_product<Down>(planner, second, down);
    if (!planner.ok()) return;

    plan_sort(planner, sort);
    if (width) Up::plan(planner, "cutgen_main", up);
    if (width && kScaled) plan_quantise(planner, between, Config::kScaleA);
    // The first product lets no kernel start until the sort has ended, so what follows can read its results early.
    down.prefetches_weights = combine.choices_are_final = width > 0;
    Down::plan(planner, "cutgen_down", down);
  }

  static void plan(Planner& planner, Call<Spec> const& call) {
    if (!check_call(planner, call) || !call.m || !call.k) return;
    planner.require(call.experts <= kMostSortedExperts, "a layer sorts at most %d experts on one GPU, got %lld",
                    kMostSortedExperts, (long long)call.experts);
    double const blocks = double(call.m) * call.top_k * ceil_div(max(call.n, call.k), kScaleBlock);
    planner.require(blocks < (1 << 30), "%lld tokens are too many for one call; split it", (long long)call.m);
    Written written;
    CombineParams combine{};
    combine.out = add_output<Spec>(planner, View::of(call.out, Spec::kTypeOut, call.m, call.k, 1), written);
    combine.weights =
        checked(planner, "topk_weights", View::of(call.topk_weights, Type::fp32, call.m, call.top_k, 1), written);
    if (planner.ok() && call.top_k && call.experts && (!Maps || call.all_experts))
      plan_products(planner, call, written, combine);
    plan_combine(planner, combine);
  }
};

}  // namespace cutgen::grouped
