// The header of the same name, as the PTX manual describes its instructions.
#pragma once

#include <cutgen/sm80/instructions.cuh>

namespace cutgen::decoded {

template <Type T> uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  auto const half = [&](int shift) -> uint32_t {
    auto const value = [&](uint32_t bits) { return double(sm80::value_of_bits<T>(bits >> shift)); };
    double const result = value(a) * value(b) + value(c);
    return T == Type::bf16 ? __nv_bfloat16_raw(__double2bfloat16(result)).x : __half_raw(__double2half(result)).x;
  };
  return half(0) | half(16) << 16;
}

inline uint32_t both(uint16_t bits) { return bits * 0x10001u; }
inline uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) { return word & mask | bits; }
template <int First> uint32_t spread(uint32_t word) { return word >> 8 * First & 0xff | (word >> 8 * First & 0xff00) << 8; }

}  // namespace cutgen::decoded
