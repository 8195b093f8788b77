// Moving an OperandTile into shared memory with TMA, and describing it to wgmma.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cutgen/sm90/tensor_map.hpp>

namespace cutgen::sm90 {

using CacheHint = cute::TMA::CacheHintSm90;

// Where one block's tile of an operand comes from.
template <class Tile> struct Source {
  typename Tile::Maps const& maps;
  int row, batch;  // `row` counts within a half
  CacheHint hint = CacheHint::EVICT_NORMAL;
  int multicast_rank = 0;  // among the blocks that multicast this tile
  uint16_t multicast_mask = 0;

  // Calls `visit(map, byte offset in the tile, inner coordinate, outer coordinate)` for each of this block's boxes.
  // With `trim`, they leave out the rows past the edge.
  template <class Visit> CUTGEN_DEVICE void for_each_box(int k_tile, bool trim, Visit visit) const {
    int const k = k_tile * Tile::kDepth;
    constexpr bool kSplitsRows = Tile::kKMajor && !Tile::kAlternates;
    constexpr int kOwnRows = kSplitsRows ? Tile::kRows / Tile::kMulticast : Tile::kRows;
    if (Tile::kAlternates && uint32_t(k_tile) % Tile::kMulticast != multicast_rank) return;
#pragma unroll
    for (int own = 0; own < kOwnRows; own += Tile::kBoxRows) {
      int const first = kSplitsRows ? multicast_rank * kOwnRows + own : own;
      int const half = Tile::kHalves > 1 ? first / Tile::kHalfRows : 0;
      CUtensorMap const* map = &maps.half[half];
      int const at = row + (Tile::kHalves > 1 ? first % Tile::kHalfRows : first);
      if constexpr (Tile::kKMajor) {
        if (trim && at >= maps.rows) continue;
        if (trim && at + Tile::kBoxRows > maps.rows) map = &maps.tail[half];
#pragma unroll
        for (int slab = 0; slab < Tile::kDepth / Tile::kWidth; ++slab) {
          visit(map, (slab * Tile::kRows + first) * kSwizzleBytes, k + slab * Tile::kWidth, at);
        }
      } else {
        int const depth = multicast_rank * Tile::kBoxDepth;
        visit(map, (first / Tile::kWidth * Tile::kDepth + depth) * kSwizzleBytes, at, k + depth);
      }
    }
  }

  // Returns the bytes of a stage that trimming saves, counting the boxes of every multicast peer.
  CUTGEN_DEVICE int trimmed_bytes() const {
    int const rows = Tile::kKMajor ? min(max(row + Tile::kHalfRows - maps.rows, 0), Tile::kHalfRows) : 0;
    return rows * (Tile::kBytes / Tile::kHalfRows);
  }

  CUTGEN_DEVICE void load(int k_tile, char* tile, uint64_t* barrier, bool trim) const {
    for_each_box(k_tile, trim, [&](CUtensorMap const* map, int offset, int inner, int outer) {
      if constexpr (Tile::kMulticast > 1) {
        cute::SM90_TMA_LOAD_MULTICAST_3D::copy(map, barrier, multicast_mask, uint64_t(hint), tile + offset, inner,
                                               outer, batch);
      } else {
        cute::SM90_TMA_LOAD_3D::copy(map, barrier, uint64_t(hint), tile + offset, inner, outer, batch);
      }
    });
  }

  CUTGEN_DEVICE void prefetch_to_l2(int k_tile) const {
    for_each_box(k_tile, false, [&](CUtensorMap const* map, int, int inner, int outer) {
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(map, inner, outer, batch);
    });
  }

  CUTGEN_DEVICE static void prefetch_maps(typename Tile::Maps const& maps) {
    for (CUtensorMap const& map : maps.half) cute::prefetch_tma_descriptor(&map);
    if (Tile::kKMajor && maps.rows % Tile::kBoxRows) {
      for (CUtensorMap const& map : maps.tail) cute::prefetch_tma_descriptor(&map);
    }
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

  // `row` is a multiple of 64.
  CUTGEN_DEVICE Descriptor(char const* tile, int row)
      : start((cute::cast_smem_ptr_to_uint(tile) + offset(row, 0)) / 16) {}

  CUTGEN_DEVICE static constexpr uint32_t offset(int row, int k) {
    return Tile::kKMajor
               ? (k / Tile::kWidth * Tile::kRows + row) * kSwizzleBytes + k % Tile::kWidth * size_of(Tile::kType)
               : (row / Tile::kWidth * Tile::kDepth + k) * kSwizzleBytes;
  }

  // In a cluster the address also holds the block's rank, above the 14 bits that a descriptor takes.
  CUTGEN_DEVICE uint64_t at(uint32_t stage_offset, int row, int k) const {
    uint32_t const low = (start & 0x3fff) + stage_offset / 16 + offset(row, k) / 16 + uint32_t(kPanel << 16);
    return low | kEightLines << 32 | kSwizzle128 << 62;
  }
};

}  // namespace cutgen::sm90
