// Division by a number that the planner knows. Plain C++.
#pragma once

#include <cutgen/core/types.hpp>

namespace cutgen {

// A GPU divides in some thirty dependent instructions, and this takes two. It is exact for dividends below 2^31.
struct Divisor {
  uint32_t value, multiplier, shift;

  Divisor() = default;

  CUTGEN_FN Divisor(uint32_t value) : value(value), shift(31) {
    while (uint64_t(1) << (shift - 31) < value) ++shift;
    multiplier = uint32_t(ceil_div(uint64_t(1) << shift, max(value, 1u)));
  }

  CUTGEN_FN friend uint32_t operator/(uint32_t n, Divisor by) { return uint64_t(n) * by.multiplier >> by.shift; }
  CUTGEN_FN friend uint32_t operator%(uint32_t n, Divisor by) { return n - n / by * by.value; }
};

}  // namespace cutgen
