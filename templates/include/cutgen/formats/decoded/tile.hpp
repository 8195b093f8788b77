// One pipeline stage of a weight that is decoded in registers, on Hopper: its values, scales and zero points. Plain
// C++.
#pragma once

#include <cutgen/sm90/tensor_map.hpp>

namespace cutgen::decoded {

// `Rows` rows of the weight by `Depth` of K, from `Halves` separate matrices. They are decoded to T.
template <class Format_, Type T, int Rows, int Depth, int Halves> struct Tile {
  using Format = Format_;
  static constexpr Type kType = T;
  static constexpr int kRows = Rows, kDepth = Depth, kHalves = Halves, kHalfRows = Rows / Halves;

  // The values are slabs of [Rows][kLineBytes], swizzled at that width.
  static constexpr int kRowBytes = Depth * Format::kBits / 8, kBytes = Rows * kRowBytes;
  static constexpr int kLineBytes = min(kRowBytes, sm90::kSwizzleBytes), kSlabs = kRowBytes / kLineBytes;
  static constexpr int kLineElements = kLineBytes / size_of(Format::kStored);
  static constexpr auto kSwizzle = kLineBytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                   : kLineBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                      : CU_TENSOR_MAP_SWIZZLE_32B;

  // Each half's scales are [kSpans][kHalfRows], and then so are its zero points. TMA writes to whole 128-byte lines.
  static constexpr int kSpans = max(Depth / Format::kSpan, 1);
  static constexpr int kZeroOffset = round_up(Format::kEntryBytes * kSpans * kHalfRows, 128);
  static constexpr int kHalfTableBytes = kZeroOffset + Format::kHasZeros * round_up(kSpans * kHalfRows, 128);
  static constexpr int kTableBytes = Halves * kHalfTableBytes;
  static constexpr int kLoadedBytes = kBytes + (Format::kEntryBytes + Format::kHasZeros) * kSpans * Rows;

  static_assert(Depth >= 64 && (Depth & (Depth - 1)) == 0, "tile K must be a power of two from 64");

  struct Tables {
    CUtensorMap values[Halves], scales[Halves], zeros[Halves];
  };
  struct Blocks {
    CUtensorMap values[Halves];
    View scales[Halves];  // read directly, since a warp's rows share each one
  };
  using Maps = std::conditional_t<(Format::kEntryBytes > 0), Tables, Blocks>;

  // `values` is rows by stored elements, and the others are spans of K by rows.
  static void bind(Planner& planner, View const& values, View const& scales, View const& zeros, Maps& maps, int half) {
    auto const table = [&](View const& view) {
      return sm90::encode(planner, view, kHalfRows, kSpans, CU_TENSOR_MAP_SWIZZLE_NONE);
    };
    maps.values[half] = sm90::encode(planner, values, kLineElements, kHalfRows, kSwizzle);
    if constexpr (Format::kEntryBytes > 0) maps.scales[half] = table(scales);
    else maps.scales[half] = scales;
    if constexpr (Format::kHasZeros) maps.zeros[half] = table(zeros);
  }
};

}  // namespace cutgen::decoded
