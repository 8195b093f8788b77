// Rounds results to 8 bits. A real value is the stored one times its scale.
#pragma once

#include <cuda_fp8.h>

#include <cutgen/core/types.hpp>

namespace cutgen {

// Two values, already divided by their scale, rounded to nearest and saturated. The first is the low byte.
template <Type T> CUTGEN_DEVICE uint16_t quantise(float first, float second) {
  if constexpr (T == Type::int8) {
    uint32_t bytes;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;"
        : "=r"(bytes)
        : "r"(__float2int_rn(second)), "r"(__float2int_rn(first)));
    return uint16_t(bytes);
  } else {
    return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, T == Type::e4m3 ? __NV_E4M3 : __NV_E5M2);
  }
}

}  // namespace cutgen
