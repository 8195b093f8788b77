// What every GEMM planner does around its main launch: check the arguments, and stage what the kernel cannot address.
//
// `Spec` is the generated description of the computation. `Kernel` says what it needs and plans the main launch:
//   kLayoutA, kLayoutB     the layouts in which it reads A and B
//   kLayoutOut             the layout in which it writes the output, if `kAlignedOutput`
//   kAlignedOutput         whether the output and the M x N inputs must be whole 16-byte vectors
//   kTileRows, kTileCols   the output tile
//   kPicksRows             if it has this, whether it reads a table's rows by their ids, or needs them gathered
//   plan(planner, operands)
//
// `Spec::Format` says how B is stored, and checks and stages A and B. formats/dense.hpp describes its members.
#pragma once

#include <cutgen/core/arguments.hpp>
#include <cutgen/core/staging.hpp>
#include <cutgen/epilogue/steps.hpp>

namespace cutgen::gemm {

enum class Gating { none, halves, interleaved };

// A generated Spec derives from this, and replaces what differs.
struct PlainSpec : OneOutput {
  static constexpr bool kPromotes = false;  // whether FP8 accumulators move to fp32 after every 128 of K
  static constexpr bool kNormalises = false, kCentres = false;  // see normed.hpp
  using Before = void;                                          // the epilogue that runs before the norm
};

template <class Spec> struct Call {
  int64_t m, n, k, batch;
  cutgen_tensor a, b, out;
  cutgen_tensor inputs[kInputSlots<Spec>];
  cutgen_tensor format[max(Spec::Format::kTensors, 1)]{};  // the weight format's further arrays
  int64_t format_version = 0;
  cutgen_tensor extras[kExtraSlots<Spec>]{}, steps[max(kTensorCount<typename Spec::Steps>, 1)]{};
  int64_t table_rows[kInputSlots<Spec>]{};  // of each input whose rows are picked
};

template <class Spec> struct Operands {
  View a;     // M x K
  View b[2];  // K x N; or the gate and up halves, each K x N/2
  View out;
  View inputs[kInputSlots<Spec>];
  float values[kInputSlots<Spec>];
  bool b_is_constant;
  View a_scale, b_scale, extras[kExtraSlots<Spec>];
  typename Spec::Format::Bound format;
  cutgen_tensor steps[max(kTensorCount<typename Spec::Steps>, 1)];
  Written written;
  char const* entry = "cutgen_main";
  typename Spec::RowSteps::Params row_steps;
  int64_t unstored;  // the last columns, which those steps take and `out` lacks

  int64_t cols() const { return out.cols + unstored; }
};

template <class Kernel, class = void> constexpr bool kPicksRows = false;
template <class Kernel> constexpr bool kPicksRows<Kernel, std::enable_if_t<Kernel::kPicksRows>> = true;

template <class Spec> constexpr int kHalves = Spec::kGating == Gating::none ? 1 : 2;

template <class Spec> View half_of(View const& whole, int half) {
  int64_t const width = whole.cols / kHalves<Spec>;
  return Spec::kGating == Gating::interleaved ? whole.columns(half, 2, width) : whole.columns(half * width, 1, width);
}

// `position` is the operand's letter in --layout.
template <class Spec> void check_layout(Planner& planner, char const* name, View const& view, int position) {
  Layout const layouts[]{Spec::kLayoutA, Spec::kLayoutB, Spec::kLayoutOut};
  if (view.has_layout(layouts[position])) return;
  char letters[4]{};
  for (int i = 0; i < 3; ++i) letters[i] = (layouts[i] == Layout::row_major) != (i == position) ? 'r' : 'c';
  bool const wants_rows = layouts[position] == Layout::row_major;
  planner.require(!view.has_layout(transposed(layouts[position])),
                  "%s is %s-major but this kernel takes it %s-major; build with --layout %s, or pass a copy", name,
                  wants_rows ? "column" : "row", wants_rows ? "row" : "column", letters);
  planner.require(false, "%s has strides (%lld, %lld), and one of them must be 1; pass a contiguous copy", name,
                  (long long)view.row_stride, (long long)view.col_stride);
}

template <class Spec> void bind_outputs(Planner& planner, Call<Spec> const& call, Operands<Spec>& operands) {
  int64_t const width = call.n / kHalves<Spec>;
  Written& written = operands.written;
  auto const add = [&](char const* name, cutgen_tensor const& tensor, Type type, int64_t cols) {
    return written.add(planner, name, View::of(tensor, type, call.m, cols, call.batch));
  };
  if (width > operands.unstored) operands.out = add("out", call.out, Spec::kTypeOut, width - operands.unstored);
  else operands.out = View::of({}, Spec::kTypeOut, call.m, 0, call.batch);
  check_layout<Spec>(planner, "out", operands.out, 2);
  for (int i = 0; i < kExtraCount<Spec>; ++i) {
    operands.extras[i] = add(Spec::kExtras[i].name, call.extras[i], Spec::kExtras[i].type, width);
    check_layout<Spec>(planner, Spec::kExtras[i].name, operands.extras[i], 2);
  }
  for (int i = 0; i < kTensorCount<typename Spec::Steps>; ++i) {
    StepTensor const& own = Spec::Steps::kTensors[i];
    cutgen_tensor const& given = call.steps[i];
    View const number = View::of(given, Type::fp32, 1, 1, 1);
    if (own.block) {
      operands.steps[i] = add(own.name, given, Type::fp32, ceil_div(width, own.block)).tensor();
    } else if (own.is_scale) {
      planner.require(given.data || given.value > 0, "%s must be positive, got %g", own.name, given.value);
      operands.steps[i] = (given.data ? written.check_input(planner, own.name, number) : number).tensor(given.value);
    } else {
      operands.steps[i] = written.add(planner, own.name, number).tensor();
    }
  }
}

template <class Spec> void bind_steps(Operands<Spec> const& operands, typename Spec::Steps::Tensors& tensors) {
  static_for<kTensorCount<typename Spec::Steps>>([&](auto i) { tensors[i] = operands.steps[i]; });
}

template <class Spec> void bind_inputs(Planner& planner, Call<Spec> const& call, Operands<Spec>& operands) {
  for (int i = 0; i < kInputCount<Spec>; ++i) {
    Input const& input = Spec::kInputs[i];
    cutgen_tensor const& tensor = call.inputs[i];
    bool const has_rows = input.axes == Axes::m || input.axes == Axes::mn;
    bool const has_cols = input.axes == Axes::n || input.axes == Axes::mn;
    int64_t const cols = !has_cols ? 1 : input.half == Half::none ? operands.cols() : call.n;
    View view = View::of(tensor, input.type, has_rows ? call.m : 1, cols, call.batch);
    if (input.is_mean_square) {
      planner.require(call.k <= 1 << 24, "a norm's rows are at most 2^24 long");
      view = View::of(tensor, input.type, call.m, ceil_div(call.k, kSquaresBlock), call.batch);
      operands.inputs[i] = call.k ? operands.written.check_input(planner, input.name, view) : view;
      operands.values[i] = float(call.k);
      continue;
    }
    if (input.picked_by >= 0) {
      int64_t const rows = call.table_rows[i];
      planner.require(rows > 0 && rows <= 1 << 24, "%s has %lld rows, and a table has from 1 to 2^24", input.name,
                      (long long)rows);
      view = View::of(tensor, input.type, rows, cols, call.batch);
      planner.require(view.has_layout(Layout::row_major), "%s's rows must be contiguous; pass a copy", input.name);
      operands.inputs[i] = operands.written.check_input(planner, input.name, view);
      operands.values[i] = float(rows);
      continue;
    }
    if (input.unread_if_zero >= 0) {
      cutgen_tensor const& factor = call.inputs[input.unread_if_zero];
      if (!factor.data && factor.value == 0) view.data = nullptr;
      else check_memory(planner, input.name, view);
    } else if (input.axes != Axes::scalar || view.data) {
      check_memory(planner, input.name, view);
    }
    if (view.data) operands.written.check_apart(planner, input.name, view, input.axes == Axes::mn);
    operands.inputs[i] = input.half == Half::none ? view : half_of<Spec>(view, input.half == Half::up);
    operands.values[i] = input.axes == Axes::scalar ? tensor.value : 0;
  }
}

// Checks and stages A. K must be above 0.
template <class Kernel, class Spec> void bind_a(Planner& planner, Call<Spec> const& call, Operands<Spec>& operands) {
  planner.require(Spec::kTypeA != Type::int8 || call.k < 1 << 17,
                  "K is %lld, and int8 accumulators can overflow int32 beyond 131071; split the call",
                  (long long)call.k);
  View const a = operands.written.check_input(planner, "a", View::of(call.a, Spec::kTypeA, call.m, call.k, call.batch));
  check_layout<Spec>(planner, "a", a, 0);
  operands.a = a.tma_can_read(Kernel::kLayoutA) ? a : stage(planner, a, Kernel::kLayoutA);
}

// Returns a part of the weight where TMA can read it: in place, or else copied to the workspace.
template <class Spec>
View readable_weight(Planner& planner, View const& part, Layout layout, Operands<Spec>& operands) {
  if (part.tma_can_read(layout)) return part;
  operands.b_is_constant = false;  // the launch before the GEMM writes this copy
  return stage(planner, part, layout);
}

// Checks the launch options and the sizes. Returns whether the call is valid so far, and not empty.
template <class Spec, class Kernel> bool begin(Planner& planner, Call<Spec> const& call) {
  cutgen_launch const& launch = planner.launch;
  planner.require(launch.swizzle >= 0 && launch.swizzle <= 8 && launch.split_k >= 0,
                  "swizzle must be from 0 to 8, and split_k must not be negative");
  planner.require(!Spec::kBatchInvariant || launch.split_k <= 1, "a batch-invariant kernel cannot split K");
  planner.require_sizes(kMaxSize, call.m, call.n, call.k, call.batch);
  planner.require(call.n % kHalves<Spec> == 0, "a gated kernel needs an even N, got %lld", (long long)call.n);
  if (!planner.ok()) return false;
  double const tiles = double(ceil_div(call.m, Kernel::kTileRows)) * ceil_div(call.n, Kernel::kTileCols) * call.batch;
  planner.require(tiles < kMaxTiles, "%.0f output tiles are too many for one launch; split the call", tiles);
  return planner.ok() && tiles > 0;
}

// A batch that shares one B, and whose rows simply follow one another, is one taller GEMM that reads B once.
template <class Spec> Call<Spec> fold_batch(Call<Spec> const& call) {
  if (Spec::kReadsRow || call.batch <= 1 || call.m < 0 || double(call.m) * call.batch > (1 << 30)) return call;
  Call<Spec> folded = call;
  bool possible = Spec::kLayoutA == Layout::row_major && Spec::kLayoutOut == Layout::row_major;
  auto const fold = [&](cutgen_tensor& tensor) {
    if (call.m == 1) tensor.row_stride = tensor.batch_stride;
    possible &= tensor.batch_stride == call.m * tensor.row_stride;
  };
  fold(folded.a);
  fold(folded.out);
  for (int i = 0; i < kTensorCount<typename Spec::Steps>; ++i) {
    if (Spec::Steps::kTensors[i].block) fold(folded.steps[i]);
  }
  for (cutgen_tensor& extra : folded.extras) fold(extra);
  if (!Spec::Format::fold(folded, fold)) return call;
  for (int i = 0; i < kInputCount<Spec>; ++i) {
    Input const& input = Spec::kInputs[i];
    if ((input.axes == Axes::m || input.axes == Axes::mn) && input.picked_by < 0) fold(folded.inputs[i]);
    else possible &= !call.inputs[i].batch_stride;
  }
  folded.m *= call.batch;
  folded.batch = 1;
  return possible ? folded : call;
}

// Replaces each table with a matrix of the rows that its ids pick.
template <class Spec> void gather_tables(Planner& planner, Operands<Spec>& operands) {
  for (int i = 0; i < kInputCount<Spec>; ++i) {
    if (Spec::kInputs[i].picked_by < 0) continue;
    View const table = operands.inputs[i];
    operands.inputs[i] = reserve_rows(planner, table.type, operands.out.rows, table.cols, table.batch);
    plan_copy(planner, table, operands.inputs[i], Layout::row_major,
              operands.inputs[Spec::kInputs[i].picked_by].tensor());
  }
}

// `operands` may already have its entry point, and what row steps have bound.
template <class Spec, class Kernel>
void plan_launches(Planner& planner, Call<Spec> const& call, Operands<Spec> operands = {}) {
  bind_outputs(planner, call, operands);
  bind_inputs(planner, call, operands);
  operands.b_is_constant = planner.launch.constant_b && call.k > 0;
  Spec::Format::template bind<Kernel>(planner, call, operands);
  if (!planner.ok()) return;
  if constexpr (!kPicksRows<Kernel>) gather_tables(planner, operands);

  View* outputs[1 + kExtraCount<Spec>];
  View wanted[1 + kExtraCount<Spec>];
  for (int i = 0; i <= kExtraCount<Spec>; ++i) wanted[i] = *(outputs[i] = i ? &operands.extras[i - 1] : &operands.out);
  if constexpr (Kernel::kAlignedOutput) {
    for (int i = 0; i < kInputCount<Spec>; ++i) {
      View& input = operands.inputs[i];
      if (Spec::kInputs[i].axes == Axes::mn && input.data && !input.is_whole_vectors(Kernel::kLayoutOut)) {
        input = stage(planner, input, Kernel::kLayoutOut);
      }
    }
    for (View* output : outputs) {
      if (output->cols && !output->is_whole_vectors(Kernel::kLayoutOut))
        *output = reserve_like(planner, *output, Kernel::kLayoutOut);
    }
  }
  Kernel::plan(planner, operands);
  for (int i = 0; i <= kExtraCount<Spec>; ++i) {
    if (outputs[i]->data == wanted[i].data) continue;
    plan_copy(planner, *outputs[i], wanted[i], Spec::kLayoutOut);
  }
}

template <class Spec, class Kernel> void plan(Planner& planner, Call<Spec> const& given) {
  Call<Spec> const call = fold_batch(given);
  if (begin<Spec, Kernel>(planner, call)) plan_launches<Spec, Kernel>(planner, call);
}

}  // namespace cutgen::gemm
