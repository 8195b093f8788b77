// The order in which persistent clusters visit output tiles. Plain C++.
#pragma once

#include <cutgen/core/divisor.hpp>
#include <cutgen/scheduler/work.hpp>

namespace cutgen {

struct TileCoord {
  int row, col, batch;
};

// The grid of tiles is cut into bands `band` tiles wide, each walked lengthwise, alternate ones backwards.
// The tiles in flight then form a compact block whose operands stay in L2. A `Count` is a Divisor or an integer.
template <class Count> struct TileOrder {
  Count per_batch, per_band, widths[2];  // of a whole band, and of a narrower last one
  uint32_t length, band, whole_bands, count;
  bool along_rows;

  CUTGEN_FN static TileOrder make(uint32_t rows, uint32_t cols, uint32_t batch, bool along_rows, uint32_t band) {
    uint32_t const length = along_rows ? rows : cols, breadth = along_rows ? cols : rows, area = rows * cols;
    return {area, length * band, {band, breadth % band}, length, band, breadth / band, area * batch, along_rows};
  }

  CUTGEN_FN TileCoord operator[](uint32_t index) const {
    uint32_t const batch = index / per_batch, in_batch = index % per_batch;
    uint32_t const which = in_batch / per_band, in_band = in_batch % per_band;
    Count const width = which < whole_bands ? widths[0] : widths[1];
    int const across = which * band + in_band % width;
    int const along = which % 2 ? length - 1 - in_band / width : in_band / width;
    return along_rows ? TileCoord{along, across, int(batch)} : TileCoord{across, along, int(batch)};
  }

  // Returns the work of one block, whose tile is `rows` x `cols`. `index` counts the tiles of whole clusters.
  template <class Cluster>
  CUTGEN_FN WorkWith<int const&> work(uint32_t index, Cluster const& cluster, int rows, int cols,
                                      int const& k_tiles) const {
    TileCoord const tile = (*this)[index];
    return {(tile.row * Cluster::kRows + cluster.row) * rows, (tile.col * Cluster::kCols + cluster.col) * cols,
            tile.batch, 0, k_tiles};
  }
};

using TileScheduler = TileOrder<Divisor>;

}  // namespace cutgen
