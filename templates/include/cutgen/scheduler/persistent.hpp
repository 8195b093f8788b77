// The order in which persistent clusters visit output tiles. Plain C++.
#pragma once

#include <cutgen/core/types.hpp>
#include <cutgen/scheduler/work.hpp>

namespace cutgen {

struct TileCoord {
  int row, col, batch;
};

// The grid of tiles is cut into bands `band` tiles wide, each walked lengthwise, alternate ones backwards.
// The tiles in flight then form a compact block whose operands stay in L2.
struct TileScheduler {
  uint32_t length, breadth, band, count;
  bool along_rows;

  static TileScheduler make(int64_t rows, int64_t cols, int64_t batch, bool along_rows, int band) {
    return {uint32_t(along_rows ? rows : cols), uint32_t(along_rows ? cols : rows), uint32_t(band),
            uint32_t(rows * cols * batch), along_rows};
  }

  CUTGEN_FN TileCoord operator[](uint32_t index) const {
    uint32_t const batch = index / (length * breadth), in_batch = index % (length * breadth);
    uint32_t const which = in_batch / (length * band), in_band = in_batch % (length * band);
    uint32_t const width = min(band, breadth - which * band);
    int const across = which * band + in_band % width;
    int const along = which % 2 ? length - 1 - in_band / width : in_band / width;
    return along_rows ? TileCoord{along, across, int(batch)} : TileCoord{across, along, int(batch)};
  }

  // Returns the work of one block, whose tile is Rows x Cols. `index` counts the tiles of whole clusters.
  template <int Rows, int Cols, class Cluster>
  CUTGEN_FN WorkWith<int const&> work(uint32_t index, Cluster const& cluster, int const& k_tiles) const {
    TileCoord const tile = (*this)[index];
    return {(tile.row * Cluster::kRows + cluster.row) * Rows, (tile.col * Cluster::kCols + cluster.col) * Cols,
            tile.batch, 0, k_tiles};
  }
};

}  // namespace cutgen
