// The Hopper kernel for 4-bit weights. As in gemm/split.cuh, the weights fill wgmma's 64-row side, and the blocks of a
// cluster each take a part of K.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cutgen/gemm/split.cuh>
#include <cutgen/int4/kernel.hpp>
#include <cutgen/int4/mainloop.cuh>

namespace cutgen::gemm {

template <class Kernel, class Instruction> struct Int4Block {
  using Spec = typename Kernel::Spec;
  using Params = typename Kernel::Params;
  using Weights = typename Kernel::Weights;
  using Tokens = typename Kernel::Tokens;
  using Mainloop = w4::Mainloop<Instruction, Weights, Tokens, Kernel::kStages, Kernel::kWays>;
  using Grid = SplitBlock<Kernel, Instruction>;
  using Work = typename Grid::Work;

  static constexpr bool kInterleaved = Spec::kGating == Gating::interleaved;
  static constexpr int kGroupRows = Kernel::kTileCols / Kernel::kRowGroups;
  using Sums = hopper::Accumulators<kGroupRows / 64, Kernel::kTileRows>;

  CUTGEN_DEVICE static void sync_consumers() { cutlass::arch::NamedBarrier::sync(128 * Kernel::kGroups, 0); }

  CUTGEN_DEVICE static void produce(Params const& params, Mainloop& mainloop, Work const& work) {
    using hopper::CacheHint;
    CacheHint const once = params.tiles_down == 1 ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    w4::Source<Weights> const weights{params.weights, work.col * (kInterleaved ? 2 : 1), work.batch, once};
    hopper::Source<Tokens> const tokens{params.tokens, work.row, work.batch};
    int const early = params.weights_are_constant ? lesser(work.steps, Kernel::kStages) : 0;
    mainloop.start(weights, tokens, work.first_step, early, [&] {
      if (params.handover_steps > params.steps) allow_next_kernel();
      hopper::prefetch_to_l2(weights, work.first_step + early,
                             work.first_step + lesser(params.prefetch_end, work.steps));
    });
#pragma unroll 1
    for (int i = early; i < work.steps; ++i) {
      if (i == greater(work.steps - params.handover_steps, early)) allow_next_kernel();
      mainloop.load(weights, tokens, work.first_step, i);
    }
    allow_next_kernel();
  }

  // Leaves the block's sums in `partial`, [token][weight row]. Warpgroups that share rows add theirs in turn.
  CUTGEN_DEVICE static void multiply(Mainloop& mainloop, Work const& work, int warp, int tokens, float* partial) {
    int const way = warp / 4 / Kernel::kRowGroups, group_row = warp / 4 % Kernel::kRowGroups * kGroupRows;
    Sums sums;
    sums.for_each([](float& sum) { sum = 0; });
    if (work.steps > 0) mainloop.multiply(sums, group_row, way, work.steps);

    constexpr int kParts = kInterleaved ? 2 : 1;
    int const lane = threadIdx.x % 32, row = group_row + warp % 4 * 16 + lane / 4;
    float* const first = partial + lane % 4 * 2 * Kernel::kSumPitch + row % kParts * Kernel::kOutCols + row / kParts;
#pragma unroll
    for (int turn = 0; turn < Kernel::kWays; ++turn) {
      sync_consumers();  // first, every warp has read the stages that the sums overwrite; then, the turn before is over
#pragma unroll
      for (int i = 0; i < Sums::kPerBlock; ++i) {
        if (turn != way || i / 4 * 8 >= tokens) break;
#pragma unroll
        for (int b = 0; b < Sums::kBlocks; ++b) {
          float& total = first[(i / 4 * 8 + i % 2) * Kernel::kSumPitch + (64 * b + i / 2 % 2 * 8) / kParts];
          total = turn ? total + sums.block[b][i] : sums.block[b][i];
        }
      }
    }
  }

  CUTGEN_DEVICE static void consume(Params const& params, Mainloop& mainloop, Work const& work, int warp,
                                    float* partial) {
    // Beside many accumulators, the converted weights leave no registers for the epilogue's inputs.
    constexpr bool kReadsEarly = SplitEpilogue<Kernel>::kReadsEarly && Sums::kBlocks * Sums::kPerBlock <= 16;
    SplitEpilogue<Kernel> epilogue(params, work.row, work.col, work.batch, work.rank);
    wait_for_previous_kernel();
    if constexpr (kReadsEarly) epilogue.read_inputs();
    multiply(mainloop, work, warp, lesser(Kernel::kTileRows, params.rows - work.row), partial);
    if constexpr (!kReadsEarly) epilogue.read_inputs();
    if (params.splits > 1) hopper::share_with_cluster();  // every block's partial sums are written
    else sync_consumers();
    epilogue.finish(partial);
  }

  CUTGEN_DEVICE static void run(Params const& params, char* smem) {
    Mainloop mainloop(smem, *reinterpret_cast<typename Mainloop::Barriers*>(smem + Kernel::kBarrierOffset));
    int const warp = hopper::warp_index(), consumers = 4 * Kernel::kGroups;
    if (warp == consumers) {
      if (cute::elect_one_sync()) {
        w4::Source<Weights>::prefetch_maps(params.weights);
        hopper::prefetch_maps<Tokens>(params.tokens);
      }
      mainloop.pipeline.init(threadIdx.x % 32, consumers);
    }
    Work const work = Grid::find_work(params);
    __syncthreads();  // the barriers are initialised before anyone uses them

    if (warp >= consumers) {
      if constexpr (Kernel::Config::kLendsRegisters) cutlass::arch::warpgroup_reg_dealloc<40>();
      if (warp == consumers && cute::elect_one_sync()) produce(params, mainloop, work);
      __syncwarp();
      if (params.splits > 1) hopper::share_with_cluster();
    } else {
      if constexpr (Kernel::Config::kLendsRegisters) cutlass::arch::warpgroup_reg_alloc<232>();
      consume(params, mainloop, work, warp, reinterpret_cast<float*>(smem));
    }
    if (params.splits > 1) hopper::leave_cluster();
  }
};

}  // namespace cutgen::gemm
