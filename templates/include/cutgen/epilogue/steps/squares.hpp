// Sums the squares of the first extra over blocks of columns, for the GEMM that finishes its RMSNorm.
#pragma once

#include <cutgen/epilogue/steps.hpp>

namespace cutgen::step {

struct Squares : Step {
  static constexpr int kOutput = 0, kColumns = kSquaresBlock;
  static constexpr std::array<StepTensor, 1> kTensors{{{"squares", kColumns}}};

#ifdef __CUDACC__
  float sums[2];  // for each run; a span may begin in one fragment and end in the next

  // Takes columns in pairs, since the compiler makes a branch of two neighbouring tests of one column.
  template <class Fragment> CUTGEN_DEVICE void apply(cutgen_tensor const* squares, Fragment& fragment) {
#pragma unroll
    for (int i = 0; i < Fragment::kSize; i += 2) {
#pragma unroll
      for (int r = 0; r < Fragment::kRuns; ++r) {
        if (Fragment::template starts<kColumns>(i)) sums[r] = 0;
        if (fragment.valid(r, i)) sums[r] = fmaf(fragment(r, i), fragment(r, i), sums[r]);
        if (fragment.valid(r, i + 1)) sums[r] = fmaf(fragment(r, i + 1), fragment(r, i + 1), sums[r]);
      }
      if (!Fragment::template ends<kColumns>(i + 1)) continue;
#pragma unroll
      for (int r = 0; r < Fragment::kRuns; ++r) {
        float const total = fragment.template reduce<kColumns>(sums[r], [](float a, float b) { return a + b; });
        fragment.template store_for_span<kColumns>(*squares, r, i + 1, total);
      }
    }
  }
#endif
};

}  // namespace cutgen::step
