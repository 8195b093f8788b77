// The scales and zero points of 4-bit weights. They travel in the stages, and convert the weights in registers.
#pragma once

#include <cutgen/formats/decoded/converter.cuh>
#include <cutgen/sm80/instructions.cuh>
#include <cutgen/sm80/scale_tiles.hpp>

namespace cutgen::sm80 {

template <class Shape> struct GroupScales {
  using Tile = typename Shape::ScaleTile;
  using Format = typename Tile::Format;
  using Converter = decoded::Converter<Format, Shape::TileA::kType>;
  static constexpr int kHalves = Shape::kHalves, kCols = Shape::kOutCols, kBlocksN = Shape::kWarpN / 8;
  static constexpr int kSpanKBlocks = Format::kSpan / 16;

  GroupSources const& from;
  int batch, col, k;                        // of the next stage to fill
  int own;                                  // this thread's first scale, within a stage
  decoded::Entry<Format> scales[kBlocksN];  // read one K block ahead
  uint16_t zeros[kBlocksN];
  Converter converters[kBlocksN];

  CUTGEN_DEVICE GroupScales(GroupSources const& from, Corner const& tile, Corner const& warp)
      : from(from),
        batch(tile.batch),
        col(tile.col),
        k(tile.k),
        own(warp.k / Format::kSpan * kHalves * kCols + warp.col + threadIdx.x % 32 / 4) {}

  // Whatever is past an edge becomes zero, and with it the weights.
  template <int Size> CUTGEN_DEVICE void copy(char* to, Lines const (&sources)[2]) const {
    constexpr int kPerChunk = kChunkBytes / Size, kLineChunks = kCols / kPerChunk;
    constexpr int kChunks = Tile::kSpans * kHalves * kLineChunks;
#pragma unroll
    for (int first = 0; first < kChunks; first += Shape::kThreads) {
      uint32_t const chunk = first + threadIdx.x, line = chunk / kLineChunks;
      int const span = uint32_t(k) / Format::kSpan + line / kHalves, n = col + chunk % kLineChunks * kPerChunk;
      Lines const& source = sources[line % kHalves];
      int const count = span < from.spans ? min(max(from.cols - n, 0), kPerChunk) : 0;
      char const* const start = source.data + batch * source.batch_stride + span * source.pitch + int64_t(n) * Size;
      if (chunk < kChunks) copy_async(to + chunk * kChunkBytes, start, count * Size);
    }
  }

  CUTGEN_DEVICE void fill(char* to) {
    copy<Format::kEntryBytes>(to, from.scales);
    if constexpr (Format::kHasZeros) copy<1>(to + Tile::kScaleBytes, from.zeros);
    k += Shape::kTileK;
  }

  CUTGEN_DEVICE void read(char const* tile, int k_block) {
    if (k_block % kSpanKBlocks) return;
#pragma unroll
    for (int n = 0; n < kBlocksN; ++n) {
      int const at = own + (k_block / kSpanKBlocks * kHalves + n % kHalves) * kCols + n / kHalves * 8;
      scales[n] = reinterpret_cast<decoded::Entry<Format> const*>(tile)[at];
      zeros[n] = Format::kHasZeros ? uint8_t(tile[Tile::kScaleBytes + at]) : 0;
    }
  }

  CUTGEN_DEVICE void begin(int k_block) {
    if (k_block % kSpanKBlocks) return;
#pragma unroll
    for (int n = 0; n < kBlocksN; ++n) converters[n] = {scales[n], zeros[n]};
  }

  // Returns one K block's fragment of column block `n`, from its two words, which hold four K blocks.
  CUTGEN_DEVICE uint2 weights(uint32_t const* words, int n, int k_block) const {
    uint32_t const word = words[k_block / 2 % 2];
    int const k = k_block / 2 * 32 % Format::kSpan;
    if (k_block % 2) return {converters[n].template pair<2>(word, k), converters[n].template pair<3>(word, k)};
    return {converters[n].template pair<0>(word, k), converters[n].template pair<1>(word, k)};
  }
};

}  // namespace cutgen::sm80
