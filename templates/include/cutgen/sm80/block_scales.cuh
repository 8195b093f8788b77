// FP8's scales for each 128 of K. They travel in the stages, and scale the partial accumulators during promotion.
#pragma once

#include <cutgen/sm80/instructions.cuh>
#include <cutgen/sm80/scale_tiles.hpp>

namespace cutgen::sm80 {

template <class Shape> struct BlockScales {
  using Tile = typename Shape::ScaleTile;
  static constexpr int kHalves = Shape::kHalves, kRows = Shape::kWarpM / 8, kSlabKBlocks = kScaleBlock / 32;

  BlockSources const& from;
  int batch, row, col, k;            // of the next stage to fill
  int own_row, own_col;              // this thread's first scale of each operand, within a stage
  float rows[kRows], cols[kHalves];  // read one K block ahead
  float factors[kHalves][kRows];

  CUTGEN_DEVICE BlockScales(BlockSources const& from, Corner const& tile, Corner const& warp)
      : from(from), batch(tile.batch), row(tile.row), col(tile.col), k(tile.k) {
    int const slab = warp.k / kScaleBlock * Tile::kSlabWords;
    own_row = slab + warp.row + threadIdx.x % 32 / 4;
    own_col = slab + Tile::kOfRows + warp.col / Tile::kWarpCols * kHalves;
  }

  // Past an edge, the last scale is copied again.
  CUTGEN_DEVICE void fill(char* to) {
#pragma unroll
    for (int first = 0; first < Tile::kWords; first += Shape::kThreads) {
      int const word = first + threadIdx.x, i = word % Tile::kSlabWords, j = i - Tile::kOfRows;
      int const block = min(k / kScaleBlock + word / Tile::kSlabWords, from.blocks - 1);
      int const n =
          min(col + j / kHalves * Tile::kWarpCols, from.cols - 1) + j % kHalves * round_up(from.cols, kScaleBlock);
      int64_t const offset = j < 0 ? min(row + i, from.rows - 1) * from.a.row_stride + block * from.a.col_stride
                                   : block * from.b.row_stride + n / kScaleBlock * from.b.col_stride;
      float const* const scales = static_cast<float const*>(j < 0 ? from.a.data : from.b.data) +
                                  batch * (j < 0 ? from.a.batch_stride : from.b.batch_stride);
      if (word < Tile::kWords) copy_word_async(to + 4 * word, scales + offset);
    }
    k += Shape::kTileK;
  }

  CUTGEN_DEVICE void read(char const* tile, int k_block) {
    if (k_block % kSlabKBlocks) return;
    float const* const slab = reinterpret_cast<float const*>(tile) + k_block / kSlabKBlocks * Tile::kSlabWords;
#pragma unroll
    for (int i = 0; i < kRows; ++i) rows[i] = Tile::kOfRows ? slab[own_row + 8 * i] : 1.0f;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) cols[half] = Tile::kOfCols ? slab[own_col + half] : 1.0f;
  }

  CUTGEN_DEVICE void begin(int k_block) {
    if (k_block % kSlabKBlocks) return;
#pragma unroll
    for (int i = 0; i < kHalves * kRows; ++i) factors[i / kRows][i % kRows] = cols[i / kRows] * rows[i % kRows];
  }

  // Returns the scale of accumulator `i` of the MMA at (`m`, `n`) in the warp's tile.
  CUTGEN_DEVICE float factor(int m, int n, int i) const { return factors[n % kHalves][2 * m + i / 2]; }
};

}  // namespace cutgen::sm80
