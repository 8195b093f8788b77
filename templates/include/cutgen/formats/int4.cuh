// Turns packed 4-bit weights into (value - zero) * scale, rounded once to bf16 or fp16.
#pragma once

#include <cutgen/formats/decoded/converter.cuh>
#include <cutgen/formats/int4.hpp>

namespace cutgen::decoded {

// Converts one group of one row. A word holds four pairs: pair P is at bits 4P and 16 + 4P.
//
// A word costs one shift, four masks, and four or eight FMAs, because each byte's high nibble is used where it lies.
// In fp16, the low nibble goes into the mantissa of 1024 and the high nibble into that of 64, where each has a unit
// of 1. bf16's mantissa has only 7 bits, but a byte alone reads as a multiple of 2^-133, since subnormals run on into
// the first binade. No bf16 is large enough to undo that, so the kernel scales its accumulators by `kFactor`.
template <int GroupSize, bool kHasZero, Type T> class Converter<format::Int4<GroupSize, kHasZero>, T> {
  // Without zero points the offset is 8 times the scale, which is exact, so one FMA both subtracts and scales.
  static constexpr bool kSingleFma = T == Type::bf16 && !kHasZero;
  static constexpr int kShortfall = T == Type::fp16 ? 0 : kSingleFma ? 24 : 6;

  CUTGEN_DEVICE static constexpr uint32_t bf16_power(int exponent) { return (127 + exponent << 7) * kBoth; }

  uint32_t scale_[2], offset_[2];  // for the low nibble and the high one

 public:
  static constexpr float kFactor = 1 << kShortfall;

  Converter() = default;

  // `scale` is the bits of a T.
  CUTGEN_DEVICE Converter(uint16_t scale, uint16_t zero) {
    scale_[0] = scale_[1] = both(scale);
    if constexpr (kSingleFma) {
      offset_[0] = offset_[1] = times<T>(both(scale), kNegative | bf16_power(3 - kShortfall));
      scale_[0] = times<T>(both(scale), bf16_power(133 - kShortfall));
      scale_[1] = times<T>(both(scale), bf16_power(129 - kShortfall));
    } else if constexpr (T == Type::bf16) {
      offset_[0] = offset_[1] = times<T>(both(zero), kNegative | bf16_power(133 - kShortfall));
    } else {
      if (!kHasZero) zero = 8;
      offset_[0] = (0xe400u + zero) * kBoth;       // -(1024 + zero)
      offset_[1] = (0xd400u + 16 * zero) * kBoth;  // -(64 + zero)
    }
  }

  template <int P> CUTGEN_DEVICE uint32_t pair(uint32_t word, int) const {
    constexpr int kHigh = P % 2;
    constexpr uint32_t kMask = (kHigh ? 0xf0 : 0x0f) * kBoth;
    if (P >= 2) word >>= 8;
    if constexpr (kSingleFma) {
      return fma_pair<T>(word & kMask, scale_[kHigh], offset_[kHigh]);
    } else if constexpr (T == Type::bf16) {
      return times<T>(fma_pair<T>(word & kMask, bf16_power(133 - 4 * kHigh - kShortfall), offset_[kHigh]),
                      scale_[kHigh]);
    } else {
      uint32_t const biased = mask_and_set(word, kMask, (kHigh ? 0x5400 : 0x6400) * kBoth);
      return times<T>(fma_pair<T>(biased, 0x3c00 * kBoth, offset_[kHigh]), scale_[kHigh]);
    }
  }
};

}  // namespace cutgen::decoded
