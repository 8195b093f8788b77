// Conversions between stored elements and the fp32 that epilogues compute in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cutgen/core/abi.h>

#include <cutgen/core/types.hpp>

namespace cutgen {

// An 8-bit element is only ever stored, so it is a plain byte.
template <Type T> struct Elements {
  using One = std::conditional_t<size_of(T) == 1, uint8_t, std::conditional_t<T == Type::int32, int, float>>;
  using Two = std::conditional_t<size_of(T) == 1, uchar2, std::conditional_t<T == Type::int32, int2, float2>>;
};
template <> struct Elements<Type::int64> {
  using One = int64_t;
};
template <> struct Elements<Type::bf16> {
  using One = __nv_bfloat16;
  using Two = __nv_bfloat162;
};
template <> struct Elements<Type::fp16> {
  using One = __half;
  using Two = __half2;
};

template <Type T> using Stored = typename Elements<T>::One;
template <Type T> using Pair = typename Elements<T>::Two;  // two neighbours, moved as one word

// Rounds and saturates two values, already divided by their scale, to 8 bits. The first becomes the low byte.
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

// An int32 output keeps the bits as they are, because they hold an integer accumulator that fp32 could round.
template <Type T> CUTGEN_DEVICE Pair<T> to_pair(float first, float second) {
  if constexpr (T == Type::bf16) return __floats2bfloat162_rn(first, second);
  else if constexpr (T == Type::fp16) return __floats2half2_rn(first, second);
  else if constexpr (T == Type::int32) return make_int2(__float_as_int(first), __float_as_int(second));
  else if constexpr (size_of(T) == 4) return make_float2(first, second);
  else {
    uint16_t const bytes = quantise<T>(first, second);
    return reinterpret_cast<uchar2 const&>(bytes);
  }
}

// Converts an accumulator to the float that an epilogue takes.
template <Type Out> CUTGEN_DEVICE float value_of(float value) { return value; }
template <Type Out> CUTGEN_DEVICE float value_of(uint32_t value) {
  return Out == Type::int32 ? __uint_as_float(value) : float(int(value));
}

template <Type T> CUTGEN_DEVICE Stored<T>* address(cutgen_tensor const& tensor, int row, int col, int batch) {
  return static_cast<Stored<T>*>(tensor.data) + row * tensor.row_stride + col * tensor.col_stride +
         batch * tensor.batch_stride;
}

// Returns one element, or the tensor's `value` if it has no data.
template <Type T> CUTGEN_DEVICE float load(cutgen_tensor const& tensor, int row, int col, int batch) {
  return tensor.data ? float(*address<T>(tensor, row, col, batch)) : tensor.value;
}

}  // namespace cutgen
