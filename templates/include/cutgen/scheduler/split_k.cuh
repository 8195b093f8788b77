// Gives each block of a cluster its part of one output tile's K.
#pragma once

#include <cutgen/core/types.hpp>
#include <cutgen/scheduler/work.hpp>

namespace cutgen {

template <class Kernel> struct SplitKScheduler {
  typename Kernel::Params const& params;

  CUTGEN_DEVICE uint32_t rank() const { return blockIdx.x % params.splits; }

  // Tiles with the same weights are neighbours in the grid, so they meet in L2.
  CUTGEN_DEVICE Work work() const {
    uint32_t const tile = blockIdx.x / params.splits, column = tile / params.tiles_down;
    int const first = uint32_t(params.k_tiles) * rank() / params.splits;
    int const end = uint32_t(params.k_tiles) * (rank() + 1) / params.splits;
    return {int(tile % params.tiles_down) * Kernel::kTileRows, int(column % params.tiles_across) * Kernel::kOutCols,
            int(column / params.tiles_across), first, end - first};
  }
};

}  // namespace cutgen
