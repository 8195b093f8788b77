// The packed form of a 2:4 weight, and the geometry of its tiles. Plain C++; docs/sparse.md describes the form.
#pragma once

#include <cutgen/core/abi.h>

#include <cutgen/core/types.hpp>

namespace cutgen::sparse {

constexpr int kFormat = 1;

// The weight is cut into units, each stored as wgmma reads it from shared memory. Any tile is then a few plain copies.
constexpr int kUnitRows = 64, kUnitDepth = 256;

// For 64 rows and `depth` of K.
CUTGEN_FN constexpr int value_bytes(Type type, int depth) { return kUnitRows * depth / 2 * size_of(type); }
CUTGEN_FN constexpr int metadata_bytes(int depth) { return kUnitRows * depth / 8; }

// The values or the metadata. Strides count bytes.
struct Units {
  char const* data;
  int64_t half_stride, row_stride, depth_stride;
};

struct Weight {
  Units values, metadata;
  int blocks;  // of 64 rows, in each half
};

// The weights of one pipeline stage: every block's values, then every block's metadata.
// The blocks come from `Halves` parts of the weight, and `Multicast` blocks of a cluster each fetch a part.
template <Type T, int Rows, int Depth, int Halves, int Multicast> struct WeightTile {
  static constexpr Type kType = T;
  static constexpr int kRows = Rows, kDepth = Depth, kHalves = Halves, kMulticast = Multicast;
  static constexpr int kBlocks = Rows / kUnitRows;
  static constexpr int kValueBytes = value_bytes(T, Depth), kMetadataBytes = metadata_bytes(Depth);
  static constexpr int kBytes = kBlocks * (kValueBytes + kMetadataBytes);

  static_assert(Rows % (kUnitRows * Halves) == 0 && kUnitDepth % Depth == 0, "a stage holds parts of whole units");
  static_assert(kBytes % 1024 == 0, "the swizzled tokens follow");

  using Maps = Weight;
};

}  // namespace cutgen::sparse
