// Moves a WeightTile into shared memory, in the form in which the mainloop asks for any operand.
#pragma once

#include <cutgen/formats/sparse/weight.hpp>
#include <cutgen/sm90/operand.cuh>

namespace cutgen::sm90 {

template <Type T, int... Shape> struct Source<sparse::WeightTile<T, Shape...>> {
  using Tile = sparse::WeightTile<T, Shape...>;

  sparse::Weight const& weight;
  int row, batch;  // `row` counts within a half. The whole batch shares the weight.
  CacheHint hint = CacheHint::EVICT_NORMAL;
  int share = 0;
  uint16_t sharers = 0;

  // Calls `visit(address, byte offset in the tile, bytes)` for each of this block's copies.
  template <class Visit> CUTGEN_DEVICE void for_each_copy(uint32_t step, Visit visit) const {
    constexpr int kSteps = sparse::kUnitDepth / Tile::kDepth, kHalfBlocks = Tile::kBlocks / Tile::kHalves;
#pragma unroll
    for (int block = 0; block < Tile::kBlocks; ++block) {
      // Past the edge, the last block stands in. Its results are dropped.
      int const source = lesser(row / sparse::kUnitRows + block % kHalfBlocks, weight.blocks - 1);
      auto const copy = [&](sparse::Units const& units, int start, int bytes) {
        int const part = bytes / Tile::kSharers, own = Tile::kSharers > 1 ? share * part : 0;
        char const* const line = units.data + block / kHalfBlocks * units.half_stride + source * units.row_stride;
        visit(line + step / kSteps * units.depth_stride + (step % kSteps * bytes + own), start + block * bytes + own,
              part);
      };
      copy(weight.values, 0, Tile::kValueBytes);
      copy(weight.metadata, Tile::kBlocks * Tile::kValueBytes, Tile::kMetadataBytes);
    }
  }

  CUTGEN_DEVICE int trimmed_bytes() const { return 0; }
  CUTGEN_DEVICE static void prefetch_maps(sparse::Weight const&) {}

  // CuTe's bulk copy takes neither a cache hint nor a multicast mask.
  CUTGEN_DEVICE void load(int step, char* tile, uint64_t* signal, bool) const {
    uint32_t const start = cute::cast_smem_ptr_to_uint(tile), barrier = cute::cast_smem_ptr_to_uint(signal);
    for_each_copy(step, [&](char const* from, int offset, int bytes) {
      if constexpr (Tile::kSharers > 1) {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster.L2::cache_hint"
            " [%0], [%1], %2, [%3], %4, %5;" ::"r"(start + offset),
            "l"(from), "r"(bytes), "r"(barrier), "h"(sharers), "l"(uint64_t(hint))
            : "memory");
      } else {
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
            " [%0], [%1], %2, [%3], %4;" ::"r"(start + offset),
            "l"(from), "r"(bytes), "r"(barrier), "l"(uint64_t(hint))
            : "memory");
      }
    });
  }

  CUTGEN_DEVICE void prefetch_to_l2(int step) const {
    for_each_copy(step,
                  [](char const* from, int, int bytes) { cute::SM90_BULK_COPY_G2S::PREFETCH::copy(from, bytes); });
  }
};

}  // namespace cutgen::sm90
