// One operand in one pipeline stage of the mma.sync mainloop. Plain C++.
#pragma once

#include <cutgen/core/types.hpp>
#include <numeric>

namespace cutgen::sm80 {

constexpr int kChunkBytes = 16;  // what cp.async moves, and a row of an ldmatrix matrix
constexpr int kMmaBytes = 32;    // of K, in one instruction

// Where an operand is in global memory, with strides in bytes. Its lines are contiguous.
struct Lines {
  char const* data;
  int64_t pitch, batch_stride;
};

// `Rows` rows of M or N, by `Depth` of K. A line is whichever of the two is contiguous in global memory.
//
// The lines are cut into panels `Swizzle` bytes wide; 0 means the widest that fits. Within a panel, the number of
// each 128 bytes is XORed into the chunk's, so that eight lines' chunks, which ldmatrix reads together, share no bank.
template <Type T, int Rows, int Depth, bool KMajor, int Swizzle> struct Tile {
  static constexpr Type kType = T;
  static constexpr bool kKMajor = KMajor;
  static constexpr int kSize = size_of(T), kRows = Rows, kDepth = Depth;
  static constexpr int kLines = KMajor ? Rows : Depth, kLineBytes = (KMajor ? Depth : Rows) * kSize;
  static constexpr int kBytes = kLines * kLineBytes;
  static constexpr int kWidest = std::gcd(kLineBytes, 128), kPanel = Swizzle ? Swizzle : kWidest;

  static_assert(KMajor || kSize == 2, "ldmatrix transposes only 16-bit elements");
  static_assert(kLines % 8 == 0 && kWidest % kChunkBytes == 0, "a tile is whole ldmatrix matrices");
  static_assert(kLineBytes % kPanel == 0, "a line is whole panels");

  // Whatever the swizzle, moving down eight lines adds `8 * kPanel` bytes, and moving one panel adds `kLines * kPanel`.
  CUTGEN_FN static constexpr uint32_t offset(uint32_t line, uint32_t byte) {
    uint32_t const plain = (byte / kPanel * kLines + line) * kPanel + byte % kPanel;
    return plain ^ (plain >> 3 & (kPanel - kChunkBytes));
  }
};

}  // namespace cutgen::sm80
