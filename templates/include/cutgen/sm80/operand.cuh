// Moves an operand to the tensor cores: cp.async copies it into a stage, and ldmatrix reads it from there.
#pragma once

#include <cutgen/sm80/instructions.cuh>
#include <cutgen/sm80/tile.hpp>

namespace cutgen::sm80 {

// One thread's share of the copies that fill a tile. The block covers a few lines of a 128-byte strip in one pass.
template <class Tile, int Threads> struct Loader {
  static constexpr int kStripChunks = Tile::kWidest / kChunkBytes, kStrips = Tile::kLineBytes / Tile::kWidest;
  static constexpr int kPassLines = Threads / kStripChunks, kPasses = ceil_div(Tile::kLines, kPassLines);
  static constexpr int kCopies = kPasses * kStrips, kChunkElements = kChunkBytes / Tile::kSize;

  char const* from;
  int64_t pitch;
  uint32_t line, byte;            // of this thread's first chunk
  int lines_left, elements_left;  // from that chunk to the operand's edges

  Loader() = default;

  // The tile's corner is (`row`, `k`) of an operand that ends at (`rows`, `end_k`).
  CUTGEN_DEVICE Loader(Lines const& source, int batch, int row, int rows, int k, int end_k)
      : pitch(source.pitch), line(threadIdx.x / kStripChunks), byte(threadIdx.x % kStripChunks * kChunkBytes) {
    int const first_line = (Tile::kKMajor ? row : k) + line, first = (Tile::kKMajor ? k : row) + byte / Tile::kSize;
    from = source.data + batch * source.batch_stride + first_line * pitch + int64_t(first) * Tile::kSize;
    lines_left = (Tile::kKMajor ? rows : end_k) - first_line;
    elements_left = (Tile::kKMajor ? end_k : rows) - first;
  }

  // Whether unguarded copies can load the tile: no chunk straddles the last row, and the pitch fits an int.
  CUTGEN_DEVICE static bool is_plain(Lines const& source, int row, int rows) {
    return source.pitch <= INT32_MAX && (Tile::kKMajor || rows % kChunkElements == 0 || row + Tile::kRows <= rows);
  }

  // A guarded copy fills whatever is outside the operand with zeros. An unguarded one needs a plain tile and a whole K
  // tile. It leaves the rows outside unchanged, since their products are never stored.
  template <bool kGuarded> CUTGEN_DEVICE void copy(char* tile, int index) const {
    int const down = index / kStrips * kPassLines, along = index % kStrips * Tile::kWidest;
    if (down + kPassLines > Tile::kLines && down + line >= Tile::kLines) return;
    char* const to = tile + Tile::offset(line + down % 8, byte) + down / 8 * 8 * Tile::kPanel + along * Tile::kLines;
    int const elements = elements_left - along / Tile::kSize;
    if constexpr (kGuarded) {
      int const bytes = down < lines_left ? min(max(elements, 0), kChunkElements) * Tile::kSize : 0;
      copy_async(to, from + down * pitch + along, bytes);
    } else {
      copy_line_async(to, from + along, int(pitch), down, Tile::kKMajor ? lines_left : elements > 0 ? INT32_MAX : 0);
    }
  }

  CUTGEN_DEVICE void advance() {
    from += Tile::kKMajor ? Tile::kLineBytes : Tile::kLines * pitch;
    (Tile::kKMajor ? elements_left : lines_left) -= Tile::kDepth;
  }
};

// A warp's fragments of an operand, `Blocks` for each instruction's worth of K. A fragment is 16 rows. With two
// `Halves`, which are tiles that follow one another, it is the same 8 rows of each.
template <class Tile, int Blocks, int Halves, bool IsB> struct Reader {
  static constexpr int kBlockRows = 16 / Halves, kPeriod = max(Tile::kPanel / kMmaBytes, 1);
  // The swizzle is not linear along a line, so each position there has its own offset.
  static constexpr int kOffsets = Tile::kKMajor ? kPeriod : Blocks;

  uint32_t offsets[kOffsets];

  CUTGEN_DEVICE Reader(int row, int k) {
    // mma.sync wants A's matrices with the rows changing first, and B's with K changing first.
    uint32_t const lane = threadIdx.x % 32, low = lane / 8 % 2, high = lane / 16;
    uint32_t const second_rows = IsB ? high : low, second_k = IsB ? low : high;
    uint32_t const tile = Halves == 2 ? second_rows * Tile::kBytes : 0;
    if (Halves == 1) row += 8 * second_rows;
#pragma unroll
    for (int i = 0; i < kOffsets; ++i) {
      offsets[i] =
          tile + (Tile::kKMajor ? Tile::offset(row + lane % 8, k * Tile::kSize + i * kMmaBytes + second_k * kChunkBytes)
                                : Tile::offset(k + 8 * second_k + lane % 8, (row + i * kBlockRows) * Tile::kSize));
    }
  }

  CUTGEN_DEVICE void read(char const* tile, int k_block, uint32_t (&fragments)[Blocks][4]) const {
#pragma unroll
    for (int block = 0; block < Blocks; ++block) {
      int const lines = Tile::kKMajor ? block * kBlockRows : k_block * 16;
      int const panels = Tile::kKMajor ? k_block / kPeriod * kPeriod * kMmaBytes * Tile::kLines : 0;
      uint32_t const offset = offsets[Tile::kKMajor ? k_block % kPeriod : block];
      load_matrices<!Tile::kKMajor>(tile + offset + lines * Tile::kPanel + panels, fragments[block]);
    }
  }

  CUTGEN_DEVICE static void round(uint32_t (&fragments)[Blocks][4]) {
    if constexpr (Tile::kType == Type::tf32) {
#pragma unroll
      for (int i = 0; i < 4 * Blocks; ++i) fragments[i / 4][i % 4] = round_to_tf32(fragments[i / 4][i % 4]);
    }
  }
};

}  // namespace cutgen::sm80
