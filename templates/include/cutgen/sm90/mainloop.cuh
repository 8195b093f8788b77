// The TMA and wgmma mainloop: a producer thread fills the pipeline, and warpgroups multiply what it holds.
#pragma once

#include <cutgen/core/pdl.cuh>
#include <cutgen/sm90/operand.cuh>
#include <cutgen/sm90/pipeline.cuh>
#include <cutgen/sm90/wgmma.cuh>

namespace cutgen::sm90 {

// `TileX` supplies wgmma's rows and `TileY` its columns. Either can be the weights.
template <class Instruction, class TileX, class TileY, int Stages, class Cluster> struct Mainloop {
  static constexpr int kStageBytes = TileX::kBytes + TileY::kBytes;
  using Barriers = Pipeline<Stages, Cluster>;
  using State = PipelineState<Stages>;
  using ElementAcc = std::remove_extent_t<typename Instruction::CRegisters>;  // int8's signed accumulators are uint32_t
  static constexpr int kPartialAccs = 0, kProducers = 1;                      // PromotedMainloop overrides these

  char* stages;
  Barriers& pipeline;
  Cluster cluster;
  State state;

  CUTGEN_DEVICE Mainloop(char* stages, Barriers& pipeline) : stages(stages), pipeline(pipeline) {}

  // Producer: loads K tile `first + i`, where `first` began this output tile. The first pass over the stages leaves
  // zeros past the edge in every stage, so later passes load only the rows that exist.
  CUTGEN_DEVICE void load(Source<TileX> const& x, Source<TileY> const& y, int first, int i) {
    bool const trim = i >= Stages;
    pipeline.acquire(state, kStageBytes - (trim ? x.trimmed_bytes() + y.trimmed_bytes() : 0));
    load_side<true>(x, y, first + i, state.stage, trim);
    load_side<false>(x, y, first + i, state.stage, trim);
    state.advance();
  }

  // Producer: starts the kernel. It requests the weights of the first `early` K tiles, at most one for each stage,
  // and runs `overlapped`. It reads nothing else until the previous kernel has ended.
  template <bool kWeightsAreX, class Hook>
  CUTGEN_DEVICE void start(Source<TileX> const& x, Source<TileY> const& y, int first, int early, Hook overlapped) {
    for (int i = 0; i < early; ++i, state.advance()) {
      pipeline.acquire(state, kStageBytes);
      load_side<kWeightsAreX>(x, y, first + i, i);
    }
    overlapped();
    wait_for_previous_kernel();
    for (int i = 0; i < early; ++i) load_side<!kWeightsAreX>(x, y, first + i, i);
  }

  // Consumer: sets `acc` to the product over `k_tiles` K tiles, at least one, for the rows of X from `row` on.
  // It calls `issued(i)` once the wgmmas of K tile i have been issued.
  template <class Acc, class Hook> CUTGEN_DEVICE void multiply(Acc& acc, int row, int k_tiles, Hook issued) {
    Descriptor<TileX> const x(stages, row);
    Descriptor<TileY> const y(stages + TileX::kBytes, 0);
    InFlight<Acc, (Stages > 2)> in_flight;
#pragma unroll 1
    for (int i = 0; i < k_tiles; ++i, state.advance()) {
      uint32_t const offset = state.stage * kStageBytes;
      pipeline.wait(state);
      acc.fence();
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < TileX::kDepth; k += Descriptor<TileX>::kInstructionK) {
#pragma unroll
        for (int b = 0; b < Acc::kBlocks; ++b) {
          issue<Instruction>(acc.block[b], i > 0 || k > 0, x.at(offset, 64 * b, k), y.at(offset, 0, k));
        }
      }
      cute::warpgroup_commit_batch();
      issued(i);
      in_flight.end_k_tile(acc, i, state.stage, releaser());
    }
    in_flight.end_loop(acc, releaser());
  }

 protected:
  template <bool kX>
  CUTGEN_DEVICE void load_side(Source<TileX> const& x, Source<TileY> const& y, int k_tile, int stage,
                               bool trim = false) {
    if constexpr (kX) x.load(k_tile, stages + stage * kStageBytes, pipeline.full_barrier(stage), trim);
    else y.load(k_tile, stages + stage * kStageBytes + TileX::kBytes, pipeline.full_barrier(stage), trim);
  }

  CUTGEN_DEVICE auto releaser() {
    return [this](int stage) { pipeline.release(stage, cluster); };
  }
};

}  // namespace cutgen::sm90
