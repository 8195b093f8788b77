// One pipeline stage of a packed 4-bit weight on Hopper: its words, scales and zero points. Plain C++.
#pragma once

#include <cutgen/sm90/tensor_map.hpp>

namespace cutgen::w4 {

// `Rows` rows of the weight by `Depth` of K, from `Halves` separate matrices.
template <Type T, int Rows, int Depth, int Halves, int Group, bool HasZero> struct PackedTile {
  static constexpr Type kType = T;
  static constexpr bool kHasZero = HasZero;
  static constexpr int kRows = Rows, kDepth = Depth, kHalves = Halves, kHalfRows = Rows / Halves, kGroup = Group;

  // The words are slabs of [Rows][kLineBytes], swizzled at that width.
  static constexpr int kLineBytes = min(Depth / 2, sm90::kSwizzleBytes), kSlabs = Depth / 2 / kLineBytes;
  static constexpr auto kSwizzle = kLineBytes == 128  ? CU_TENSOR_MAP_SWIZZLE_128B
                                   : kLineBytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                                      : CU_TENSOR_MAP_SWIZZLE_32B;
  static constexpr int kBytes = Rows * Depth / 2;

  // Each half's scales are [kGroups][kHalfRows], and then so are its zero points. TMA writes to whole 128-byte lines.
  static constexpr int kGroups = max(Depth / Group, 1);
  static constexpr int kZeroOffset = round_up(2 * kGroups * kHalfRows, 128);
  static constexpr int kHalfTableBytes = kZeroOffset + HasZero * round_up(kGroups * kHalfRows, 128);
  static constexpr int kTableBytes = Halves * kHalfTableBytes;
  static constexpr int kLoadedBytes = kBytes + (2 + HasZero) * kGroups * Rows;

  static_assert(Depth >= 64 && (Depth & (Depth - 1)) == 0, "tile K must be a power of two from 64");

  struct Maps {
    CUtensorMap words[Halves], scales[Halves], zeros[Halves];
  };

  // `words` is rows by words; the others are groups by rows.
  static void bind(Planner& planner, View const& words, View const& scales, View const& zeros, Maps& maps, int half) {
    maps.words[half] = sm90::encode(planner, words, kLineBytes / 4, kHalfRows, kSwizzle);
    maps.scales[half] = sm90::encode(planner, scales, kHalfRows, kGroups, CU_TENSOR_MAP_SWIZZLE_NONE);
    if (HasZero) maps.zeros[half] = sm90::encode(planner, zeros, kHalfRows, kGroups, CU_TENSOR_MAP_SWIZZLE_NONE);
  }
};

}  // namespace cutgen::w4
