// Checks the arguments of one grouped product, and plans it with the launch that may follow. Plain C++.
#pragma once

#include <cutgen/grouped/routing.hpp>

namespace cutgen::grouped {

// The arguments of every routing. Those that a routing does not take stay zero.
template <class Spec> struct Call {
  int64_t m, n, k, experts, tokens, top_k, all_experts;
  cutgen_tensor a, b, out, a_scale, b_scale, out_scale;
  cutgen_tensor offsets, token_ids, positions, topk_ids, topk_weights, expert_map;
  cutgen_tensor b_down, b_down_scale, down_bias;
  cutgen_tensor inputs[kInputSlots<Spec>];
};

inline bool is_empty(View const& view) { return !view.rows || !view.cols || !view.batch; }

template <class Spec> bool check_call(Planner& planner, Call<Spec> const& call) {
  cutgen_launch const& launch = planner.launch;
  planner.require(launch.swizzle >= 0 && launch.swizzle <= 8, "swizzle must be from 0 to 8");
  planner.require(launch.split_k >= 0 && launch.split_k <= 1, "a grouped kernel cannot split K");
  planner.require(launch.raster != CUTGEN_RASTER_M, "a grouped kernel walks each expert's tiles along N");
  planner.require_sizes(kMaxSize, call.m, call.n, call.k, call.experts, call.tokens, call.top_k, call.all_experts);
  planner.require(call.n % gemm::kHalves<Spec> == 0, "a gated kernel needs an even N, got %lld", (long long)call.n);
  planner.require(size_of(Spec::kTypeB) > 1 || Spec::kGating != gemm::Gating::halves || call.n % kScaleBlock == 0,
                  "with block scales, gate and up must each be a multiple of 64 wide, and N is %lld",
                  (long long)call.n);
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

// What one product reads, as its caller names it.
struct Factors {
  View a, b, a_scale, b_scale;
  char const *b_name = "b", *b_scale_name = "b_scale";
};

template <class Spec> Factors factors_of(Call<Spec> const& call, int64_t rows) {
  int64_t const blocks = ceil_div(call.k, kScaleBlock);
  return {View::of(call.a, Spec::kTypeA, rows, call.k, 1), View::of(call.b, Spec::kTypeB, call.k, call.n, call.experts),
          View::of(call.a_scale, Type::fp32, rows, blocks, 1),
          View::of(call.b_scale, Type::fp32, blocks, ceil_div(call.n, kScaleBlock), call.experts)};
}

template <class Spec> void check_tokens(Planner& planner, Factors const& factors, Written const& written) {
  if (is_empty(checked(planner, "a", factors.a, written))) return;
  gemm::check_layout<Spec>(planner, "a", factors.a, 0);
  if (size_of(Spec::kTypeA) == 1) checked(planner, "a_scale", factors.a_scale, written);
}

// Checks the weights, and stages what the kernel cannot address.
template <class Kernel>
void bind_product(Planner& planner, Factors const& factors, Written const& written,
                  Operands<typename Kernel::Spec>& operands) {
  using Spec = typename Kernel::Spec;
  View const &a = factors.a, &b = factors.b;
  if (a.cols == 0) {
    // A K of 0 becomes one K tile of zeros, so the kernel needs no path for it.
    operands.a = reserve_rows(planner, a.type, a.rows, 1);
    View const zeros = reserve_like(planner, View::of({}, b.type, 1, operands.out.cols, b.batch), Kernel::kLayoutB);
    operands.b[0] = operands.b[1] = zeros;
    operands.a_scale = operands.b_scale = View::of({zeros.data}, Type::fp32, 1, 1, 1);
    planner.clear(operands.a.data, zeros.data + round_up(zeros.span(), 4) - operands.a.data);
    return;
  }
  gemm::check_layout<Spec>(planner, factors.b_name, checked(planner, factors.b_name, b, written), 1);
  if (Kernel::kScaled) operands.b_scale = checked(planner, factors.b_scale_name, factors.b_scale, written);
  operands.a_scale = factors.a_scale;
  operands.a = a.tma_can_read(Layout::row_major) ? a : stage(planner, a, Layout::row_major);
  for (int half = 0; half < Kernel::kHalves; ++half) {
    operands.b[half] = gemm::readable_weight<Spec>(planner, gemm::half_of<Spec>(b, half), Kernel::kLayoutB, operands);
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
  Factors const factors = factors_of(call, Kernel::kGathers ? call.tokens : call.m);
  operands.out = target;
  operands.offsets = checked(planner, "offsets", View::of(call.offsets, Type::int32, call.experts, 1, 1), written);
  if (Kernel::kGathers) {
    planner.require(call.tokens > 0, "a has no rows for token_ids to name");
    operands.token_ids = checked(planner, "token_ids", View::of(call.token_ids, Type::int32, call.m, 1, 1), written);
  }
  check_tokens<Spec>(planner, factors, written);
  bind_epilogue(planner, call.inputs, call.n, call.experts, written, operands);
  if (planner.ok()) bind_product<Kernel>(planner, factors, written, operands);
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
  plan_quantise(planner, rounding);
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
