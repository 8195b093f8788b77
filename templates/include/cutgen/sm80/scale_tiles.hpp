// The scales that change along K: where they are in global memory, and their share of a stage. Plain C++.
#pragma once

#include <cutgen/epilogue/steps.hpp>
#include <cutgen/sm80/tile.hpp>

namespace cutgen::sm80 {

// The origin of a block's tile within the problem, or of a warp's tile within the block's.
struct Corner {
  int row, col, k, batch = 0;
};

struct NoScaleTile {
  using Sources = Empty;
  static constexpr int kBytes = 0;
};

// `cols` are the output's, and up's blocks of scales follow gate's.
struct BlockSources {
  cutgen_tensor a, b;
  int rows, cols, blocks;
};

// For each slab of 128 along K: a scale for each row, and then one for each half of each warp's columns.
template <int Rows, int Cols, int WarpCols, int Halves, int Depth, bool OfA, bool OfB> struct BlockScaleTile {
  using Sources = BlockSources;
  static constexpr int kWarpCols = WarpCols, kOfRows = OfA ? Rows : 0, kOfCols = OfB ? Cols / WarpCols * Halves : 0;
  static constexpr int kSlabWords = kOfRows + kOfCols, kWords = ceil_div(Depth, kScaleBlock) * kSlabWords;
  static constexpr int kBytes = 4 * kWords;
};

// A line is one span's entries, for one half of the weight.
struct GroupSources {
  Lines scales[2], zeros[2];
  int spans, cols;
};

// A 4-bit format's scales as [span][half][column], and then its zero points in the same order.
template <class Format_, int Cols, int Depth> struct GroupScaleTile {
  using Format = Format_;
  using Sources = GroupSources;
  static constexpr int kSpans = ceil_div(Depth, Format::kSpan);
  static constexpr int kScaleBytes = Format::kEntryBytes * kSpans * Cols;
  static constexpr int kBytes = kScaleBytes + Format::kHasZeros * kSpans * Cols;
};

}  // namespace cutgen::sm80
