// The CuTe kernel for small M. The weights fill wgmma's 64-row side. The blocks of a cluster each take a part of K,
// and add their partial accumulators in rank order through distributed shared memory.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cutgen/gemm/sm90/split_epilogue.cuh>
#include <cutgen/scheduler/split_k.cuh>
#include <cutgen/sm90/cluster.cuh>
#include <cutgen/sm90/promoted.cuh>

namespace cutgen::gemm {

template <class Kernel, class Instruction,
          template <class, class, class, class, int, class, class, bool> class Loop = sm90::MainloopFor>
struct SplitBlock {
  using Spec = typename Kernel::Spec;
  using Params = typename Kernel::Params;
  using Weights = typename Kernel::Weights;
  using Tokens = typename Kernel::Tokens;
  using Mainloop =
      Loop<Spec, Instruction, Weights, Tokens, Kernel::kStages, sm90::ClusterGrid<1, 1>, typename Kernel::Scales, true>;
  using ElementAcc = typename Mainloop::ElementAcc;

  static constexpr bool kDecodes = Spec::Format::kIsDecoded;
  static constexpr int kGroupRows = Kernel::kTileCols / Kernel::kRowGroups, kConsumerWarps = 4 * Kernel::kGroups;
  // How many halves (gate and up) are interleaved among the weight's rows.
  static constexpr int kParts = Kernel::kReadsInterleaved && Spec::kGating == Gating::interleaved ? 2 : 1;
  using Acc = sm90::Accumulators<kGroupRows / 64, Kernel::kTileRows, ElementAcc>;

  CUTGEN_DEVICE static void sync_consumers() { cutlass::arch::NamedBarrier::sync(32 * kConsumerWarps, 0); }

  CUTGEN_DEVICE static void produce(Params const& params, Mainloop& mainloop, Work const& work) {
    using sm90::CacheHint;
    CacheHint const once = params.tiles_down.value == 1 ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    sm90::Source<Weights> const weights{params.weights, {params.cols}, work.col * kParts, work.batch, once};
    sm90::Source<Tokens> const tokens{params.tokens, {params.rows}, work.row, work.batch};
    int const first = work.first_k_tile, early = params.weights_are_constant ? min(work.k_tiles, Kernel::kStages) : 0;
    int const handover = work.k_tiles - params.handover_k_tiles;
    mainloop.template start<true>(weights, tokens, first, early, [&] {
      if (Kernel::hands_over_at_once(params, handover)) allow_next_kernel();
      sm90::prefetch_to_l2(weights, first + early, first + min(params.prefetch_end, work.k_tiles));
    });
    // The next kernel starts as this one runs out of loads. Its early loads then keep memory busy in the gap between
    // the two; any sooner, and they would only compete with these.
    mainloop.load(weights, tokens, first, early, work.k_tiles, [&](int i) {
      if (i == max(handover, early)) allow_next_kernel();
    });
    allow_next_kernel();
  }

  CUTGEN_DEVICE static void produce_scales(Params const& params, Mainloop& mainloop, Work const& work) {
    wait_for_previous_kernel();
    mainloop.load_scales(params.scales, work.row, work.col, work.batch, work.first_k_tile, work.k_tiles);
    mainloop.finish_scales();
  }

  // Leaves the block's accumulators in `partial`, as [token][weight row]. The slices of K add theirs in order.
  CUTGEN_DEVICE static void multiply(Params const& params, Mainloop& mainloop, Work const& work, int warp, int tokens,
                                     float* partial) {
    int const slice = kDecodes ? warp / 4 / Kernel::kRowGroups : 0;
    int const group_row = (kDecodes ? warp / 4 % Kernel::kRowGroups : warp / 4) * kGroupRows;
    Acc acc;
    acc.for_each([](ElementAcc& value) { value = 0; });
    if (work.k_tiles > 0) {
      if constexpr (kDecodes) {
        int const k = work.first_k_tile * Weights::kDepth;
        mainloop.multiply(acc, params.weights, {work.col * kParts, k, work.batch}, group_row, slice, work.k_tiles);
      } else {
        mainloop.multiply(acc, group_row, work.k_tiles, [](int) {});
      }
    }

    int const lane = threadIdx.x % 32, row = group_row + warp % 4 * 16 + lane / 4;
    ElementAcc* const first = reinterpret_cast<ElementAcc*>(partial) + lane % 4 * 2 * Kernel::kAccPitch +
                              row % kParts * Kernel::kOutCols + row / kParts;
#pragma unroll
    for (int writer = 0; writer < Kernel::kSlices; ++writer) {
      sync_consumers();  // every warp has read the stages that these overwrite, and the previous slice has written
#pragma unroll
      for (int i = 0; i < Acc::kPerBlock; ++i) {
        if (writer != slice || i / 4 * 8 >= tokens) break;
#pragma unroll
        for (int b = 0; b < Acc::kBlocks; ++b) {
          ElementAcc& total = first[(i / 4 * 8 + i % 2) * Kernel::kAccPitch + (64 * b + i / 2 % 2 * 8) / kParts];
          total = writer ? total + acc.block[b][i] : acc.block[b][i];
        }
      }
    }
  }

  CUTGEN_DEVICE static void run(Params const& params, char* smem) {
    Mainloop mainloop(smem, *reinterpret_cast<typename Mainloop::Barriers*>(smem + Kernel::kBarrierOffset));
    int const warp = sm90::warp_index();
    bool const is_producer = warp == kConsumerWarps;
    if (is_producer && cute::elect_one_sync()) {
      sm90::Source<Weights>::prefetch_maps(params.weights, params.cols);
      sm90::Source<Tokens>::prefetch_maps(params.tokens, params.rows);
    }
    if (warp == 0) mainloop.pipeline.init(kConsumerWarps, Mainloop::kProducers);
    SplitKScheduler<Kernel> const scheduler{params};
    Work const work = scheduler.work();
    __syncthreads();  // the barriers are initialised before anyone uses them

    float* const partial = reinterpret_cast<float*>(smem);
    bool const is_split = params.splits.value > 1;
    if (warp >= kConsumerWarps) {
      if constexpr (Kernel::kReallocates) cutlass::arch::warpgroup_reg_dealloc<sm90::kProducerRegisters>();
      if (is_producer && cute::elect_one_sync()) produce(params, mainloop, work);
      if constexpr (Kernel::Scales::kAny) {
        if (!is_producer) produce_scales(params, mainloop, work);
      }
      __syncwarp();
      if (is_split) sm90::share_with_cluster();
    } else {
      if constexpr (Kernel::kReallocates) cutlass::arch::warpgroup_reg_alloc<sm90::kConsumerRegisters>();
      // Beside many accumulators, decoded weights leave no registers for the epilogue's inputs.
      constexpr bool kReadsEarly =
          SplitEpilogue<Kernel>::kReadsEarly && (!kDecodes || Acc::kBlocks * Acc::kPerBlock <= 16);
      SplitEpilogue<Kernel> epilogue(params, work.row, work.col, work.batch, scheduler.rank());
      wait_for_previous_kernel();
      if constexpr (kReadsEarly) epilogue.read_inputs();
      multiply(params, mainloop, work, warp, min(Kernel::kTileRows, params.rows - work.row), partial);
      if constexpr (!kReadsEarly) epilogue.read_inputs();
      if (is_split) sm90::share_with_cluster();  // every block's partial accumulators are written
      else sync_consumers();
      epilogue.finish(partial);
    }
    if (is_split) sm90::leave_cluster();
  }
};

}  // namespace cutgen::gemm
