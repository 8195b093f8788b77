// What every scheduler yields, and every persistent, split-K and grouped kernel consumes. Plain C++.
#pragma once

namespace cutgen {

// The corner of one block's output tile, in elements, and its share of K, in K tiles. An expert counts as a batch.
struct Work {
  int row, col, batch, first_k_tile, k_tiles;
};

}  // namespace cutgen
