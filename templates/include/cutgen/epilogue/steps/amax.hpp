// Raises a running maximum to the largest magnitude of the output.
#pragma once

#include <cutgen/epilogue/steps.hpp>
#ifdef __CUDACC__
#include <cutgen/epilogue/reductions.cuh>
#endif

namespace cutgen::step {

struct Amax : Step {
  static constexpr std::array<StepTensor, 1> kTensors{{{"amax"}}};

#ifdef __CUDACC__
  float largest = 0;

  template <class Fragment> CUTGEN_DEVICE void apply(cutgen_tensor const*, Fragment& fragment) {
    float of_runs[Fragment::kRuns];
    amax_of_runs(fragment, of_runs);
#pragma unroll
    for (int r = 0; r < Fragment::kRuns; ++r) {
      if (fragment.has_row(r)) largest = fmaxf(largest, of_runs[r]);
    }
  }

  // Floats that are not negative are in the order of their bits, so the result is exact.
  CUTGEN_DEVICE void end(cutgen_tensor const* amax) const {
    int const bits = __reduce_max_sync(kAllLanes, __float_as_int(largest));
    if (threadIdx.x % 32 == 0) atomicMax(static_cast<int*>(amax->data), bits);
  }
#endif
};

}  // namespace cutgen::step
