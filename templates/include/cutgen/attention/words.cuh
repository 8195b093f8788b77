// Two 16-bit elements in one register, as the tensor cores take them.
#pragma once

#include <cuda_fp8.h>

#include <cutgen/core/convert.cuh>

namespace cutgen::attention {

template <Type T> CUTGEN_DEVICE uint32_t packed(float first, float second) {
  auto const pair = to_pair<T>(first, second);
  return reinterpret_cast<uint32_t const&>(pair);
}

// Every FP8 value is exact in both 16-bit types.
template <class Spec> CUTGEN_DEVICE uint32_t widened(uint16_t two) {
  __half2 const halves = __nv_cvt_fp8x2_to_halfraw2(two, Spec::kTypeCache == Type::e4m3 ? __NV_E4M3 : __NV_E5M2);
  if constexpr (Spec::kType == Type::fp16) return reinterpret_cast<uint32_t const&>(halves);
  else return packed<Spec::kType>(__low2float(halves), __high2float(halves));
}

}  // namespace cutgen::attention
