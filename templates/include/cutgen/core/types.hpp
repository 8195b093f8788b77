// Element types and small helpers, shared by planners and kernels. Plain C++.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#ifdef __CUDACC__
#define CUTGEN_FN __host__ __device__ __forceinline__
#define CUTGEN_DEVICE __device__ __forceinline__
#else
#define CUTGEN_FN inline
#endif

namespace cutgen {

enum class Type { bf16, fp16, tf32, fp32, int32, int64, int8, e4m3, e5m2, uint8, int4, mxfp4, nvfp4 };
enum class Layout { row_major, col_major };

constexpr uint32_t kAllLanes = 0xffffffff;  // the mask of a whole warp

CUTGEN_FN constexpr int size_of(Type type) {
  return type == Type::bf16 || type == Type::fp16 ? 2 : type >= Type::int8 ? 1 : type == Type::int64 ? 8 : 4;
}

CUTGEN_FN constexpr Layout transposed(Layout layout) {
  return layout == Layout::row_major ? Layout::col_major : Layout::row_major;
}

template <class T> CUTGEN_FN constexpr T min(T a, T b) { return a < b ? a : b; }
template <class T> CUTGEN_FN constexpr T max(T a, T b) { return a < b ? b : a; }
template <class T> CUTGEN_FN constexpr T ceil_div(T a, std::common_type_t<T> b) { return (a + b - 1) / b; }
template <class T> CUTGEN_FN constexpr T round_up(T a, std::common_type_t<T> b) { return ceil_div(a, b) * b; }

template <int I> using Index = std::integral_constant<int, I>;

template <class F, int... I> CUTGEN_FN void for_each_index(F&& body, std::integer_sequence<int, I...>) {
  (body(Index<I>{}), ...);
}

// Calls `body` with 0 to N - 1, each as a compile-time constant.
template <int N, class F> CUTGEN_FN void static_for(F&& body) {
  for_each_index(body, std::make_integer_sequence<int, N>{});
}

}  // namespace cutgen
