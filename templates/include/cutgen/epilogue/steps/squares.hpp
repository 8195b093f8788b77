// Sums the squares of the first extra over blocks of columns, for the GEMM that finishes its RMSNorm.
#pragma once

#include <cutgen/epilogue/steps.hpp>
#ifdef __CUDACC__
#include <cutgen/epilogue/reductions.cuh>
#endif

namespace cutgen::step {

struct Squares : Step {
  static constexpr int kOutput = 0, kColumns = kSquaresBlock;
  static constexpr std::array<StepTensor, 1> kTensors{{{"squares", kColumns}}};

#ifdef __CUDACC__
  float sums[2];  // for each run; a span may begin in one fragment and end in the next

  template <class Fragment> CUTGEN_DEVICE void apply(cutgen_tensor const* squares, Fragment& fragment) {
    zero_past_edge(fragment);
#pragma unroll
    for (int i = 0; i < Fragment::kSize; ++i) {
#pragma unroll
      for (int r = 0; r < Fragment::kRuns; ++r) {
        if (Fragment::template starts<kColumns>(i)) sums[r] = 0;
        sums[r] = fmaf(fragment(r, i), fragment(r, i), sums[r]);
        if (!Fragment::template ends<kColumns>(i)) continue;
        float const total = fragment.template reduce<kColumns>(sums[r], [](float a, float b) { return a + b; });
        fragment.template store_for_span<kColumns>(*squares, r, i, total);
      }
    }
  }
#endif
};

}  // namespace cutgen::step
