// Turns packed e2m1 weights into value * scale in bf16 or fp16.
#pragma once

#include <cuda_fp16.h>

#include <cutgen/formats/decoded/converter.cuh>
#include <cutgen/formats/fp4.hpp>

namespace cutgen::decoded {

// With its sign at bit 15 and its other bits at 8, 7 and 6, an e2m1 value reads as a bf16 that is 2^126 times too
// small, subnormals included. A word's bits are dealt out so that five shifts and five masks put all four pairs there,
// and one multiplication then scales each pair. docs/fp4.md has the order.
template <int GroupSize, Type T> class Converter<format::Fp4<GroupSize>, T> {
  static constexpr bool kIsMx = GroupSize == 32;
  static constexpr int kShortfall = T == Type::bf16 ? 24 : 0;  // no bf16 holds a scale times 2^126

  uint32_t scales_[kIsMx ? 1 : 2];  // each has two groups'

  // MXFP4's byte is an exponent with fp32's bias. NVFP4's is fp16's exponent and three bits of its mantissa.
  CUTGEN_DEVICE static uint32_t two_scales(uint32_t bytes) {
    if constexpr (T == Type::bf16) {
      return (bytes << (kIsMx ? 7 : 4)) + ((kIsMx ? 0 : 127 - 15) + 126 - kShortfall << 7) * kBoth;
    } else if constexpr (kIsMx) {
      __half2_raw const rounded = __floats2half2_rn(__uint_as_float(bytes << 23), __uint_as_float(bytes >> 16 << 23));
      return rounded.x | uint32_t(rounded.y) << 16;
    } else {
      return bytes << 7;
    }
  }

  template <int P> CUTGEN_DEVICE static uint32_t bits(uint32_t word) {
    constexpr uint32_t kMask = 0x81c0 * kBoth, kHighExponent = 0x100 * kBoth;
    if constexpr (P == 0) return word & kMask;
    else if constexpr (P == 1) return word << 4 & kMask;
    else if constexpr (P == 2) return (word >> 6 | word << 26) & kMask;
    else return mask_and_set(word << 6, kMask ^ kHighExponent, word >> 2 & kHighExponent);
  }

 public:
  static constexpr float kFactor = 1 << kShortfall;

  Converter() = default;

  CUTGEN_DEVICE Converter(uint32_t entry, uint16_t) {
    scales_[0] = two_scales(spread<0>(entry));
    if constexpr (!kIsMx) scales_[1] = two_scales(spread<2>(entry));
  }

  template <int P> CUTGEN_DEVICE uint32_t pair(uint32_t word, int k) const {
    int const group = (k + 8 * P) / GroupSize;
    uint32_t values = bits<P>(word);
    // fp16 wants those three bits at 11, 10 and 9, and has the range to give the values their real size.
    if constexpr (T == Type::fp16) values = times<T>(values * 9 & 0x8e00 * kBoth, (15 + 14 << 10) * kBoth);
    return times<T>(values, both(uint16_t(scales_[group / 2] >> group % 2 * 16)));
  }
};

}  // namespace cutgen::decoded
