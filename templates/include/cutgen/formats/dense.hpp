// A weight that is a plain matrix. Every other format derives from this, and replaces what differs. Plain C++.
#pragma once

#include <cutgen/gemm/plan.hpp>
#include <cutgen/sm90/tensor_map.hpp>

namespace cutgen::format {

using gemm::Call, gemm::Operands, gemm::kHalves;

// A K x N weight, or a batch of them: b, and then the format's further arrays.
struct Weight {
  cutgen_tensor arrays[3];
  int64_t k, n, batch;
  char const* names[3]{"b", "b_scale", "b_zero"};
};

struct Dense {
  static constexpr int kTensors = 0;         // the arrays in a Call's `format`
  static constexpr bool kIsDecoded = false;  // whether it is decoded in registers, as decoded.hpp describes
  static constexpr bool kBlockScalesA = false, kBlockScalesB = false;
  using Bound = Empty;  // what `bind` leaves in the Operands' `format`

  // The weight's tile in one of Hopper's pipeline stages. sm90::Source loads it.
  template <class Spec, int Rows, int Depth, bool KMajor, int Multicast, bool kReadsInterleaved = false>
  using Sm90Tile = sm90::OperandTile<Spec::kTypeB, Rows, Depth, KMajor, kHalves<Spec>, Multicast>;

  // Checks and stages A and B.
  template <class Kernel, class Spec>
  static void bind(Planner& planner, Call<Spec> const& call, Operands<Spec>& operands) {
    if (call.k > 0) gemm::bind_a<Kernel>(planner, call, operands);
    else operands.a = zeros_like(planner, View::of({}, Spec::kTypeA, call.m, 1, call.batch), Kernel::kLayoutA);
    Weight given{{call.b}, call.k, call.n, call.batch};
    for (int i = 0; i < Spec::Format::kTensors; ++i) given.arrays[1 + i] = call.format[i];
    Spec::Format::template bind_weight<Kernel>(planner, given, operands);
  }

  // Checks and stages B alone, which is all that a grouped kernel asks of a format.
  template <class Kernel, class Spec>
  static void bind_weight(Planner& planner, Weight const& given, Operands<Spec>& operands) {
    bind_matrix<kHalves<Spec>>(planner, given, Kernel::kLayoutB, operands);
  }

  // Fills in a Hopper kernel's parameters for its Sm90Tile.
  template <class Tile, class Spec>
  static void bind_tile(Planner& planner, Operands<Spec> const& operands, typename Tile::Maps& maps) {
    for (int half = 0; half < kHalves<Spec>; ++half) Tile::bind(planner, operands.b[half].transposed(), maps, half);
  }

  // Returns whether a batch shares the weight, and calls `fold_rows` on any of its own arrays that has A's rows.
  template <class Spec, class Fold> static bool fold(Call<Spec>& call, Fold) {
    bool is_shared = !call.b.batch_stride;
    for (cutgen_tensor const& own : call.format) is_shared &= !own.batch_stride;
    return is_shared;
  }

  // A K of 0 becomes one K tile of zeros, so no kernel needs a path for it.
  static View zeros_like(Planner& planner, View view, Layout layout) {
    view.batch_stride = 0;
    view = reserve_like(planner, view, layout);
    planner.clear(view.data, round_up(view.span(), 4));
    return view;
  }

  // Checks the weight's array `i`, and cuts it into parts that TMA can read.
  template <int Parts, class Spec>
  static void bind_parts(Planner& planner, Weight const& given, int i, View const& array, Layout layout,
                         Operands<Spec>& operands, View (&parts)[2]) {
    auto const part = [&](int p) { return Parts == 1 ? array : gemm::half_of<Spec>(array, p); };
    if (!given.k) return void(parts[0] = parts[1] = zeros_like(planner, part(0), layout));
    operands.written.check_input(planner, given.names[i], array);
    for (int p = 0; p < Parts; ++p) parts[p] = gemm::readable_weight(planner, part(p), layout, operands);
  }

  template <int Parts, class Spec>
  static void bind_matrix(Planner& planner, Weight const& given, Layout layout, Operands<Spec>& operands) {
    View const b = View::of(given.arrays[0], Spec::kTypeB, max(given.k, int64_t(1)), given.n, given.batch);
    if (given.k) gemm::check_layout<Spec>(planner, given.names[0], b, 1);
    bind_parts<Parts>(planner, given, 0, b, layout, operands, operands.b);
  }

  // Checks the scales of 128 x 128 blocks, which follow b. With `apart`, up's blocks begin after gate's last.
  template <class Spec>
  static View block_scales(Planner& planner, Weight const& given, Operands<Spec> const& operands, bool apart = true) {
    int const parts = apart ? kHalves<Spec> : 1;
    int64_t const across = parts * ceil_div(given.n / parts, kScaleBlock);
    if (!given.k) return View::repeating(operands.b[0].data, Type::fp32, across);  // B's zeros serve
    View const scales = View::of(given.arrays[1], Type::fp32, ceil_div(given.k, kScaleBlock), across, given.batch);
    return operands.written.check_input(planner, given.names[1], scales);
  }
};

}  // namespace cutgen::format
