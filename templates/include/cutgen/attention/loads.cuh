// The warps that feed an attention block: one each for Q, K and V, and those that widen an FP8 cache.
#pragma once

#include <cutgen/attention/claims.cuh>
#include <cutgen/attention/shared.cuh>

namespace cutgen::attention {

template <class Kernel> struct Loads {
  using Spec = typename Kernel::Spec;
  using PipelineState = sm90::PipelineState<Kernel::kStages>;
  using Tma = cute::SM90_TMA_LOAD_4D;
  using Hint = sm90::CacheHint;
  static constexpr int kTileKeys = Kernel::kTileKeys;

  typename Kernel::Params const& params;
  Shared<Kernel> shared;
  int lane = threadIdx.x % 32;

  // The warp that loads K is the furthest ahead, so it claims the work. Claiming as late as possible balances best.
  CUTGEN_DEVICE void claim_and_load_keys() const {
    Claims<Kernel> claims(params.batch);
    PipelineState state;
    for (sm90::PipelineState<kQueueDepth> at;; at.advance()) {
      Work& work = shared->work[at.stage];
      shared->queue.wait_until_empty(at);
      __syncwarp();  // every lane has finished with the previous entry
      if (claims.fetch(work)) shared->queue.full[at.stage].arrive();
      __syncwarp();  // the other lanes see the entry
      if (!work.kv_tiles) break;
      load(kKeys, work, state, [&] { claims.advance(); });
      claims.list(work);
    }
    allow_next_kernel();
    // One block waits even if it had no work, so that this kernel never ends before the previous one.
    if (blockIdx.x != 0) return;
    wait_for_previous_kernel();
    claims.list_count();
  }

  CUTGEN_DEVICE void load_values() const {
    PipelineState state;
    shared.for_each_work([&](Work const& work) { load(kValues, work, state, [] {}); });
  }

  CUTGEN_DEVICE void load_queries() const {
    sm90::PipelineState<1> state;
    shared.for_each_work([&](Work const& work) {
      wait_for_previous_kernel();
      if (lane == 0) {
        int const rows = params.batch.pack * params.batch.tile_tokens;
        shared->q.acquire(state, rows * Kernel::kSlabs * sm90::kSwizzleBytes);
#pragma unroll
        for (int slab = 0; slab < Kernel::kSlabs; ++slab) {
          Tma::copy(&params.q, shared->q.full_barrier(0), uint64_t(Hint::EVICT_NORMAL),
                    shared.q() + chunk_at<Kernel::kTileRows>(0, 8 * slab), Kernel::element_in(64 * slab), work.head,
                    work.token, 0);
        }
      }
      state.advance();
    });
  }

  // `warp` counts among those that widen this side.
  CUTGEN_DEVICE void widen(int side, int warp) const {
    constexpr int kChunks = Kernel::kDim / 8, kStride = 32 * Kernel::kWideningWarps;
    constexpr int kRounds = kTileKeys * kChunks / kStride, kTogether = kRounds % 4 ? 1 : 4;
    static_assert(kTileKeys * kChunks % kStride == 0);
    PipelineState from;
    sm90::PipelineState<Kernel::kCacheStages> to;
    shared.for_each_work([&](Work const& work) {
      for (int kv_tile = work.kv_tiles; kv_tile; --kv_tile, from.advance(), to.advance()) {
        shared->narrow[side].wait(from);
        shared->cache[side].wait_until_empty(to);
        __syncwarp();  // as in Shared::await_work
        auto const* source = reinterpret_cast<uint2 const*>(shared.narrow(side, from.stage));
        char* const target = shared.cache(side, to.stage);
#pragma unroll(Kernel::kTileRows == 64 ? 4 : 1)
        for (int round = 0; round < kRounds; round += kTogether) {
          uint32_t const first = round * kStride + uint32_t(warp * 32 + lane) % kStride;
          uint2 bytes[kTogether];
#pragma unroll
          for (int i = 0; i < kTogether; ++i) bytes[i] = source[first + i * kStride];
#pragma unroll
          for (int i = 0; i < kTogether; ++i) {
            uint32_t const at = first + i * kStride;
            *reinterpret_cast<uint4*>(target +
                                      chunk_at<kTileKeys>(at / kChunks, Kernel::column_of(at % kChunks * 8) / 8)) = {
                widened<Spec>(bytes[i].x), widened<Spec>(bytes[i].x >> 16), widened<Spec>(bytes[i].y),
                widened<Spec>(bytes[i].y >> 16)};
          }
        }
        cute::tma_store_fence();
        __syncwarp();  // every lane's writes are visible to wgmma, and its reads precede TMA's next writes
        shared->narrow[side].release(from.stage, {});
        if (lane == 0) shared->cache[side].full[to.stage].arrive();
      }
    });
  }

 private:
  CUTGEN_DEVICE static bool is_live(Work const& work, int key, int box) {
    return key < work.length && key + box > work.live_begin;
  }

  // Returns the page that holds a key. The table is not read for a box with no live key.
  CUTGEN_DEVICE int entry(Work const& work, int key) const {
    if (!Spec::kPaged || !is_live(work, key, params.box_keys)) return 0;
    int64_t const at = work.source * params.table.row_stride + uint32_t(key) / params.page * params.table.col_stride;
    return static_cast<int32_t const*>(params.table.data)[at];
  }

  // Each lane loads one slab of one box, so the warp covers a run of KV tiles, and fetches the next run's page numbers
  // meanwhile. A box's slabs are requested together, which memory serves faster. A box with no live key is skipped.
  template <class Hook>
  CUTGEN_DEVICE void load(int side, Work const& work, PipelineState& state, Hook before_last) const {
    constexpr int kSlabs = Kernel::kLoadSlabs;
    static_assert(kTileKeys / 16 * kSlabs <= 32);
    auto& pipeline = [&]() -> auto& {
      if constexpr (Kernel::kWidens) return shared->narrow[side];
      else return shared->cache[side];
    }();
    int const box = Spec::kPaged ? params.box_keys : kTileKeys, head = work.head / params.heads_per_kv;
    int const run = 32 / kSlabs * box / kTileKeys, own = lane / kSlabs * box, slab = lane % kSlabs;
    int key = work.first_key + own, next = entry(work, key), page = 0;
    int const element = Kernel::kWidens ? 0 : Kernel::element_in(slab * Kernel::kLoadWidth);
    auto const row = [&] { return Spec::kPaged ? int(uint32_t(key) % params.page) : work.source + key; };
    if (Kernel::kMayGoUnlisted && params.starts_early) {
      // L2 is coherent, so this is safe even for a page that the previous kernel is writing.
      if (own / kTileKeys < min(run, work.kv_tiles) && is_live(work, key, box)) {
        Tma::PREFETCH::copy(&params.cache[side], element, head, row(), min(max(next, 0), params.pages - 1));
      }
      wait_for_previous_kernel();
    }
#pragma unroll 1
    for (int left = work.kv_tiles, kv_tile = 0; left; --left, state.advance()) {
      if (kv_tile == 0) {
        page = min(max(next, 0), params.pages - 1);
        if (left > run) next = entry(work, key + run * kTileKeys);
      }
      if (left == 1) before_last();
      bool const live = kv_tile == own / kTileKeys && is_live(work, key, box);
      int const boxes = __popc(__ballot_sync(kAllLanes, live));
      if (lane == 0) pipeline.acquire(state, boxes * box * Kernel::kLoadBytes);
      __syncwarp();  // the stage is free
      char* const stage = Kernel::kWidens ? shared.narrow(side, state.stage) : shared.cache(side, state.stage);
      if (live) {
        Tma::copy(&params.cache[side], pipeline.full_barrier(state.stage),
                  uint64_t(params.keys_are_read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL),
                  stage + (slab * kTileKeys + own % kTileKeys) * Kernel::kLoadBytes, element, head, row(), page);
      }
      if (++kv_tile == run) kv_tile = 0, key += run * kTileKeys;
    }
  }
};

}  // namespace cutgen::attention
