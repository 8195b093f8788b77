// A GEMM whose rows are then normalised. Plain C++; sm90/row_norm.cuh is the part that runs within the GEMM.
//
// `Product` is the Spec of the product and its epilogue, and `Norm` that of norm/plan.hpp. Where a row fits in one
// cluster, the GEMM finishes it. Otherwise it leaves fp32 values in the workspace, for the norm kernel.
#pragma once

#include <cutgen/gemm/plan.hpp>
#include <cutgen/norm/plan.hpp>

namespace cutgen::gemm {

// The whole computation, with the norm's arguments as its last inputs.
template <class Product, class Norm> struct Normed : Product {
  static constexpr Type kTypeOut = Norm::kTypeOut;
  using Steps = std::conditional_t<Norm::kScaleOut == Scaling::none, cutgen::Steps<>,
                                   cutgen::Steps<step::ScaleOut<Norm::kScaleOut, kTypeOut>>>;
  static constexpr bool kNormalises = true, kCentres = Norm::kNorm == norm::Kind::layer;
  static constexpr int kEps = kInputCount<Product>, kWeight = kEps + 1, kVectors = 1 + Norm::kNormBias;

  static constexpr auto kInputs = [] {
    std::array<Input, kWeight + kVectors> all{};
    for (int i = 0; i < kEps; ++i) all[i] = Product::kInputs[i];
    all[kEps] = {"eps", Axes::scalar, Type::fp32};
    all[kWeight] = {"norm_weight", Axes::n, Norm::kTypeWeight};
    if constexpr (Norm::kNormBias) all[kWeight + 1] = {"norm_bias", Axes::n, Norm::kTypeBias};
    return all;
  }();

  // The epilogues that run before and after the rows are normalised.
  struct Before : Product {
    static constexpr Type kTypeOut = Norm::kTypeOut;  // sets the width of a chunk
  };
  struct After : OneOutput {
    static constexpr Type kTypeOut = Norm::kTypeOut;
    using Steps = typename Normed::Steps;
    static constexpr int kFirstInput = kWeight;
    static constexpr auto kInputs = [] {
      std::array<Input, kVectors> vectors{};
      for (int i = 0; i < kVectors; ++i) vectors[i] = Normed::kInputs[kWeight + i];
      return vectors;
    }();

    CUTGEN_FN static float apply(float unit, float weight) { return unit * (Norm::kNormOffset ? 1 + weight : weight); }
    CUTGEN_FN static float apply(float unit, float weight, float bias) { return apply(unit, weight) + bias; }
  };
};

// Plans the product of a call alone, into fp32 in the workspace. Returns the norm kernel's call that reads it.
template <class Product, class Kernel, class Whole>
norm::Call plan_product(Planner& planner, Call<Whole> const& call, char const* entry) {
  int64_t const width = call.n / kHalves<Product>;
  cutgen_tensor const values = reserve_rows(planner, Type::fp32, call.m, width, call.batch).tensor();
  Call<Product> product{call.m, call.n, call.k, call.batch, call.a, call.b, values, {}};
  product.format_version = call.format_version;
  for (int i = 0; i < Product::Format::kTensors; ++i) product.format[i] = call.format[i];
  for (int i = 0; i < kInputCount<Product>; ++i)
    product.inputs[i] = call.inputs[i], product.table_rows[i] = call.table_rows[i];
  for (int i = 0; i < kExtraCount<Product>; ++i) product.extras[i] = call.extras[i];
  Operands<Product> operands{};
  operands.entry = entry;
  plan_launches<Product, Kernel>(planner, fold_batch(product), operands);
  norm::Call rows{call.m, width, call.batch, values};
  rows.out = call.out;
  return rows;
}

// `Wide` is the kernel that computes the product alone. `Fused` is the kernel that also normalises, or void. If there
// is a fused kernel, it is the main entry point.
template <class Product, class Norm, class Wide, class Fused>
void plan_normed(Planner& planner, Call<Normed<Product, Norm>> const& call) {
  using Whole = Normed<Product, Norm>;
  if (!begin<Whole, Wide>(planner, call)) return;
  cutgen_tensor const& eps = call.inputs[Whole::kEps];
  planner.require(eps.data || eps.value >= 0, "eps must not be negative, got %g", eps.value);
  if constexpr (!std::is_void_v<Fused>) {
    if (call.n / kHalves<Product> <= Fused::kOutCols * Fused::Config::kClusterN)
      return plan_launches<Whole, Fused>(planner, fold_batch(call));
  }

  Operands<Whole> checked{};
  bind_outputs(planner, call, checked);
  bind_inputs(planner, call, checked);
  planner.require(double(call.m) * call.batch < 1 << 30, "there are too many rows for one launch; split the call");
  if (!planner.ok()) return;
  norm::Call rows = plan_product<Product, Wide>(planner, call, std::is_void_v<Fused> ? "cutgen_main" : "cutgen_wide");
  auto const contiguous = [&](int input) {
    View const& vector = checked.inputs[input];
    return (vector.has_layout(Layout::row_major) ? vector : stage(planner, vector, Layout::row_major)).tensor();
  };
  rows.norm_weight = contiguous(Whole::kWeight);
  if constexpr (Norm::kNormBias) rows.norm_bias = contiguous(Whole::kWeight + 1);
  rows.eps = eps, rows.out_scale = call.steps[0];
  norm::Kernel<Norm>::launch(planner, rows, {}, "cutgen_norm");
}

}  // namespace cutgen::gemm
