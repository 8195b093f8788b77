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
  int first_column = 0, columns = TileY::kRows;  // the rows of Y that a consumer multiplies by. It may take more.

  CUTGEN_DEVICE Mainloop(char* stages, Barriers& pipeline) : stages(stages), pipeline(pipeline) {}

  // Producer: loads K tiles `first + i` up to `first + end`, where `first` began this output tile, and calls `before`
  // for each. The first pass over the stages leaves zeros past the edge in every stage, so later passes load only the
  // rows that exist. A narrow tile can wait for this one thread, so all that depends on the edge stays out of its loop.
  template <class Hook>
  CUTGEN_DEVICE void load(Source<TileX> const& x, Source<TileY> const& y, int first, int i, int end, Hook before) {
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      int const bytes = x.bytes(pass) + y.bytes(pass), pass_end = pass ? end : min(end, Stages);
      auto const x_boxes = x.boxes(pass);
      auto const y_boxes = y.boxes(pass);
#pragma unroll 1
      for (; i < pass_end; ++i, state.advance()) {
        before(i);
        pipeline.acquire(state, bytes);
        x.load(x_boxes, first + i, stage_of<true>(state.stage), pipeline.full_barrier(state.stage));
        y.load(y_boxes, first + i, stage_of<false>(state.stage), pipeline.full_barrier(state.stage));
      }
    }
  }

  // Producer: starts the kernel. It requests the weights of the first `early` K tiles, at most one for each stage,
  // and runs `overlapped`. It reads nothing else until the previous kernel has ended.
  template <bool kWeightsAreX, class Hook>
  CUTGEN_DEVICE void start(Source<TileX> const& x, Source<TileY> const& y, int first, int early, Hook overlapped) {
#pragma unroll 1
    for (int i = 0; i < early; ++i, state.advance()) {
      pipeline.acquire(state, x.bytes(false) + y.bytes(false));
      load_side<kWeightsAreX>(x, y, first + i, i);
    }
    overlapped();
    wait_for_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < early; ++i) load_side<!kWeightsAreX>(x, y, first + i, i);
  }

  // Consumer: sets `acc` to the product over `k_tiles` K tiles, at least one, for the rows of X from `row` on.
  // It calls `issued(i)` once the wgmmas of K tile i have been issued.
  template <class Acc, class Hook> CUTGEN_DEVICE void multiply(Acc& acc, int row, int k_tiles, Hook issued) {
    with_narrowest(Instruction{}, columns, [&](auto chosen) { multiply_with(chosen, acc, row, k_tiles, issued); });
  }

 protected:
  // Accumulators that are twice as wide as Y hold a product of X's gate beside the product of its up.
  template <class Acc> static constexpr int kSides = Acc::kPerBlock == TileY::kRows ? 2 : 1;

  template <class Chosen, class Acc, class Hook>
  CUTGEN_DEVICE void multiply_with(Chosen, Acc& acc, int row, int k_tiles, Hook issued) {
    constexpr int kCount = kSides<Acc> == 2 ? Acc::kPerBlock : kAccCount<Chosen>;
    auto const x = Descriptor<TileX>(stages, row).pinned();
    auto const y = Descriptor<TileY>(stages + TileX::kBytes, first_column).pinned();
    InFlight<Acc, (Stages > 2), kCount, (Stages > 5 ? 16 : 32)> in_flight;
    int i = 0;
#pragma unroll 1
    do {
      uint32_t const offset = state.stage * kStageBytes;
      pipeline.wait(state);
      acc.template fence<kCount>();
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < TileX::kDepth; k += Descriptor<TileX>::kInstructionK) {
#pragma unroll
        for (int product = 0; product < Acc::kBlocks * kSides<Acc>; ++product) {
          int const b = product / kSides<Acc>, side = product % kSides<Acc>;
          issue<Chosen>(acc.block[b] + side * TileY::kRows / 2, i > 0 || k > 0,
                        x.at(offset, 64 * b + side * TileX::kRows / 2, k), y.at(offset, 0, k));
        }
      }
      cute::warpgroup_commit_batch();
      issued(i);
      in_flight.end_k_tile(acc, i, state.stage, releaser());
      state.advance();
    } while (++i < k_tiles);
    in_flight.end_loop(acc, releaser());
  }

  template <bool kX> CUTGEN_DEVICE char* stage_of(int stage) const {
    return stages + stage * kStageBytes + (kX ? 0 : TileX::kBytes);
  }

  template <bool kX>
  CUTGEN_DEVICE void load_side(Source<TileX> const& x, Source<TileY> const& y, int k_tile, int stage) {
    if constexpr (kX) x.load(x.boxes(false), k_tile, stage_of<kX>(stage), pipeline.full_barrier(stage));
    else y.load(y.boxes(false), k_tile, stage_of<kX>(stage), pipeline.full_barrier(stage));
  }

  CUTGEN_DEVICE auto releaser() {
    return [this](int stage) { pipeline.release(stage, cluster); };
  }
};

}  // namespace cutgen::sm90
