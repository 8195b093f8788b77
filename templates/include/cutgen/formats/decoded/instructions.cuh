// The instructions that decode weights. They exist on every chip from sm_80 on.
#pragma once

#include <cutgen/core/types.hpp>

namespace cutgen::decoded {

// a * b + c on two 16-bit floats at once, rounded once. Subnormals count, and cost nothing.
template <Type T> CUTGEN_DEVICE uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t result;
  if constexpr (T == Type::bf16) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

// Returns the value in both halves of a word. As this PTX, it folds into the instruction that uses it.
CUTGEN_DEVICE uint32_t both(uint16_t bits) {
  uint32_t result;
  asm("mov.b32 %0, {%1, %1};" : "=r"(result) : "h"(bits));
  return result;
}

// (word & mask) | bits. Written in C++, its two constants would make it two instructions.
CUTGEN_DEVICE uint32_t mask_and_set(uint32_t word, uint32_t mask, uint32_t bits) {
  uint32_t result;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(result) : "r"(word), "r"(mask), "r"(bits));
  return result;
}

// Returns bytes `First` and `First + 1` of a word, each in the low bits of a half.
template <int First> CUTGEN_DEVICE uint32_t spread(uint32_t word) {
  return __byte_perm(word, 0, 0x4140 + 0x101 * First);
}

}  // namespace cutgen::decoded
