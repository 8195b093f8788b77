// What an epilogue works out across a row, or across the whole output.
#pragma once

#include <cutgen/core/convert.cuh>
#include <cutgen/epilogue/steps.hpp>

namespace cutgen {

// Returns the mask of this thread's aligned group of `Lanes` lanes.
template <int Lanes, bool kWholeWarpCalls> CUTGEN_DEVICE uint32_t lane_mask() {
  return kWholeWarpCalls ? kAllLanes : kAllLanes >> (32 - Lanes) << (threadIdx.x % 32 / Lanes * Lanes);
}

// Reduces a value over such a group. All of its lanes call it, and all get the same bits.
template <int Lanes, bool kWholeWarpCalls = false, class T, class Join>
CUTGEN_DEVICE T reduce_lanes(T value, Join join) {
  uint32_t const group = lane_mask<Lanes, kWholeWarpCalls>();
#pragma unroll
  for (int distance = 1; distance < Lanes; distance *= 2) value = join(value, __shfl_xor_sync(group, value, distance));
  return value;
}

template <int Lanes, bool kWholeWarpCalls = false> CUTGEN_DEVICE float sum_lanes(float value) {
  return reduce_lanes<Lanes, kWholeWarpCalls>(value, [](float a, float b) { return a + b; });
}

// Returns a row's mean square, from its partial sums. `squares.value` is the row's length. Four lanes share the work.
CUTGEN_DEVICE float mean_square(cutgen_tensor const& squares, int row, int batch) {
  int const parts = ceil_div(int(squares.value), kSquaresBlock);
  float const* at = address<Type::fp32>(squares, row, threadIdx.x % 4, batch);
  float sum = 0;
#pragma unroll 8
  for (int part = threadIdx.x % 4; part < parts; part += 4, at += 4 * squares.col_stride) sum += *at;
  return sum_lanes<4>(sum) / fmaxf(squares.value, 1);
}

// Finds the largest magnitude in each run of a fragment. A NaN does not count.
template <class Fragment> CUTGEN_DEVICE void amax_of_runs(Fragment& fragment, float (&largest)[Fragment::kRuns]) {
  auto const measure = [&](bool is_whole) {
#pragma unroll
    for (int i = 0; i < Fragment::kSize; ++i) {
#pragma unroll
      for (int r = 0; r < Fragment::kRuns; ++r) {
        if (i == 0) largest[r] = 0;
        if (is_whole || fragment.valid(r, i)) largest[r] = fmaxf(largest[r], fabsf(fragment(r, i)));
      }
    }
  };
  if (fragment.is_whole()) measure(true);
  else measure(false);
}

}  // namespace cutgen
