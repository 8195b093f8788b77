// Conversions between stored elements and the fp32 that epilogues compute in.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cutgen/abi.h>

#include <cutgen/types.hpp>

namespace cutgen {

template <Type T>
using Stored = std::conditional_t<T == Type::bf16, __nv_bfloat16, std::conditional_t<T == Type::fp16, __half, float>>;

// Two neighbouring elements, moved as one word.
template <Type T>
using Pair = std::conditional_t<T == Type::bf16, __nv_bfloat162, std::conditional_t<T == Type::fp16, __half2, float2>>;

template <Type T> CUTGEN_DEVICE Pair<T> to_pair(float first, float second) {
  if constexpr (T == Type::bf16) return __floats2bfloat162_rn(first, second);
  else if constexpr (T == Type::fp16) return __floats2half2_rn(first, second);
  else return make_float2(first, second);
}

template <Type T> CUTGEN_DEVICE Stored<T>* address(cutgen_tensor const& tensor, int row, int col, int batch) {
  return static_cast<Stored<T>*>(tensor.data) + row * tensor.row_stride + col * tensor.col_stride +
         batch * tensor.batch_stride;
}

// One element, or the tensor's `value` where it has no data.
template <Type T> CUTGEN_DEVICE float load(cutgen_tensor const& tensor, int row, int col, int batch) {
  return tensor.data ? float(*address<T>(tensor, row, col, batch)) : tensor.value;
}

}  // namespace cutgen
