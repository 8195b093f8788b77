// Neighbouring elements as they are stored, which one access moves.
#pragma once

#include <cutgen/core/convert.cuh>

namespace cutgen {

// They stay packed until they are used, so nothing waits for their load, and they take fewer registers meanwhile.
template <Type T, int Count> struct alignas(min(16, Count* size_of(T))) Packed {
  static constexpr int kSize = size_of(T);
  using Element = std::conditional_t<kSize == 1, uint8_t, std::conditional_t<kSize == 2, uint16_t, uint32_t>>;

  std::conditional_t<(Count * kSize < 4), uint16_t, uint32_t> words[ceil_div(Count * kSize, 4)];

  CUTGEN_DEVICE Element bits(int i) const { return Element(words[i * kSize / 4] >> i * kSize % 4 * 8); }
  CUTGEN_DEVICE void merge(int i, Element bits) { words[i * kSize / 4] |= uint32_t(bits) << i * kSize % 4 * 8; }

  CUTGEN_DEVICE float operator[](int i) const {
    uint32_t const word = words[i * kSize / 4];
    if constexpr (T == Type::bf16) return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
    else if constexpr (T == Type::fp16) return __half2float(__ushort_as_half(bits(i)));
    else return __uint_as_float(word);
  }

  CUTGEN_DEVICE static Packed of(float const* values) {
    Packed packed;
#pragma unroll
    for (int i = 0; i < Count; i += kSize == 1 ? 4 : 2) {
      if constexpr (kSize == 1 && Count > 2) {
        packed.words[i / 4] =
            quantise<T>(values[i], values[i + 1]) | uint32_t(quantise<T>(values[i + 2], values[i + 3])) << 16;
      } else {
        Pair<T> const pair = to_pair<T>(values[i], values[i + 1]);
        memcpy(packed.words + i * kSize / 4, &pair, sizeof pair);
      }
    }
    return packed;
  }
};

}  // namespace cutgen
