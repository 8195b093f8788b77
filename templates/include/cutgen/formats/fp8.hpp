// A plain e4m3 matrix that multiplies 16-bit activations. Plain C++; fp8.cuh reads and converts it.
#pragma once

#include <cutgen/formats/decoded.hpp>

namespace cutgen::format {

// Scales for 128 x 128 blocks apply as it is decoded. Any others are inputs of the epilogue.
template <bool InBlocks> struct Fp8 : Decoded {
  static constexpr int kTensors = InBlocks, kBits = 8, kSpan = kScaleBlock, kEntryBytes = 0;
  static constexpr Type kStored = Type::e4m3;

  template <class Kernel, class Spec>
  static void bind_weight(Planner& planner, Weight const& given, Operands<Spec>& operands) {
    bind_matrix<kParts<Spec, Kernel::kReadsInterleaved>>(planner, given, Layout::col_major, operands);
    if (!InBlocks) return;
    View const scales = block_scales(planner, given, operands);
    for (int h = 0; h < kHalves<Spec>; ++h) operands.format.scales[h] = gemm::half_of<Spec>(scales, h);
  }
};

}  // namespace cutgen::format
