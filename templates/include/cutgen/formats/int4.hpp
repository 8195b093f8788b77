// 4-bit weights, with a scale and perhaps a zero point for each group along K. Plain C++; int4/ has the device code.
#pragma once

#include <cutgen/formats/dense.hpp>
#include <cutgen/formats/int4/tile.hpp>

namespace cutgen::format {

template <int GroupSize, bool HasZeros> struct Int4 : Dense {
  static constexpr int kTensors = 1 + HasZeros, kGroupSize = GroupSize;
  static constexpr bool kIsDecoded = true, kHasZeros = HasZeros;

  struct Bound {
    View scales[2], zeros[2];  // row-major matrices of groups by N, cut as B is
  };

  // Interleaved gate and up are loaded as one matrix, and separated on their way to the epilogue.
  template <class Spec, int Rows, int Depth, bool KMajor, int Multicast>
  using Sm90Tile =
      w4::PackedTile<Spec::kTypeA, Rows, Depth, Spec::kGating == gemm::Gating::halves ? 2 : 1, GroupSize, HasZeros>;

  // B becomes a column-major matrix of words, 4 for each 32 of K. A gated weight is cut in halves, unless it is
  // interleaved and the kernel has `kReadsInterleaved`.
  template <class Kernel, class Spec>
  static void bind(Planner& planner, Call<Spec> const& call, Operands<Spec>& operands) {
    constexpr int kChunk = 32, kChunkWords = 4;
    constexpr int kParts = Spec::kGating == gemm::Gating::interleaved && Kernel::kReadsInterleaved ? 1 : kHalves<Spec>;
    int64_t const k = max(call.k, int64_t(1)), chunks = ceil_div(k, kChunk), groups = ceil_div(k, GroupSize);

    // A K of 0 becomes one K tile of zeros, so no kernel needs a path for it.
    auto const zeros_like = [&](View view, Layout layout) {
      view.batch_stride = 0;
      view = reserve_like(planner, view, layout);
      planner.clear(view.data, view.span());
      return view;
    };
    auto const bind_array = [&](char const* name, View const& given, Layout layout, View(&parts)[2]) {
      View const whole = call.k > 0 ? operands.written.check_input(planner, name, given) : zeros_like(given, layout);
      for (int i = 0; i < kParts; ++i) {
        parts[i] =
            gemm::readable_weight(planner, kParts == 1 ? whole : gemm::half_of<Spec>(whole, i), layout, operands);
      }
    };

    if (call.k > 0) gemm::bind_a<Kernel>(planner, call, operands);
    else operands.a = zeros_like(View::of(call.a, Spec::kTypeA, call.m, k, call.batch), Kernel::kLayoutA);
    planner.require(chunks == 1 || call.b.col_stride == kChunkWords,
                    "b's last two axes must be contiguous, as cutgen.int4 packs them; pass a contiguous copy");
    cutgen_tensor const words{call.b.data, 1, call.b.row_stride, call.b.batch_stride, 0};
    auto const table = [&](int i, Type type) { return View::of(call.format[i], type, groups, call.n, call.batch); };
    bind_array("b", View::of(words, Type::int32, chunks * kChunkWords, call.n, call.batch), Layout::col_major,
               operands.b);
    bind_array("b_scale", table(0, Spec::kTypeA), Layout::row_major, operands.format.scales);
    if (HasZeros) bind_array("b_zero", table(1, Type::int8), Layout::row_major, operands.format.zeros);
  }

  template <class Tile, class Spec>
  static void bind_tile(Planner& planner, Operands<Spec> const& operands, typename Tile::Maps& maps) {
    for (int h = 0; h < Tile::kHalves; ++h) {
      Tile::bind(planner, operands.b[h].transposed(), operands.format.scales[h], operands.format.zeros[h], maps, h);
    }
  }
};

}  // namespace cutgen::format
