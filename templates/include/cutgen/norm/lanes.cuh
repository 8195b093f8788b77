// Sums and maxima over the threads that share a row. Each of them ends with the same bits.
#pragma once

#include <cutgen/norm/plan.hpp>

namespace cutgen::norm {

// Two sums and a maximum. `kSums` and `kPeak` say which are in use.
template <int kSums, bool kAmax> struct RowReduction {
  float sums[2], amax;

  CUTGEN_DEVICE void exchange(int distance) {
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] += __shfl_xor_sync(~0u, sums[i], distance);
    if constexpr (kAmax) amax = fmaxf(amax, __shfl_xor_sync(~0u, amax, distance));
  }

  // Reduces over aligned groups of `lanes`, rounded up to a power of two, and a warp at most.
  CUTGEN_DEVICE void over_lanes(uint32_t lanes) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      if (distance < lanes) exchange(distance);
    }
  }

  // Every thread of the block calls this. Each instantiation has its own scratch, and a kernel uses it only once, so no
  // barrier has to protect the scratch from its next use.
  CUTGEN_DEVICE void over_row() {
    __shared__ float scratch[kSums + kAmax][kMaxThreads / 32];
    if (blockDim.x <= 32) return over_lanes(blockDim.x);
    over_lanes(32);
    uint32_t const warps = blockDim.x / 32, first = threadIdx.y * warps;
    if (threadIdx.x % 32 == 0) {
#pragma unroll
      for (int i = 0; i < kSums; ++i) scratch[i][first + threadIdx.x / 32] = sums[i];
      if constexpr (kAmax) scratch[kSums][first + threadIdx.x / 32] = amax;
    }
    uint32_t const source = threadIdx.x & ~0u >> __clz(warps - 1);
    __syncthreads();  // every warp's value is written before any is read
#pragma unroll
    for (int i = 0; i < kSums; ++i) sums[i] = source < warps ? scratch[i][first + source] : 0.0f;
    if constexpr (kAmax) amax = source < warps ? scratch[kSums][first + source] : 0.0f;
    over_lanes(warps);
  }
};

}  // namespace cutgen::norm
