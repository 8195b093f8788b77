// The norm kernel's parameters and planner. Plain C++; kernel.cuh is the kernel.
//
// `Spec` says what is computed:
//   kNorm, kNormBias, kNormOffset     the norm, whether it has a bias, and whether it multiplies by 1 + weight
//   kResidual                         whether a residual is added first, and the sum stored
//   kGathers                          whether x is a table, of which each row's id picks one row
//   kScalesX                          whether x is first multiplied by a scalar
//   RowSteps                          the steps that follow the norm
//   kScaleOut                         how the output is scaled
//   kTypeX, kTypeResidual, kTypeWeight, kTypeBias, kTypeOut
//   kBatchInvariant                   a row's bits do not depend on its address either
#pragma once

#include <cutgen/core/arguments.hpp>
#include <cutgen/epilogue/steps/scale_out.hpp>

namespace cutgen::norm {

enum class Kind { none, rms, layer };

constexpr int kChunk = 8;  // elements that a thread moves together
constexpr int kGroupLanes = kScaleBlock / kChunk;
constexpr int kMaxThreads = 1024;

// A generated Spec derives from this, and replaces what differs.
struct PlainSpec {
  static constexpr auto kNorm = Kind::none;
  static constexpr auto kScaleOut = Scaling::none;
  static constexpr bool kNormBias = false, kNormOffset = false, kResidual = false, kGathers = false, kScalesX = false;
  static constexpr Type kTypeX = Type::fp32, kTypeResidual = Type::fp32, kTypeWeight = Type::fp32,
                        kTypeBias = Type::fp32;
  static constexpr Type kTypeId = Type::int32;
  using RowSteps = cutgen::RowSteps<>;
};

// Tensors that the Spec does not use are ignored.
struct Call {
  int64_t m, n, batch;
  cutgen_tensor x, residual, norm_weight, norm_bias, eps, out, residual_out, out_scale, ids, a_scale;
  int64_t table_rows;
  bool weights_are_constant;
};

// Some threads share a row, and each holds up to `Chunks` chunks of it in registers. The planner fits their number to
// the width, so one kernel serves every size.
template <class Spec_, int Chunks = 2> struct Kernel {
  using Spec = Spec_;

  static constexpr int kChunks = Chunks, kStages = Chunks, kThreads = kMaxThreads, kSmemBytes = 0;
  static constexpr int kMinBlocks = 0;  // a block's size varies, so ptxas is left to weigh registers against occupancy
  using ScaleOut = step::ScaleOut<Spec::kScaleOut, Spec::kTypeOut>;
  static constexpr bool kNormalises = Spec::kNorm != Kind::none;
  using RowSteps = typename Spec::RowSteps;
  static constexpr bool kNeedsWholeRows = kNormalises || Spec::kScaleOut == Scaling::row || RowSteps::kNeedsWholeRows;
  static_assert(Chunks == 1 || !RowSteps::kNeedsWholeRows, "such a step sees one chunk of each thread");

  // The steps see one chunk of each of a warp's lanes, or of fewer for a head. The lanes are a power of two, so the
  // kernel counts columns as if each head were padded to `kSpan`.
  static constexpr int kHeadDim = RowSteps::kHeadDim;
  static constexpr int kSpan = [] {
    int span = kHeadDim ? kChunk : 32 * kChunk;
    while (span < kHeadDim) span *= 2;
    return span;
  }();
  static constexpr bool kPadsHeads = kHeadDim && kHeadDim < kSpan;

  CUTGEN_FN static int padded(int cols) { return kPadsHeads ? cols / max(kHeadDim, 1) * kSpan : cols; }

  struct Params {
    cutgen_tensor x, residual, norm_weight, norm_bias, eps, out, residual_out, out_scale;
    uint32_t rows, batch_rows;  // rows in one matrix, and in the whole batch
    int cols;
    float inverse_cols;
    bool aligned;       // every chunk is one access
    bool in_registers;  // otherwise a row is too wide for its threads, and each pass reads it again
    bool weights_are_constant;
    cutgen_tensor ids, a_scale;
    int table_rows;
    typename RowSteps::Params steps;
  };

  // `out` has the first `stored` columns. `written` has the steps' outputs, and gains the others.
  static void check(Planner& planner, Call const& call, int64_t stored, Written& written) {
    auto const rows = [&](char const* name, cutgen_tensor const& tensor, Type type, int64_t count, int64_t cols) {
      View const view = View::of(tensor, type, count, cols, call.batch);
      check_memory(planner, name, view);
      planner.require(view.has_layout(Layout::row_major),
                      "%s has a stride of %lld along N, which must be 1; pass a contiguous copy", name,
                      (long long)view.col_stride);
      return view;
    };
    // A thread reads its elements of x and the residual before it writes the same ones, so those may be outputs too.
    auto const read = [&](char const* name, cutgen_tensor const& tensor, Type type, bool is_matrix) {
      written.check_apart(planner, name, rows(name, tensor, type, is_matrix ? call.m : 1, call.n), is_matrix);
    };
    auto const read_scalar = [&](char const* name, cutgen_tensor const& tensor, bool is_sound, char const* rule) {
      if (tensor.data) written.check_input(planner, name, View::of(tensor, Type::fp32, 1, 1, call.batch));
      else planner.require(is_sound, "%s must %s, got %g", name, rule, tensor.value);
    };
    if (stored > 0) written.add(planner, "out", rows("out", call.out, Spec::kTypeOut, call.m, stored));
    if (call.n > 0 && Spec::kResidual) {
      written.add(planner, "residual_out",
                  rows("residual_out", call.residual_out, Spec::kTypeResidual, call.m, call.n));
    }
    if (Spec::kScaleOut == Scaling::row || Spec::kScaleOut == Scaling::block) {
      int64_t const groups = Spec::kScaleOut == Scaling::block ? ceil_div(call.n, kScaleBlock) : 1;
      written.add(planner, "out_scale", View::of(call.out_scale, Type::fp32, call.m, groups, call.batch));
    } else if (Spec::kScaleOut == Scaling::tensor) {
      read_scalar("out_scale", call.out_scale, call.out_scale.value > 0, "be positive");
    }
    if (kNormalises) read_scalar("eps", call.eps, call.eps.value >= 0, "not be negative");
    if (Spec::kScalesX) read_scalar("a_scale", call.a_scale, true, "");
    if (call.n == 0) return;
    if (Spec::kGathers) {
      planner.require(call.table_rows > 0, "x has no rows to gather");
      written.check_apart(planner, "x", rows("x", call.x, Spec::kTypeX, call.table_rows, call.n));
      written.check_input(planner, "ids", View::of(call.ids, Spec::kTypeId, call.m, 1, call.batch));
    } else if (stored > 0 && stored < call.n) {  // `out` may be the first columns of x
      View const x = rows("x", call.x, Spec::kTypeX, call.m, call.n);
      written.check_apart(planner, "x", x.columns(0, 1, stored), true);
      written.check_apart(planner, "x", x.columns(stored, 1, call.n - stored));
    } else {
      read("x", call.x, Spec::kTypeX, true);
    }
    if (Spec::kResidual) read("residual", call.residual, Spec::kTypeResidual, true);
    if (kNormalises) read("norm_weight", call.norm_weight, Spec::kTypeWeight, false);
    if (Spec::kNormBias) read("norm_bias", call.norm_bias, Spec::kTypeBias, false);
  }

  static bool is_aligned(Call const& call) {
    auto const fits = [&](cutgen_tensor const& tensor, Type type, int64_t rows) {
      return View::of(tensor, type, rows, call.n, call.batch).is_aligned_to(kChunk);
    };
    return call.n % kChunk == 0 && fits(call.x, Spec::kTypeX, Spec::kGathers ? call.table_rows : call.m) &&
           fits(call.out, Spec::kTypeOut, call.m) &&
           (!Spec::kResidual || fits(call.residual, Spec::kTypeResidual, call.m)) &&
           (!Spec::kResidual || fits(call.residual_out, Spec::kTypeResidual, call.m)) &&
           (!kNormalises || fits(call.norm_weight, Spec::kTypeWeight, 1)) &&
           (!Spec::kNormBias || fits(call.norm_bias, Spec::kTypeBias, 1));
  }

  // Returns how many threads share a row: whole warps, or a power of two within one. M plays no part, so a row is
  // summed in the same order in any batch.
  static int lanes_for(int64_t cols, bool aligned) {
    int64_t const wanted = ceil_div(cols, kChunk * kChunks);
    if (wanted > 32 || !RowSteps::kIsEmpty) return int(round_up(min(wanted, int64_t(kMaxThreads)), 32));
    int lanes = Spec::kScaleOut == Scaling::block || !(aligned || Spec::kBatchInvariant) ? kGroupLanes : 4;
    while (lanes < wanted) lanes *= 2;
    return lanes;
  }

  // Adds the launch for a call that is not empty, and is known to be sound. `entry` runs Block::run. `fast_entry`, if
  // the cubin has one, runs Block::run_aligned, which needs fewer registers.
  static void launch(Planner& planner, Call const& call, typename RowSteps::Params const& steps, char const* entry,
                     char const* fast_entry = nullptr) {
    constexpr int kUsualThreads = 256;
    Params params{call.x,   call.residual, call.norm_weight,  call.norm_bias,
                  call.eps, call.out,      call.residual_out, call.out_scale};
    params.rows = uint32_t(call.m);
    params.batch_rows = uint32_t(call.m * call.batch);
    params.cols = int(call.n);
    params.inverse_cols = float(1.0 / max(params.cols, 1));
    params.aligned = is_aligned(call);
    params.ids = call.ids, params.table_rows = int(call.table_rows), params.steps = steps;
    params.a_scale = call.a_scale, params.weights_are_constant = call.weights_are_constant;
    int64_t const cols = padded(params.cols);

    // Where nothing depends on the whole row, several blocks each take a piece of it.
    int64_t pieces = kNeedsWholeRows ? 1 : ceil_div(cols, kUsualThreads * kChunks * kChunk);
    if (pieces > kGridLimit) pieces = 1;
    uint32_t const lanes = lanes_for(ceil_div(cols, pieces), params.aligned);
    params.in_registers = pieces * lanes * kChunks * kChunk >= cols;

    // Narrow rows share a block, once there are enough of them for every SM.
    int64_t const warp_rows = ceil_div(32u, lanes), spare = params.batch_rows / (warp_rows * planner.device.sm_count);
    uint32_t const rows = uint32_t(warp_rows * max(min(spare, kUsualThreads / (lanes * warp_rows)), int64_t(1)));
    Geometry const geometry{{ceil_div(params.batch_rows, rows), uint32_t(pieces)}, {lanes, rows}};
    planner.run(fast_entry && params.aligned && params.in_registers ? fast_entry : entry, geometry, params,
                planner.launch.pdl);
    if (fast_entry) {
      int64_t const blocks = min(geometry.grid.x * pieces, int64_t(INT32_MAX));
      planner.report_work(blocks, blocks);
    }
  }

  // Plans the standalone norm kernel. `Arguments` is the generated cutgen_arguments.
  template <class Arguments> static void plan(Planner& planner, Call call, Arguments const& arguments, bool has_pdl) {
    call.weights_are_constant = planner.launch.constant_b;
    planner.require_sizes(kMaxSize, call.m, call.n, call.batch, call.table_rows);
    double const rows = double(call.m) * call.batch;
    planner.require(rows <= kMaxSize, "%.0f rows are too many for one launch; split the call", rows);
    planner.require(has_pdl || !planner.launch.pdl, "this kernel cannot be launched with PDL");
    planner.require(planner.launch.split_k <= 1, "a norm kernel has no K to split");
    RowBinder binder(planner, call.m, call.n, call.batch, kSpan);
    typename RowSteps::Params const steps = RowSteps::bind(binder, arguments);
    // A row of no elements still has a scale.
    if (!planner.ok() || !call.m || !call.batch || (!call.n && Spec::kScaleOut != Scaling::row)) return;
    check(planner, call, call.n - binder.unstored, binder.written);
    binder.check_inputs(binder.written);
    if (!planner.ok()) return;
    launch(planner, call, steps, "cutgen_norm", "cutgen_main");
    RowSteps::plan_after(planner, steps);
  }
};

}  // namespace cutgen::norm
