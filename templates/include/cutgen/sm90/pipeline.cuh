// A ring of shared-memory stages between one TMA producer thread and the consumer warps.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cutgen/core/types.hpp>

namespace cutgen::sm90 {

template <int Stages> struct PipelineState {
  int stage = 0;
  uint32_t phase = 0;

  CUTGEN_DEVICE void advance() {
    if (++stage == Stages) stage = 0, phase ^= 1;
  }

  CUTGEN_DEVICE void skip(uint32_t k_tiles) {
    uint32_t const position = stage + k_tiles;
    stage = position % Stages;
    phase ^= position / Stages % 2;
  }
};

// Blocks that share operands by multicast: those in a row share one operand, those in a column the other.
template <int Rows, int Cols> struct ClusterGrid {
  static constexpr int kRows = Rows, kCols = Cols, kSize = Rows * Cols;
  static constexpr int kPeers = Rows + Cols - 1;  // counting the block itself
  int row, col;

  CUTGEN_DEVICE ClusterGrid() {
    uint32_t const rank = kSize > 1 ? cute::block_rank_in_cluster() : 0;
    row = rank % Rows, col = rank / Rows;
  }

  CUTGEN_DEVICE uint16_t column_mask() const { return ((1 << Rows) - 1) << col * Rows; }
  CUTGEN_DEVICE uint16_t row_mask() const { return ((1 << kSize) - 1) / ((1 << Rows) - 1) << row; }
};

// wgmma and TMA share the async proxy, so a barrier alone orders them. Ordinary loads and ldmatrix do not: without this
// fence TMA can refill a stage while they are still in flight. A whole warp calls it before it releases such a stage.
CUTGEN_DEVICE void finish_reading_stage() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  __syncwarp();  // one lane releases the stage for all of them
}

// Every thread calls this, so that every peer's barriers are initialised before anyone signals them. Their own fence
// has released them. A plain cluster barrier would also wait for global memory, which costs half a microsecond.
template <int ClusterSize> CUTGEN_DEVICE void publish_barriers() {
  if constexpr (ClusterSize > 1) cute::cluster_arrive_relaxed();
  __syncthreads();
  if constexpr (ClusterSize > 1) cute::cluster_wait();
}

template <int Stages, class Cluster> struct Pipeline {
  using State = PipelineState<Stages>;

  cutlass::arch::ClusterTransactionBarrier full[Stages];  // orders TMA's writes before wgmma's reads
  cutlass::arch::ClusterBarrier empty[Stages];            // orders those reads, in every peer, before the next writes

  // Called by one warp, before `publish_barriers`. The instruction is uniform, so several lanes would only take turns.
  CUTGEN_DEVICE void init(int consumer_warps, int producers = 1) {
    if (cute::elect_one_sync()) {
#pragma unroll
      for (int stage = 0; stage < Stages; ++stage) {
        full[stage].init(producers);
        empty[stage].init(consumer_warps * Cluster::kPeers);
      }
    }
    cutlass::arch::fence_barrier_init();
  }

  CUTGEN_DEVICE void wait_until_empty(State state) { empty[state.stage].wait(state.phase ^ 1); }

  // Producer: claims a stage that `bytes` will fill. The first pass over the stages never blocks.
  CUTGEN_DEVICE void acquire(State state, uint32_t bytes) {
    wait_until_empty(state);
    full[state.stage].arrive_and_expect_tx(bytes);
  }

  CUTGEN_DEVICE uint64_t* full_barrier(int stage) { return reinterpret_cast<uint64_t*>(&full[stage]); }

  // Producer: keeps this block alive while a peer may still signal its barriers.
  CUTGEN_DEVICE void drain(State state) {
    for (int i = 0; i < Stages; ++i, state.advance()) wait_until_empty(state);
  }

  CUTGEN_DEVICE void wait(State state) { full[state.stage].wait(state.phase); }

  // Consumer: returns whether the next stage is already full, so that its wait can be skipped.
  CUTGEN_DEVICE bool is_next_full(State state) {
    state.advance();
    return full[state.stage].test_wait(state.phase);
  }

  // Consumer: every lane calls it, and lane r tells the block of rank r.
  CUTGEN_DEVICE void release(int stage, Cluster const& cluster) {
    int const lane = threadIdx.x % 32;
    if constexpr (Cluster::kSize > 1) {
      empty[stage].arrive(lane, (cluster.row_mask() | cluster.column_mask()) >> lane & 1);
    } else if (lane == 0) {
      empty[stage].arrive();
    }
  }
};

}  // namespace cutgen::sm90
