// What every scheduler yields, and every persistent, split-K and grouped kernel consumes. Plain C++.
#pragma once

namespace cutgen {

// The corner of one block's output tile, in elements, and its share of K, in K tiles. An expert counts as a batch.
// Where every tile has the same count, `Count` refers to the kernel's parameter, which then needs no register.
template <class Count> struct WorkWith {
  int row, col, batch, first_k_tile;
  Count k_tiles;
};

using Work = WorkWith<int>;

}  // namespace cutgen
