// 4-bit integers, with a scale and perhaps a zero point for each group along K. Plain C++; int4.cuh converts them.
#pragma once

#include <cutgen/formats/decoded.hpp>

namespace cutgen::format {

template <int GroupSize, bool HasZeros> struct Int4 : Nibbles {
  static constexpr int kTensors = 1 + HasZeros, kSpan = GroupSize, kEntryBytes = 2;
  static constexpr bool kHasZeros = HasZeros;
};

}  // namespace cutgen::format
