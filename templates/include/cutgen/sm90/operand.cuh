// Moving an OperandTile into shared memory with TMA, and describing it to wgmma.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cutgen/sm90/tensor_map.hpp>

namespace cutgen::sm90 {

using CacheHint = cute::TMA::CacheHintSm90;

// The rows in each half of an operand, and those that the planner has narrowed its tile to, if it can.
struct Extent {
  int rows, narrowed;
};

// Where one block's tile of an operand comes from.
template <class Tile> struct Source {
  typename Tile::Maps const& maps;
  Extent extent;
  int row, batch;  // `row` counts within a half
  CacheHint hint = CacheHint::EVICT_NORMAL;
  int multicast_rank = 0;  // among the blocks that multicast this tile
  uint16_t multicast_mask = 0;

  static constexpr bool kSplitsRows = Tile::kKMajor && !Tile::kAlternates;
  static constexpr int kBoxes = (kSplitsRows ? Tile::kRows / Tile::kMulticast : Tile::kRows) / Tile::kBoxRows;

  // What does not change along K: the map of each of this block's boxes, or null for a box that is left out.
  struct Boxes {
    CUtensorMap const* map[kBoxes];
  };

  // With `trim`, the boxes leave out the rows past the edge.
  CUTGEN_DEVICE Boxes boxes(bool trim) const {
    Boxes boxes;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      int const half = Tile::kHalves > 1 ? first_row(box) / Tile::kHalfRows : 0;
      int const left = trim && Tile::kKMajor ? extent.rows - coordinate(box) : Tile::kRows;
      bool const is_cut = left < (Tile::kNarrows ? extent.narrowed : Tile::kBoxRows);
      boxes.map[box] = left <= 0 ? nullptr : is_cut ? &maps.tail[half] : &maps.half[half];
#ifdef __CUDA_ARCH__
      asm volatile("" : "+l"(boxes.map[box]));  // or the compiler works this out again for every K tile
#endif
    }
    return boxes;
  }

  // Calls `visit(map, byte offset in the tile, inner coordinate, outer coordinate)` for each of this block's boxes.
  template <class Visit> CUTGEN_DEVICE void for_each_box(Boxes const& boxes, int k_tile, Visit visit) const {
    int const k = k_tile * Tile::kDepth;
    if (Tile::kAlternates && uint32_t(k_tile) % Tile::kMulticast != multicast_rank) return;
#pragma unroll
    for (int box = 0; box < kBoxes; ++box) {
      if constexpr (Tile::kKMajor) {
        if (!boxes.map[box]) continue;
#pragma unroll
        for (int slab = 0; slab < Tile::kDepth / Tile::kWidth; ++slab) {
          visit(boxes.map[box], (slab * Tile::kRows + first_row(box)) * kSwizzleBytes, k + slab * Tile::kWidth,
                coordinate(box));
        }
      } else {
        int const depth = multicast_rank * Tile::kBoxDepth;
        visit(boxes.map[box], (box * Tile::kDepth + depth) * kSwizzleBytes, coordinate(box), k + depth);
      }
    }
  }

  // Returns the bytes that reach a stage, counting the boxes of every multicast peer.
  CUTGEN_DEVICE int bytes(bool trim) const {
    int const rows = Tile::kNarrows ? extent.narrowed : Tile::kHalfRows;
    return (trim && Tile::kKMajor ? min(max(extent.rows - row, 0), rows) : rows) * (Tile::kBytes / Tile::kHalfRows);
  }

  CUTGEN_DEVICE void load(Boxes const& boxes, int k_tile, char* tile, uint64_t* barrier) const {
    for_each_box(boxes, k_tile, [&](CUtensorMap const* map, int offset, int inner, int outer) {
      if constexpr (Tile::kMulticast > 1) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, barrier, multicast_mask, uint64_t(hint), tile + offset, inner,
                                               outer, batch);
      } else {
        cute::SM90_TMA_LOAD_3D::copy(map, barrier, uint64_t(hint), tile + offset, inner, outer, batch);
      }
    });
  }

  CUTGEN_DEVICE void prefetch_to_l2(int k_tile) const {
    for_each_box(boxes(false), k_tile, [&](CUtensorMap const* map, int, int inner, int outer) {
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(map, inner, outer, batch);
    });
  }

  CUTGEN_DEVICE static void prefetch_maps(typename Tile::Maps const& maps, int rows) {
    for (CUtensorMap const& map : maps.half) cute::prefetch_tma_descriptor(&map);
    if (Tile::kNarrows || (Tile::kKMajor && rows % Tile::kBoxRows)) {
      for (CUtensorMap const& map : maps.tail) cute::prefetch_tma_descriptor(&map);
    }
  }

 private:
  // Returns a box's first row: in the tile, and then in its half of the matrix.
  CUTGEN_DEVICE int first_row(int box) const {
    return ((kSplitsRows ? multicast_rank * kBoxes : 0) + box) * Tile::kBoxRows;
  }
  CUTGEN_DEVICE int coordinate(int box) const {
    return row + (Tile::kHalves > 1 ? first_row(box) % Tile::kHalfRows : first_row(box));
  }
};

// Brings the K tiles from `first` up to `end` into L2. L2 is coherent, so this is safe before the dependency wait.
template <class From> CUTGEN_DEVICE void prefetch_to_l2(From const& source, int first, int end) {
#pragma unroll 1
  for (int k_tile = first; k_tile < end; ++k_tile) source.prefetch_to_l2(k_tile);
}

// A wgmma matrix descriptor. Addresses and offsets in it count 16 bytes.
template <class Tile> struct Descriptor {
  static constexpr int kInstructionK = 32 / size_of(Tile::kType);  // K of one instruction
  static constexpr uint64_t kPanel = Tile::kKMajor ? 1 : Tile::kDepth * kSwizzleBytes / 16;
  static constexpr uint64_t kEightLines = kSwizzleAlignment / 16, kSwizzle128 = 1;

  uint32_t start;

  // `row` is a multiple of 64, or of 8 if K-major. In a cluster the address also holds the block's rank, above the 14
  // bits that count.
  CUTGEN_DEVICE Descriptor(char const* tile, int row)
      : start(((cute::cast_smem_ptr_to_uint(tile) + offset(row, 0)) / 16 & 0x3fff) + uint32_t(kPanel << 16)) {}

  // Returns a copy that ptxas keeps in a register, where it would otherwise work it out again between two K tiles.
  CUTGEN_DEVICE Descriptor pinned() const {
    Descriptor copy = *this;
    copy.start = __shfl_sync(kAllLanes, start, 0);
    return copy;
  }

  CUTGEN_DEVICE static constexpr uint32_t offset(int row, int k) {
    return Tile::kKMajor
               ? (k / Tile::kWidth * Tile::kRows + row) * kSwizzleBytes + k % Tile::kWidth * size_of(Tile::kType)
               : (row / Tile::kWidth * Tile::kDepth + k) * kSwizzleBytes;
  }

  CUTGEN_DEVICE uint64_t at(uint32_t stage_offset, int row, int k) const {
    uint32_t const low = start + stage_offset / 16 + offset(row, k) / 16;
    return low | kEightLines << 32 | kSwizzle128 << 62;
  }
};

}  // namespace cutgen::sm90
