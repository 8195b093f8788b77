// The simplest fragment that epilogue/steps.hpp describes: neighbouring lanes share a span of one row equally.
#pragma once

#include <cutgen/epilogue/reductions.cuh>

namespace cutgen {

template <int Size> struct LaneFragment {
  static constexpr int kRuns = 1, kSize = Size;
  float values[kSize];
  float* scale;  // null unless this thread stores its span's

  CUTGEN_DEVICE float& operator()(int, int i) { return values[i]; }
  CUTGEN_DEVICE static constexpr bool valid(int, int) { return true; }
  CUTGEN_DEVICE static constexpr bool is_whole() { return true; }

  template <int Span, class Join> CUTGEN_DEVICE float reduce(float value, Join join) const {
    return reduce_lanes<Span / kSize, true>(value, join);
  }

  template <int Span> CUTGEN_DEVICE void store_for_span(cutgen_tensor const&, int, int, float value) const {
    if (scale) *scale = value;
  }
};

}  // namespace cutgen
