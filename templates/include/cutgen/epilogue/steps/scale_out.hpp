// Divides an 8-bit output by its scale: a given one, or one that takes the largest magnitude to the top of the type.
#pragma once

#include <cutgen/epilogue/steps.hpp>
#ifdef __CUDACC__
#include <cutgen/epilogue/reductions.cuh>
#endif

namespace cutgen {

enum class Scaling { none, tensor, row, block };

namespace step {

template <Scaling How, Type Out> struct ScaleOut : Step {
  static constexpr int kColumns = How == Scaling::block ? kScaleBlock : 1;
  static constexpr std::array<StepTensor, 1> kTensors{
      {{"out_scale", How == Scaling::block ? kScaleBlock : 0, How == Scaling::tensor}}};

#ifdef __CUDACC__
  float scale = 1;  // the tensor's; or the row's, which a kernel that holds whole rows sets with `scale_for`

  // The floor gives a block of zeros a scale too.
  CUTGEN_DEVICE static float scale_for(float amax) {
    constexpr float kLargest = Out == Type::e4m3 ? 448.0f : Out == Type::e5m2 ? 57344.0f : 127.0f;
    return fmaxf(amax, 1e-10f) * (1.0f / kLargest);
  }

  CUTGEN_DEVICE void begin(cutgen_tensor const* given) {
    if constexpr (How == Scaling::tensor) scale = load<Type::fp32>(*given, 0, 0, 0);
  }

  // With block scales, each run lies within one block.
  template <class Fragment> CUTGEN_DEVICE void apply(cutgen_tensor const* scales, Fragment& fragment) const {
    float largest[Fragment::kRuns];
    if constexpr (How == Scaling::block) amax_of_runs(fragment, largest);
#pragma unroll
    for (int r = 0; r < Fragment::kRuns; ++r) {
      float own = scale;
      if constexpr (How == Scaling::block) {
        own = scale_for(fragment.template reduce<kColumns>(largest[r], [](float a, float b) { return fmaxf(a, b); }));
        fragment.template store_for_span<kColumns>(*scales, r, 0, own);
      }
      float const inverse = 1 / own;
#pragma unroll
      for (int i = 0; i < Fragment::kSize; ++i) fragment(r, i) *= inverse;
    }
  }
#endif
};

}  // namespace step
}  // namespace cutgen
