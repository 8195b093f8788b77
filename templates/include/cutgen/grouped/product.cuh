// The grouped kernel. Each block stays resident and works through tiles. One warp loads weights, up to two load tokens,
// one or two warpgroups multiply, and one warp sends their results out while they begin the next tile.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cutgen/grouped/epilogue.cuh>
#include <cutgen/grouped/multiply.cuh>
#include <cutgen/grouped/tokens.cuh>

namespace cutgen::grouped {

// One warp's view of the stages. After a tile's last K tile come the stages that its results borrow: the loaders pass
// them on empty, the consumers fill them, and the storing warp releases them.
template <class Kernel> struct Ring {
  using Cluster = sm90::ClusterGrid<1, Kernel::kMulticast>;
  using Pipeline = sm90::Pipeline<Kernel::kStages, Cluster>;
  using Barrier = cutlass::arch::ClusterBarrier;

  char* smem;
  Pipeline& pipeline;
  Barrier& written;  // orders the consumers' writes of results before the stores
  Barrier& sent;     // orders those stores before the next writes
  Cluster cluster;
  sm90::PipelineState<Kernel::kStages> state;

  CUTGEN_DEVICE explicit Ring(char* smem)
      : smem(smem),
        pipeline(*reinterpret_cast<Pipeline*>(smem + Kernel::kBarrierOffset)),
        written(*reinterpret_cast<Barrier*>(&pipeline + 1)),
        sent((&written)[1]) {}

  CUTGEN_DEVICE void init() {
    if (cute::elect_one_sync()) written.init(Kernel::kConsumerWarps), sent.init(1);
    pipeline.init(Kernel::kConsumerWarps, 1 + TokenLoader<Kernel>::kArrivals);
  }

  CUTGEN_DEVICE char* stage() const { return smem + state.stage * Kernel::kStageBytes; }
  CUTGEN_DEVICE float* scales() const {
    return reinterpret_cast<float*>(smem + Kernel::kScaleOffset + state.stage * Kernel::kScaleBytes);
  }
  CUTGEN_DEVICE void wait_until_full() {
    pipeline.wait(state);
    if constexpr (Kernel::kGathers) cutlass::arch::fence_view_async_shared();  // cp.async's writes, for wgmma
  }
  CUTGEN_DEVICE void wait_until_empty() { pipeline.wait_until_empty(state); }
  CUTGEN_DEVICE void release(int stage) { pipeline.release(stage, cluster); }

  // Returns where a token's results lie. `state` must be at the first borrowed stage.
  CUTGEN_DEVICE char* line(int token) const {
    int const beyond = token - Kernel::kOwnLines;
    if (Kernel::kOwnLines == Kernel::kTileRows || beyond < 0) {
      return smem + Kernel::kLineOffset + token * Kernel::kLineBytes;
    }
    int const at = state.stage + beyond / Kernel::kStageLines;
    return smem + (at < Kernel::kStages ? at : at - Kernel::kStages) * Kernel::kStageBytes +
           beyond % Kernel::kStageLines * Kernel::kLineBytes;
  }
};

template <class Kernel, class Instructions> struct ProductBlock {
  using Params = typename Kernel::Params;
  using Weights = typename Kernel::Weights;
  using Stages = Ring<Kernel>;
  using Multiply = std::conditional_t<Kernel::kDecodes, DecodingMultiplier<Kernel, Stages>, Multiplier<Kernel, Stages>>;
  static constexpr Type kOut = Kernel::Spec::kTypeOut;
  static constexpr int kLoaderRegisters = Kernel::kGathers && Kernel::kTileRows > 80 ? 72 : 56;
  // The loaders give up registers to two warpgroups, or to one that decodes beside another block.
  static constexpr bool kReallocates = Kernel::kGroups == 2 || (Kernel::kDecodes && Kernel::kMinBlocks == 2);
  static constexpr int kConsumerRegisters =
      Kernel::kGroups == 2 ? sm90::kConsumerRegisters - (kLoaderRegisters - sm90::kProducerRegisters) / 2
                           : 256 - kLoaderRegisters;

  // With few rows the first product leaves memory idle, and L2 has room for this much of each block's weights.
  static constexpr int kFewRows = 64, kEarlyTiles = max(Kernel::kStages, (192 << 10) / Weights::kBytes);

  CUTGEN_DEVICE static auto source_of(Params const& params, Stages const& ring, Work const& work,
                                      sm90::CacheHint hint) {
    sm90::Source<Weights> source{params.weights, {params.cols}, work.col, work.batch, hint};
    if constexpr (Kernel::kMulticast > 1) {
      source.multicast_rank = ring.cluster.col, source.multicast_mask = ring.cluster.row_mask();
    }
    return source;
  }

  // Before the dependency wait the offsets may be stale. That only fetches the wrong weights into L2.
  CUTGEN_DEVICE static void prefetch_weights(Params const& params, Stages const& ring) {
    ExpertWork work;
    if (ExpertScheduler<Kernel, /*kSpeculative=*/true>(params).next(work) && cute::elect_one_sync()) {
      auto const source = source_of(params, ring, work, {});
      sm90::prefetch_to_l2(source, 0, min(work.k_tiles, params.rows > kFewRows ? Kernel::kStages : kEarlyTiles));
    }
    __syncwarp();
  }

  // Rows past the weights' edge are left stale, since their accumulators are never stored.
  CUTGEN_DEVICE static void load_weights(Params const& params, Stages& ring) {
    using sm90::CacheHint;
    if (cute::elect_one_sync()) sm90::Source<Weights>::prefetch_maps(params.weights, params.cols);
    if (params.prefetches_weights) prefetch_weights(params, ring);
    wait_for_previous_kernel();
    ExpertScheduler<Kernel> scheduler(params);
    for (ExpertWork work; scheduler.next(work);) {
      // Weights that only stream should not push the rest out of L2. Under wide tiles the hint measured slower.
      bool const streams = work.weights_are_read_once && work.cta_rows <= 32;
      CacheHint const hint = streams ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
      auto const source = source_of(params, ring, work, hint);
      int const bytes = source.bytes(true);
      auto const boxes = source.boxes(true);
#pragma unroll 1
      for (int k_tile = 0; k_tile < work.k_tiles + Kernel::borrowed_stages(work.cta_rows);
           ++k_tile, ring.state.advance()) {
        ring.wait_until_empty();
        __syncwarp();  // no lane is still waiting when the stage comes round again
        if (!cute::elect_one_sync()) continue;
        ring.pipeline.full[ring.state.stage].arrive_and_expect_tx(k_tile < work.k_tiles ? bytes : 0);
        if (k_tile >= work.k_tiles) continue;
        uint64_t* const full = ring.pipeline.full_barrier(ring.state.stage);
        if constexpr (Kernel::kDecodes) source.load(k_tile, ring.stage(), reinterpret_cast<char*>(ring.scales()), full);
        else source.load(boxes, k_tile, ring.stage(), full);
      }
    }
    if constexpr (Kernel::kMulticast > 1) ring.pipeline.drain(ring.state);
  }

  CUTGEN_DEVICE static void load_tokens(Params const& params, Stages& ring) {
    if (!Kernel::kGathers && cute::elect_one_sync()) cute::prefetch_tma_descriptor(&params.tokens);
    wait_for_previous_kernel();
    allow_next_kernel();  // only now, so that the offsets are written before it prefetches from them
    ExpertScheduler<Kernel> scheduler(params);
    for (ExpertWork work; scheduler.next(work);) {
      TokenLoader<Kernel> loader(params, work);
#pragma unroll 1
      for (int k_tile = 0; k_tile < work.k_tiles + Kernel::borrowed_stages(work.cta_rows);
           ++k_tile, ring.state.advance()) {
        auto& full = ring.pipeline.full[ring.state.stage];
        ring.wait_until_empty();
        __syncwarp();
        if (k_tile < work.k_tiles) loader.load(k_tile, ring.stage() + Weights::kBytes, ring.scales(), full);
        else loader.skip(full);
      }
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  CUTGEN_DEVICE static void consume(Params const& params, Stages& ring, int warp) {
    Multiply multiplier{ring, warp / 4};
    wait_for_previous_kernel();
    ExpertScheduler<Kernel> scheduler(params);
    uint32_t phase = 0;
    for (ExpertWork work; scheduler.next(work); phase ^= 1) {
      Epilogue<Kernel> const epilogue(params, work, warp);
      multiplier.run(Instructions{}, params, work, [&](auto const& acc) {
        auto after = ring.state;
        for (int i = 0; i < Kernel::borrowed_stages(work.cta_rows); ++i, after.advance()) ring.pipeline.wait(after);
        ring.sent.wait(phase ^ 1);
        epilogue.write(acc, [&](int token) { return ring.line(token); });
        ring.state = after;
      });
      cute::tma_store_fence();
      __syncwarp();  // every lane's writes are visible to the bulk copies
      if (threadIdx.x % 32 == 0) ring.written.arrive();
    }
  }

  // Stores the contiguous lines of the tokens from `first` up to `end`. Each line is a copy of its own, so that nothing
  // is written to another expert's rows.
  CUTGEN_DEVICE static void send(Params const& params, ExpertWork const& work, char const* line, int first, int end) {
    int const cols = min(Kernel::kOutCols, params.cols - work.col), count = min(end, work.rows) - first;
    Stored<kOut>* target = address<kOut>(params.out, work.row + first, work.col, 0);
    if (!params.vector_stores) {
#pragma unroll 1
      for (int i = 0; i < count; ++i, line += Kernel::kLineBytes, target += params.out.row_stride) {
        for (int col = threadIdx.x % 32; col < cols; col += 32) {
          target[col * params.out.col_stride] = reinterpret_cast<Stored<kOut> const*>(line)[col];
        }
      }
      sm90::finish_reading_stage();
    } else if (cute::elect_one_sync()) {
#pragma unroll 4
      for (int i = 0; i < count; ++i, line += Kernel::kLineBytes, target += params.out.row_stride) {
        cute::SM90_BULK_COPY_S2G::copy(line, target, cols * size_of(kOut));
      }
      cute::tma_store_arrive();
      cute::tma_store_wait<0>();
    }
    __syncwarp();  // the lines have been read
  }

  // The borrowed stages go first, since the loaders are waiting for them.
  CUTGEN_DEVICE static void store(Params const& params, Stages& ring) {
    wait_for_previous_kernel();
    ExpertScheduler<Kernel> scheduler(params);
    uint32_t phase = 0;
    for (ExpertWork work; scheduler.next(work); phase ^= 1) {
      ring.state.skip(work.k_tiles);
      ring.written.wait(phase);
      for (int i = 0; i < Kernel::borrowed_stages(work.cta_rows); ++i, ring.state.advance()) {
        int const first = Kernel::kOwnLines + i * Kernel::kStageLines;
        send(params, work, ring.stage(), first, first + Kernel::kStageLines);
        for (int warp = 0; warp < Kernel::kConsumerWarps; ++warp) ring.release(ring.state.stage);
      }
      send(params, work, ring.smem + Kernel::kLineOffset, 0, Kernel::kOwnLines);
      if (threadIdx.x % 32 == 0) ring.sent.arrive();
    }
  }

  CUTGEN_DEVICE static void run(Params const& params, char* smem) {
    Stages ring(smem);
    int const warp = sm90::warp_index(), role = warp - Kernel::kConsumerWarps;
    if (warp == 0) ring.init();
    sm90::publish_barriers<Kernel::kMulticast>();

    if (role >= 0) {
      if constexpr (kReallocates) cutlass::arch::warpgroup_reg_dealloc<kLoaderRegisters>();
      if (role == 0) load_weights(params, ring);
      else if (role == 1) store(params, ring);
      else if (role - 2 < TokenLoader<Kernel>::kWarps) load_tokens(params, ring);
    } else {
      if constexpr (kReallocates) cutlass::arch::warpgroup_reg_alloc<kConsumerRegisters>();
      consume(params, ring, warp);
    }
  }
};

}  // namespace cutgen::grouped
