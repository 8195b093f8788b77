// Checks the arguments of one grouped product, and plans it with the launch that may follow. Plain C++.
#pragma once

#include <cutgen/grouped/routing.hpp>

namespace cutgen::grouped {

// The arguments of one product: its weight's arrays, the inputs of its epilogue, and the one scale of all its tokens.
template <int Inputs> struct Own {
  cutgen_tensor arrays[3], inputs[Inputs], static_scale;
};

// The arguments of every routing. Those that a routing does not take stay zero.
template <class Spec> struct Call {
  int64_t m, n, k, experts, tokens, top_k, all_experts;
  cutgen_tensor a, out, a_scale, out_scale;
  cutgen_tensor offsets, token_ids, positions, topk_ids, topk_weights, expert_map;
  Own<kInputSlots<Spec>> first;
  Own<3> down;  // its inputs are two scales and a bias at most
};

// Makes each expert's one number a vector along the columns.
inline cutgen_tensor for_every_column(cutgen_tensor numbers) {
  numbers.col_stride = 0;
  return numbers;
}

inline bool is_empty(View const& view) { return !view.rows || !view.cols || !view.batch; }

template <class Spec> bool check_call(Planner& planner, Call<Spec> const& call) {
  cutgen_launch const& launch = planner.launch;
  planner.require(launch.swizzle >= 0 && launch.swizzle <= 8, "swizzle must be from 0 to 8");
  planner.require(launch.split_k >= 0 && launch.split_k <= 1, "a grouped kernel cannot split K");
  planner.require(launch.raster != CUTGEN_RASTER_M, "a grouped kernel walks each expert's tiles along N");
  planner.require_sizes(kMaxSize, call.m, call.n, call.k, call.experts, call.tokens, call.top_k, call.all_experts);
  planner.require(call.n % gemm::kHalves<Spec> == 0, "a gated kernel needs an even N, got %lld", (long long)call.n);
  return planner.ok();
}

// Checks an input, unless it is empty.
inline View checked(Planner& planner, char const* name, View const& view, Written const& written) {
  return is_empty(view) ? view : written.check_input(planner, name, view);
}

template <class Spec> View add_output(Planner& planner, View const& out, Written& written) {
  gemm::check_layout<Spec>(planner, "out", written.add(planner, "out", out), 2);
  return out;
}

// What one product reads.
struct Factors {
  View a, a_scale;
  format::Weight b;
};

// Returns the scales that follow the tokens: one for each 128 of K, or one for the row.
template <class Kernel> View token_scales(cutgen_tensor const& scales, View const& a) {
  return View::of(scales, Type::fp32, a.rows, Kernel::kScaleA == Scaling::row ? 1 : ceil_div(a.cols, kScaleBlock), 1);
}

template <class Kernel, class Spec> Factors factors_of(Call<Spec> const& call, Type type, int64_t rows) {
  View const a = View::of(call.a, type, rows, call.k, 1);
  auto const& b = call.first.arrays;
  return {a, token_scales<Kernel>(call.a_scale, a), {{b[0], b[1], b[2]}, call.k, call.n, call.experts}};
}

template <class Kernel> void check_tokens(Planner& planner, Factors const& factors, Written const& written) {
  if (is_empty(checked(planner, "a", factors.a, written))) return;
  gemm::check_layout<typename Kernel::Spec>(planner, "a", factors.a, 0);
  if (size_of(factors.a.type) == 1 && Kernel::kScalesTokens) checked(planner, "a_scale", factors.a_scale, written);
}

// Checks the weights, and stages what the kernel cannot address.
template <class Kernel>
void bind_product(Planner& planner, Factors const& factors, Operands<typename Kernel::Spec>& operands) {
  using Format = typename Kernel::Spec::Format;
  View const& a = factors.a;
  if (a.cols == 0) {
    operands.a = Format::zeros_like(planner, View::of({}, a.type, a.rows, 1, 1), Layout::row_major);
    operands.a_scale = View::repeating(operands.a.data, Type::fp32);
  } else {
    operands.a = a.tma_can_read(Layout::row_major) ? a : stage(planner, a, Layout::row_major);
    operands.a_scale = factors.a_scale;
  }
  Format::template bind_weight<Kernel>(planner, factors.b, operands);
  if constexpr (Format::kBlockScalesB) {
    // Unless they are said to lie apart, up's scales run on from gate's wherever no wgmma's rows would straddle two.
    int64_t const width = operands.out.cols;
    bool const is_stacked = Kernel::Spec::kGating == gemm::Gating::halves;
    bool const apart = is_stacked && (Kernel::Config::kScalesApart || width % 64);
    planner.require(!apart || Kernel::Config::kScalesApart || width % kScaleBlock > 64,
                    "N is %lld, so gate and up need blocks of scales of their own; build with --scales-apart",
                    (long long)factors.b.n);
    operands.b_scale = Format::block_scales(planner, factors.b, operands, apart);
    operands.first_scaled_up = int(apart ? round_up(width, kScaleBlock) : width);
  }
}

// An input along the rows has no experts' axis, and one along the columns does.
template <class Spec>
void bind_epilogue(Planner& planner, cutgen_tensor const* inputs, int64_t n, int64_t experts, Written const& written,
                   Operands<Spec>& operands) {
  gemm::Call<Spec> call{};
  call.m = operands.out.rows, call.n = n, call.batch = experts;
  for (int i = 0; i < kInputCount<Spec>; ++i) {
    call.inputs[i] = inputs[i];
    if (Spec::kInputs[i].axes != Axes::n) call.inputs[i].batch_stride = 0;
  }
  operands.written = written;
  gemm::bind_inputs(planner, call, operands);
}

// Plans the product of the call's rows into `target`, and returns the offsets.
template <class Kernel, class Spec>
View plan_rows(Planner& planner, Call<Spec> const& call, View const& target, Written const& written) {
  Operands<Spec> operands{};
  Factors const factors = factors_of<Kernel>(call, Spec::kTypeA, Kernel::kGathers ? call.tokens : call.m);
  operands.out = target;
  operands.offsets = checked(planner, "offsets", View::of(call.offsets, Type::int32, call.experts, 1, 1), written);
  if (Kernel::kGathers) {
    planner.require(call.tokens > 0, "a has no rows for token_ids to name");
    operands.token_ids = checked(planner, "token_ids", View::of(call.token_ids, Type::int32, call.m, 1, 1), written);
  }
  check_tokens<Kernel>(planner, factors, written);
  bind_epilogue(planner, call.first.inputs, call.n, call.experts, written, operands);
  if (planner.ok()) bind_product<Kernel>(planner, factors, operands);
  if (planner.ok()) Kernel::plan(planner, "cutgen_main", operands);
  return operands.offsets;
}

// Plans --routing sorted or gather.
template <class Kernel, class Spec> void plan(Planner& planner, Call<Spec> const& call) {
  if (!check_call(planner, call) || !call.m || !call.n || !call.experts) return;
  Written written;
  View const out = View::of(call.out, Spec::kTypeOut, call.m, call.n / Kernel::kHalves, 1);
  plan_rows<Kernel>(planner, call, add_output<Spec>(planner, out, written), written);
}

// Plans the same with an e4m3 output. A tile may be narrower than a scale's columns, so a second launch quantises.
template <class Kernel, class Spec> void plan_quantised(Planner& planner, Call<Spec> const& call) {
  if (!check_call(planner, call) || !call.m || !call.n || !call.experts) return;
  int64_t const width = call.n / Kernel::kHalves, blocks = ceil_div(width, kScaleBlock);
  Written written;
  QuantiseParams rounding{reserve_rows(planner, Spec::kTypeOut, call.m, width)};
  rounding.to = add_output<Spec>(planner, View::of(call.out, Type::e4m3, call.m, width, 1), written);
  rounding.scales = written.add(planner, "out_scale", View::of(call.out_scale, Type::fp32, call.m, blocks, 1));
  rounding.offsets = plan_rows<Kernel>(planner, call, rounding.from, written);
  plan_quantise(planner, rounding, Scaling::block);
}

template <class Kernel, class Spec> void plan_combined(Planner& planner, Call<Spec> const& call) {
  if (!check_call(planner, call) || !call.tokens || !call.n) return;
  auto const choices = [&](cutgen_tensor const& tensor, Type type) {
    return View::of(tensor, type, call.tokens, call.top_k, 1);
  };
  Written written;
  CombineParams combine{};
  combine.out = View::of(call.out, Spec::kTypeOut, call.tokens, call.n / Kernel::kHalves, 1);
  add_output<Spec>(planner, combine.out, written);
  combine.positions = checked(planner, "positions", choices(call.positions, Type::int32), written);
  combine.weights = checked(planner, "topk_weights", choices(call.topk_weights, Type::fp32), written);
  if (call.m && call.experts) {
    combine.rows = reserve_rows(planner, Spec::kTypeOut, call.m, combine.out.cols);
    combine.offsets = plan_rows<Kernel>(planner, call, combine.rows, written);
  }
  plan_combine(planner, combine);
}

}  // namespace cutgen::grouped
