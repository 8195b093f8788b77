// Moves a WeightTile into shared memory, in the form in which the mainloop asks for any operand.
#pragma once

#include <cutgen/epilogue/steps.hpp>
#include <cutgen/formats/sparse/weight.hpp>
#include <cutgen/sm90/operand.cuh>

namespace cutgen::sm90 {

template <Type T, int... Shape> struct Source<sparse::WeightTile<T, Shape...>> {
  using Tile = sparse::WeightTile<T, Shape...>;

  sparse::Weight const& weight;
  Extent extent;
  int row, batch;  // `row` counts within a half. The whole batch shares the weight.
  CacheHint hint = CacheHint::EVICT_NORMAL;
  int multicast_rank = 0;
  uint16_t multicast_mask = 0;

  // Calls `visit(address, byte offset in the tile, bytes)` for each of this block's copies.
  template <class Visit> CUTGEN_DEVICE void for_each_copy(uint32_t k_tile, Visit visit) const {
    constexpr int kTilesPerUnit = sparse::kUnitDepth / Tile::kDepth, kHalfBlocks = Tile::kBlocks / Tile::kHalves;
#pragma unroll
    for (int block = 0; block < Tile::kBlocks; ++block) {
      // Past the edge, the last block stands in. Its results are dropped.
      int const source = min(row / sparse::kUnitRows + block % kHalfBlocks, weight.blocks - 1);
      auto const copy = [&](sparse::Units const& units, int start, int bytes) {
        int const part = bytes / Tile::kMulticast, own = Tile::kMulticast > 1 ? multicast_rank * part : 0;
        char const* const line = units.data + block / kHalfBlocks * units.half_stride + source * units.row_stride;
        visit(line + k_tile / kTilesPerUnit * units.depth_stride + (k_tile % kTilesPerUnit * bytes + own),
              start + block * bytes + own, part);
      };
      copy(weight.values, 0, Tile::kValueBytes);
      copy(weight.metadata, Tile::kBlocks * Tile::kValueBytes, Tile::kMetadataBytes);
    }
  }

  CUTGEN_DEVICE Empty boxes(bool) const { return {}; }
  CUTGEN_DEVICE int bytes(bool) const { return Tile::kBytes; }
  CUTGEN_DEVICE static void prefetch_maps(sparse::Weight const&, int) {}

  // CuTe's bulk copy takes neither a cache hint nor a multicast mask.
  CUTGEN_DEVICE void load(Empty, int k_tile, char* tile, uint64_t* barrier) const {
    uint32_t const start = cute::cast_smem_ptr_to_uint(tile), mbarrier = cute::cast_smem_ptr_to_uint(barrier);
    for_each_copy(k_tile, [&](char const* from, int offset, int bytes) {
      if constexpr (Tile::kMulticast > 1) {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
            " [%0], [%1], %2, [%3], %4, %5;" ::"r"(start + offset),
            "l"(from), "r"(bytes), "r"(mbarrier), "h"(multicast_mask), "l"(uint64_t(hint))
            : "memory");
      } else {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
            " [%0], [%1], %2, [%3], %4;" ::"r"(start + offset),
            "l"(from), "r"(bytes), "r"(mbarrier), "l"(uint64_t(hint))
            : "memory");
      }
    });
  }

  CUTGEN_DEVICE void prefetch_to_l2(int k_tile) const {
    for_each_copy(k_tile,
                  [](char const* from, int, int bytes) { cute::SM90_BULK_COPY_G2S::PREFETCH::copy(from, bytes); });
  }
};

}  // namespace cutgen::sm90
