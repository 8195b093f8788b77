// The CuTe kernel for small M. The weights fill wgmma's 64-row side, the blocks of a cluster each take a part of K,
// and their partial sums are added in rank order through distributed shared memory.
#pragma once

#include <cutgen/gemm/split_epilogue.cuh>
#include <cutgen/hopper/cluster.cuh>
#include <cutgen/hopper/promoted.cuh>

namespace cutgen::gemm {

template <class Kernel, class Instruction,
          template <class, class, class, class, int, class, class, bool> class Loop = hopper::MainloopFor>
struct SplitBlock {
  using Spec = typename Kernel::Spec;
  using Params = typename Kernel::Params;
  using Weights = typename Kernel::Weights;
  using Tokens = typename Kernel::Tokens;
  using Mainloop = Loop<Spec, Instruction, Weights, Tokens, Kernel::kStages, hopper::ClusterGrid<1, 1>,
                        typename Kernel::Scales, true>;
  using Sum = typename Mainloop::Sum;

  static constexpr int kGroupRows = Kernel::kTileCols / Kernel::kGroups;
  static constexpr int kConsumers = 128 * Kernel::kGroups;

  struct Work {
    int row, col, batch, rank, first_step, steps;
  };

  // Tiles with the same weights are neighbours in the grid, so they meet in L2.
  CUTGEN_DEVICE static Work find_work(Params const& params) {
    uint32_t const rank = blockIdx.x % params.splits, tile = blockIdx.x / params.splits;
    uint32_t const column = tile / params.tiles_down;
    int const first = uint32_t(params.steps) * rank / params.splits;
    int const end = uint32_t(params.steps) * (rank + 1) / params.splits;
    return {int(tile % params.tiles_down) * Kernel::kTileRows,
            int(column % params.tiles_across) * Kernel::kOutCols,
            int(column / params.tiles_across),
            int(rank),
            first,
            end - first};
  }

  CUTGEN_DEVICE static void produce(Params const& params, Mainloop& mainloop, Work const& work) {
    using hopper::CacheHint;
    CacheHint const once = params.tiles_down == 1 ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    hopper::Source<Weights> const weights{params.weights, work.col, work.batch, once};
    hopper::Source<Tokens> const tokens{params.tokens, work.row, work.batch};
    int const early = params.weights_are_constant ? lesser(work.steps, Kernel::kStages) : 0;
    int const handover = work.steps - params.handover_steps;
    mainloop.template start<true>(weights, tokens, work.first_step, early, [&] {
      if (handover <= 0) allow_next_kernel();
      hopper::prefetch_to_l2(weights, work.first_step + early,
                             work.first_step + lesser(params.prefetch_end, work.steps));
    });
    // The next kernel starts as this one runs out of loads. Its early loads then keep memory busy in the gap between
    // the two; any sooner, and they would only compete with these.
#pragma unroll 1
    for (int i = early; i < work.steps; ++i) {
      if (i == greater(handover, early)) allow_next_kernel();
      mainloop.load(weights, tokens, work.first_step, i);
    }
    allow_next_kernel();
  }

  CUTGEN_DEVICE static void produce_scales(Params const& params, Mainloop& mainloop, Work const& work) {
    wait_for_previous_kernel();
    mainloop.load_scales(params.scales, work.row, work.col, work.batch, work.first_step, work.steps);
    mainloop.finish_scales();
  }

  CUTGEN_DEVICE static void multiply(Mainloop& mainloop, Work const& work, int warp, int tokens, float* partial) {
    hopper::Accumulators<kGroupRows / 64, Kernel::kTileRows, Sum> sums;
    sums.for_each([](Sum& sum) { sum = 0; });
    if (work.steps > 0) mainloop.multiply(sums, warp / 4 * kGroupRows, work.steps, [](int) {});
    cutlass::arch::NamedBarrier::sync(kConsumers, 0);  // every warp has read the stages that the sums overwrite

    int const lane = threadIdx.x % 32;
    Sum* const first = reinterpret_cast<Sum*>(partial) + lane % 4 * 2 * Kernel::kSumPitch + warp / 4 * kGroupRows +
                       warp % 4 * 16 + lane / 4;
#pragma unroll
    for (int i = 0; i < sums.kPerBlock; ++i) {
      if (i / 4 * 8 >= tokens) break;
#pragma unroll
      for (int b = 0; b < sums.kBlocks; ++b) {
        first[(i / 4 * 8 + i % 2) * Kernel::kSumPitch + 64 * b + i / 2 % 2 * 8] = sums.block[b][i];
      }
    }
  }

  CUTGEN_DEVICE static void run(Params const& params, char* smem) {
    Mainloop mainloop(smem, *reinterpret_cast<typename Mainloop::Barriers*>(smem + Kernel::kBarrierOffset));
    int const warp = hopper::warp_index();
    bool const is_producer = warp == 4 * Kernel::kGroups;
    if (is_producer) {
      if (cute::elect_one_sync()) {
        hopper::prefetch_maps<Weights>(params.weights);
        hopper::prefetch_maps<Tokens>(params.tokens);
      }
      mainloop.pipeline.init(threadIdx.x % 32, 4 * Kernel::kGroups, Mainloop::kProducers);
    }
    Work const work = find_work(params);
    __syncthreads();  // the barriers are initialised before anyone uses them

    float* const partial = reinterpret_cast<float*>(smem);
    bool const is_split = params.splits > 1;
    if (warp >= 4 * Kernel::kGroups) {
      if (is_producer && cute::elect_one_sync()) produce(params, mainloop, work);
      if constexpr (Kernel::Scales::kAny) {
        if (!is_producer) produce_scales(params, mainloop, work);
      }
      __syncwarp();
      if (is_split) hopper::share_with_cluster();
    } else {
      SplitEpilogue<Kernel> epilogue(params, work.row, work.col, work.batch, work.rank);
      wait_for_previous_kernel();
      if constexpr (SplitEpilogue<Kernel>::kReadsEarly) epilogue.read_inputs();
      multiply(mainloop, work, warp, lesser(Kernel::kTileRows, params.rows - work.row), partial);
      if constexpr (!SplitEpilogue<Kernel>::kReadsEarly) epilogue.read_inputs();
      if (is_split) hopper::share_with_cluster();  // every block's partial sums are written
      else cutlass::arch::NamedBarrier::sync(kConsumers, 0);
      epilogue.finish(partial);
    }
    if (is_split) hopper::leave_cluster();
  }
};

}  // namespace cutgen::gemm
