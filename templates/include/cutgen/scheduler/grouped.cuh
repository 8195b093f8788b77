// Turns the experts' offsets into tiles. Every warp walks them by itself, so there is no table and no limit on experts.
#pragma once

#include <cutgen/grouped/product.hpp>
#include <cutgen/scheduler/persistent.hpp>

namespace cutgen::grouped {

// One block's tile. `cta_rows` is the most rows that any block of the cluster has.
struct ExpertWork : Work {
  int rows, cta_rows;
  bool weights_are_read_once;
};

template <class Combine> CUTGEN_DEVICE int scan_warp(int value, Combine combine) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    int const earlier = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % 32 >= distance) value = combine(earlier, value);
  }
  return value;
}

CUTGEN_DEVICE int index_at(cutgen_tensor const& indices, int64_t at) {
  return static_cast<int const*>(indices.data)[at * indices.row_stride];
}

// The lanes hold a window of 32 experts, which only moves forward. An expert with no rows has no tiles.
// Only a `kSpeculative` scheduler may run before the dependency wait, when the offsets may still change.
template <class Kernel, bool kSpeculative = false> class ExpertScheduler {
  using Params = typename Kernel::Params;
  static constexpr int kMulticast = Kernel::kMulticast, kSpan = Kernel::kTileRows * kMulticast;

  Params const& params_;
  int tile_ = blockIdx.x / kMulticast, window_ = -32;
  int begin_ = 0, end_ = 0, tiles_end_ = 0;  // of this lane's expert

 public:
  // Prefetches the offsets of the later windows, so that their loads do not wait on one another.
  CUTGEN_DEVICE explicit ExpertScheduler(Params const& params) : params_(params) {
    int const expert = threadIdx.x % 32 * 8 + 32;
    if (!kSpeculative && expert < params.experts) {
      int const* const offset = static_cast<int const*>(params.offsets.data) + expert * params.offsets.row_stride;
      asm volatile("prefetch.global.L1 [%0];" ::"l"(offset));
    }
  }

  // Fills in the block's next tile, or returns false if there is none. The whole warp calls it.
  CUTGEN_DEVICE bool next(ExpertWork& work) {
    uint32_t later;
    while (!(later = __ballot_sync(kAllLanes, tile_ < tiles_end_))) {
      if ((window_ += 32) >= params_.experts) return false;
      load_window();
    }
    int const lane = __ffs(later) - 1;
    int const begin = __shfl_sync(kAllLanes, begin_, lane), end = __shfl_sync(kAllLanes, end_, lane);
    uint32_t const down = ceil_div(end - begin, kSpan), across = params_.tiles_across;
    int const first_tile = __shfl_sync(kAllLanes, tiles_end_, lane) - down * across;
    TileCoord const at = TileOrder<uint32_t>::make(down, across, 1, false, params_.band)[tile_ - first_tile];
    work.batch = window_ + lane;
    work.first_k_tile = 0, work.k_tiles = params_.k_tiles;
    work.cta_rows = round_up(ceil_div<uint32_t>(end - begin, down * kMulticast), 8);
    work.row = begin + (at.row * kMulticast + blockIdx.x % kMulticast) * work.cta_rows;
    work.rows = max(min(end - work.row, work.cta_rows), 0);
    work.col = at.col * Kernel::kOutCols;
    work.weights_are_read_once = down == 1;
    tile_ += gridDim.x / kMulticast;
    return true;
  }

 private:
  // A relaxed load may race with another kernel's store, and leaves no stale line in L1.
  CUTGEN_DEVICE int offset(int expert) const {
    if constexpr (!kSpeculative) return index_at(params_.offsets, expert);
    int const* const at = static_cast<int const*>(params_.offsets.data) + expert * params_.offsets.row_stride;
    int value;
    asm volatile("ld.relaxed.gpu.global.s32 %0, [%1];" : "=r"(value) : "l"(at));
    return value;
  }

  // Each offset is clamped to be at least every earlier offset, and at most the number of rows.
  CUTGEN_DEVICE void load_window() {
    int const lane = threadIdx.x % 32, expert = window_ + lane;
    int const rows_before = __shfl_sync(kAllLanes, end_, 31), tiles_before = __shfl_sync(kAllLanes, tiles_end_, 31);
    int const given = expert < params_.experts ? min(offset(expert), params_.rows) : 0;
    end_ = scan_warp(max(given, rows_before), max<int>);
    begin_ = __shfl_up_sync(kAllLanes, end_, 1);
    if (lane == 0) begin_ = rows_before;
    int const tiles = ceil_div(end_ - begin_, kSpan) * params_.tiles_across;
    tiles_end_ = tiles_before + scan_warp(tiles, [](int a, int b) { return a + b; });
  }
};

}  // namespace cutgen::grouped
