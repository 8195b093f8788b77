// How the heads of K or of V lie in a stage. Plain C++.
#pragma once

#include <cutgen/sm90/tensor_map.hpp>

namespace cutgen::attention {

// A stage is swizzled slabs of the head, 64 elements wide unless they are FP8. If the kernel `Widens` FP8, it is loaded
// into narrow stages, whose slabs are plain and as wide as TMA allows.
template <int Dim, int Keys, int Size, bool Widens> struct Head {
  static constexpr int kDim = Dim, kPadded = round_up(Dim, 16);  // an instruction takes 16 elements, and the rest are 0
  static constexpr int kSlabs = ceil_div(Dim, 64);
  static constexpr int kLoadWidth = Widens ? Dim / ceil_div(Dim, 256) : Size == 1 && Dim % 128 == 0 ? 128 : 64;
  static constexpr int kLoadSlabs = ceil_div(Dim, kLoadWidth), kLoadBytes = kLoadWidth * Size;
  static constexpr int kStageBytes = Keys * (Widens ? kSlabs * sm90::kSwizzleBytes : kLoadSlabs * kLoadBytes);
  static constexpr int kNarrowBytes = Widens ? Keys * Dim : 0;

  // The element of the head in a tile's column. TMA is slow to fill a box past the head's end, so a head of 96 has
  // elements 32 to 95 in its first slab and 0 to 63 in its second, half of which is never read.
  static constexpr int kTurn = Dim > 64 && Dim == kPadded ? Dim % 64 : 0;
  CUTGEN_FN static constexpr int element_in(int column) { return kTurn ? (column + kTurn) % Dim : column; }
  CUTGEN_FN static constexpr int column_of(int element) { return kTurn ? (element + Dim - kTurn) % Dim : element; }

  // The same for a column of the stage that is loaded.
  CUTGEN_FN static constexpr int loaded_in(int column) { return Widens ? column : element_in(column); }
};

}  // namespace cutgen::attention
