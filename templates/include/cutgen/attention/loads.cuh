// The warps that feed an attention block: one each for Q, K and V, and those that widen an FP8 cache.
#pragma once

#include <cutgen/attention/claims.cuh>
#include <cutgen/attention/gather.cuh>

namespace cutgen::attention {

template <class Kernel> struct Loads {
  using Spec = typename Kernel::Spec;
  using PipelineState = sm90::PipelineState<Kernel::kStages>;
  using Tma = cute::SM90_TMA_LOAD_4D;
  using Hint = sm90::CacheHint;
  static constexpr int kTileKeys = Kernel::kTileKeys;
  static constexpr bool kHasRegisters = Kernel::Config::kLoaderRegisters >= 56;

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
      load<kKeys>(work, state, [&] { claims.advance(); });
      claims.list(work);
    }
    allow_next_kernel();
    finish_gathering();
    // One block waits even if it had no work, so that this kernel never ends before the previous one.
    if (blockIdx.x != 0) return;
    wait_for_previous_kernel();
    claims.list_count();
  }

  // Brings the block's first keys and values into L2, before the dependency wait. L2 is coherent, so that is safe even
  // for a page that the previous kernel is writing. If it is writing the lengths or the table, the wrong keys are
  // fetched.
  CUTGEN_DEVICE void prefetch() const {
    Batch const& batch = params.batch;
    int const box = params.box_keys;
    Work work{};
    bool const is_whole =
        Spec::kPaged && !Spec::kWindow && !batch.slots && batch.capacity == batch.sequences * batch.groups;
    if (is_whole) {  // any block may fetch any sequence's first keys, so the table is read at once, beside the length
      work.source = blockIdx.x / batch.groups, work.head = blockIdx.x % batch.groups * batch.pack;
      work.length = batch.key_limit, work.kv_tiles = params.prefetched_keys;
    } else {
      Claims<Kernel, /*kSpeculative=*/true>(batch).fetch(shared->guessed);
      __syncwarp();  // the other lanes see the entry
      work = shared->guessed;
    }
    int const key = work.first_key + lane * box;
    if (lane * box >= min(work.kv_tiles * kTileKeys, params.prefetched_keys) || !is_live(work, key, box)) return;
    int const page = existing(entry<true>(work, key, box)), head = kv_head(work);
    if (is_whole && key >= batch.keys.template within<true>(work.source, 0, batch.key_limit)) return;
    static_for<Kernel::kSides>([&](auto side) {
      using Head = typename Kernel::template HeadOf<Side(int(side))>;
#pragma unroll
      for (int column = 0; column < Head::kDim; column += Head::kLoadWidth) {
        Tma::PREFETCH::copy(&params.cache[side], Head::loaded_in(column), head, row_of(work, key), page);
      }
    });
  }

  CUTGEN_DEVICE void load_values() const {
    PipelineState state;
    shared.for_each_work([&](Work const& work) { load<kValues>(work, state, [] {}); });
    finish_gathering();
  }

  CUTGEN_DEVICE void load_queries() const {
    sm90::PipelineState<1> state;
    shared.for_each_work([&](Work const& work) {
      wait_for_previous_kernel();
      if (lane == 0) {
        int const rows = params.batch.pack * params.batch.tile_tokens;
        shared->q.acquire(state, rows * Kernel::Keys::kSlabs * sm90::kSwizzleBytes);
#pragma unroll
        for (int slab = 0; slab < Kernel::Keys::kSlabs; ++slab) {
          Tma::copy(&params.q, shared->q.full_barrier(0), uint64_t(Hint::EVICT_NORMAL),
                    shared.q() + chunk_at<Kernel::kTileRows>(0, 8 * slab), Kernel::Keys::element_in(64 * slab),
                    work.head, work.token, 0);
        }
      }
      state.advance();
    });
  }

  // `warp` counts among those that widen this side.
  template <Side S> CUTGEN_DEVICE void widen(int warp) const {
    using Head = typename Kernel::template HeadOf<S>;
    constexpr int kChunks = Head::kLoadWidth / 8, kAll = kTileKeys * Head::kDim / 8,
                  kStride = 32 * Kernel::kWideningWarps;
    constexpr int kRounds = ceil_div(kAll, kStride), kTogether = kAll % (4 * kStride) ? 1 : 4;
    auto& narrow = shared->narrow[S % Kernel::kSides];
    PipelineState from;
    sm90::PipelineState<Kernel::kCacheStages> to;
    shared.for_each_work([&](Work const& work) {
      for (int kv_tile = work.kv_tiles; kv_tile; --kv_tile, from.advance(), to.advance()) {
        narrow.wait(from);
        shared.template stages<S>().wait_until_empty(to);
        __syncwarp();  // as in Shared::await_work
        auto const* source = reinterpret_cast<uint2 const*>(shared.template narrow<S>(from.stage));
        char* const target = shared.template cache<S>(to.stage);
#pragma unroll(Kernel::kMayGoUnlisted ? 4 : 1)
        for (int round = 0; round < kRounds; round += kTogether) {
          uint32_t const first = round * kStride + uint32_t(warp * 32 + lane) % kStride;
          if (kAll % kStride && first >= kAll) break;
          uint2 bytes[kTogether];
#pragma unroll
          for (int i = 0; i < kTogether; ++i) bytes[i] = source[first + i * kStride];
#pragma unroll
          for (int i = 0; i < kTogether; ++i) {
            uint32_t const at = first + i * kStride, slab = Head::kLoadSlabs > 1 ? at / kChunks / kTileKeys : 0;
            int const chunk = Head::column_of((slab * kChunks + at % kChunks) * 8) / 8;
            *reinterpret_cast<uint4*>(target + chunk_at<kTileKeys>(at / kChunks - slab * kTileKeys, chunk)) = {
                widened<Spec>(bytes[i].x), widened<Spec>(bytes[i].x >> 16), widened<Spec>(bytes[i].y),
                widened<Spec>(bytes[i].y >> 16)};
          }
        }
        cute::tma_store_fence();
        __syncwarp();  // every lane's writes are visible to wgmma, and its reads precede TMA's next writes
        narrow.release(from.stage, {});
        if (lane == 0) shared.template stages<S>().full[to.stage].arrive();
      }
    });
  }

 private:
  CUTGEN_DEVICE static bool is_live(Work const& work, int key, int box) {
    return key < work.length && key + box > work.live_begin;
  }

  // Returns the page that holds a key. The table is not read for a box with no live key.
  template <bool kSpeculative = false> CUTGEN_DEVICE int entry(Work const& work, int key, int box) const {
    if (!Spec::kPaged || !is_live(work, key, box)) return 0;
    int64_t const at = work.source * params.table.row_stride + uint32_t(key) / params.page * params.table.col_stride;
    return static_cast<IndexValue<kSpeculative> const*>(params.table.data)[at];
  }

  CUTGEN_DEVICE int row_of(Work const& work, int key) const {
    return Spec::kPaged ? int(uint32_t(key) % params.page) : work.source + key;
  }

  CUTGEN_DEVICE int kv_head(Work const& work) const { return uint32_t(work.head) / params.heads_per_kv; }
  CUTGEN_DEVICE int existing(int page) const { return min(max(page, 0), params.pages - 1); }

  // The pipeline that a side is loaded into, and its stages.
  template <Side S> CUTGEN_DEVICE auto& landing() const {
    if constexpr (Kernel::kWidens) return shared->narrow[S % Kernel::kSides];
    else return shared.template stages<S>();
  }
  template <Side S> CUTGEN_DEVICE char* stage_of(PipelineState state) const {
    return Kernel::kWidens ? shared.template narrow<S>(state.stage) : shared.template cache<S>(state.stage);
  }

  template <Side S, class Hook>
  CUTGEN_DEVICE void load(Work const& work, PipelineState& state, Hook before_last) const {
    if (Spec::kPaged && params.gathers) gather<S>(work, state, before_last);
    else load_boxes<S>(work, state, before_last);
  }

  // Each lane loads one slab of one box, or several if there are too few lanes. So the warp covers a run of KV tiles,
  // and fetches the next run's page numbers meanwhile. A box's slabs are requested together, which memory serves
  // faster. A box with no live key is skipped.
  template <Side S, class Hook>
  CUTGEN_DEVICE void load_boxes(Work const& work, PipelineState& state, Hook before_last) const {
    using Head = typename Kernel::template HeadOf<S>;
    constexpr int kSlabs = Head::kLoadSlabs, kLanes = min(kSlabs, 32 * kBoxKeys / kTileKeys);  // of one box
    auto& pipeline = landing<S>();
    int const box = Spec::kPaged ? params.box_keys : kTileKeys, head = kv_head(work);
    int const run = 32 / kLanes * box / kTileKeys, own = lane / kLanes * box;
    int key = work.first_key + own, next = entry(work, key, box), page = 0;
    if (Kernel::kMayGoUnlisted && params.starts_early) wait_for_previous_kernel();
#pragma unroll 1
    for (int left = work.kv_tiles, kv_tile = 0; left; --left, state.advance()) {
      if (kv_tile == 0) {
        page = existing(next);
        if (left > run) next = entry(work, key + run * kTileKeys, box);
      }
      if (left == 1) before_last();
      bool const live = kv_tile == own / kTileKeys && is_live(work, key, box);
      int const boxes = __popc(__ballot_sync(kAllLanes, live && lane % kLanes == 0));
      if (lane == 0) pipeline.acquire(state, boxes * box * kSlabs * Head::kLoadBytes);
      __syncwarp();  // the stage is free
#pragma unroll
      for (int first = 0; first < kSlabs; first += kLanes) {
        int const slab = first + lane % kLanes;
        if (!live || (first + kLanes > kSlabs && slab >= kSlabs)) continue;
        Tma::copy(&params.cache[S], pipeline.full_barrier(state.stage),
                  uint64_t(params.keys_are_read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL),
                  stage_of<S>(state) + (slab * kTileKeys + own % kTileKeys) * Head::kLoadBytes,
                  Head::loaded_in(slab * Head::kLoadWidth), head, row_of(work, key), page);
      }
      if (++kv_tile == run) kv_tile = 0, key += run * kTileKeys;
    }
  }

  // Each lane finds one key in each round of 32. It reads the table a KV tile ahead, or with few registers a round.
  // Keys that are not live are skipped.
  template <Side S, class Hook>
  CUTGEN_DEVICE void gather(Work const& work, PipelineState& state, Hook before_last) const {
    constexpr int kRounds = ceil_div(kTileKeys, 32), kAhead = kHasRegisters ? kRounds : 1;
    constexpr int kSize = size_of(Spec::kTypeCache), kTogether = Kernel::kMayGoUnlisted ? 8 : 4;
    cutgen_tensor const& cache = params.gathered[S];
    auto& pipeline = landing<S>();
    int key = work.first_key + lane, pages[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) pages[i] = entry(work, key + 32 * i, 1);
    if (Kernel::kMayGoUnlisted && params.starts_early) wait_for_previous_kernel();
#pragma unroll 1
    for (int left = work.kv_tiles; left; --left, key += kTileKeys, state.advance()) {
      if (left == 1) before_last();
      pipeline.wait_until_empty(state);
#pragma unroll kAhead
      for (int i = 0; i < kRounds; ++i) {
        int const own = key + 32 * i, later = i + kAhead;
        int64_t const at = existing(pages[i % kAhead]) * cache.batch_stride +
                           uint32_t(own) % params.page * cache.row_stride + kv_head(work) * cache.col_stride;
        pages[i % kAhead] = entry(work, key + (later < kRounds ? 32 * later : kTileKeys + 32 * (later - kRounds)), 1);
        uint32_t const live = __ballot_sync(kAllLanes, 32 * i + lane < kTileKeys && is_live(work, own, 1));
        char const* const found = static_cast<char const*>(cache.data) + at * kSize;
        // Copies with no condition can each keep their address in registers of their own.
        if (kHasRegisters && live == kAllLanes)
          copy_keys<Kernel, S, kTogether, true>(found, live, stage_of<S>(state), 32 * i);
        else copy_keys<Kernel, S, 2, false>(found, live, stage_of<S>(state), 32 * i);
      }
      cutlass::arch::cpasync_barrier_arrive(pipeline.full_barrier(state.stage));
      __syncwarp();  // every lane's copies count towards the barrier before it can complete
      if (lane == 0) pipeline.full[state.stage].arrive();
    }
  }

  CUTGEN_DEVICE static void finish_gathering() {
    if constexpr (Spec::kPaged) asm volatile("cp.async.wait_all;" ::: "memory");
  }
};

}  // namespace cutgen::attention
