// A GEMM that ends in the steps of epilogue/row_steps.hpp. Plain C++.
//
// `Product` is the Spec of the product and its expression, and `Rows` the norm kernel that has the steps. A GEMM whose
// threads can see a span of columns runs them itself. Any other leaves fp32 values in the workspace, for that kernel.
#pragma once

#include <cutgen/gemm/normed.hpp>

namespace cutgen::gemm {

// The whole computation. A `Span` of 0 says that the GEMM does not run the steps.
template <class Product, class Rows, int Span> struct WithRowSteps : Product {
  static constexpr Type kTypeOut = Rows::Spec::kTypeOut;
  using RowSteps = typename Rows::RowSteps;
  static constexpr int kSpan = Span;
};

// `Kernel` computes the whole, or else the product alone. `Arguments` is the generated cutgen_arguments.
template <class Kernel, class Product, class Rows, int Span, class Arguments>
void plan_row_steps(Planner& planner, Call<WithRowSteps<Product, Rows, Span>> const& call, Arguments const& arguments) {
  using Whole = WithRowSteps<Product, Rows, Span>;
  using RowSteps = typename Whole::RowSteps;
  bool const has_work = begin<Whole, Kernel>(planner, call);
  RowBinder binder(planner, call.m, call.n, call.batch, Span ? Span : Rows::kSpan);
  typename RowSteps::Params const steps = RowSteps::bind(binder, arguments);
  if (!has_work || !planner.ok()) return;

  Operands<Whole> operands{};
  operands.written = binder.written, operands.unstored = binder.unstored, operands.row_steps = steps;
  Operands<Whole> checked = operands;
  bind_outputs(planner, call, checked);
  bind_inputs(planner, call, checked);
  binder.check_inputs(checked.written);
  if (!planner.ok()) return;

  if constexpr (!Span) {
    Rows::launch(planner, plan_product<Product, Kernel>(planner, call, "cutgen_main"), steps, "cutgen_norm");
  } else if (RowSteps::kNeedsWholeRows && call.n > Span) {
    View const lines = reserve_rows(planner, Type::fp32, call.m * call.batch, call.n);
    operands.row_steps.handed_on = lines.tensor();
    plan_launches<Whole, Kernel>(planner, fold_batch(call), operands);
    cutgen_tensor const values{lines.data, lines.row_stride, 1, call.m * lines.row_stride};
    Rows::launch(planner, {call.m, call.n, call.batch, values}, steps, "cutgen_norm");
  } else {
    plan_launches<Whole, Kernel>(planner, fold_batch(call), operands);
  }
  RowSteps::plan_after(planner, steps);
}

}  // namespace cutgen::gemm
