// The split-K kernel's mainloop for a decoded weight.
#pragma once

#include <cutgen/formats/decoded/multiply.cuh>

namespace cutgen::decoded {

using sm90::Source;

template <class Instruction, class Weights, class Tokens, int Stages, int Slices> struct Mainloop {
  static constexpr int kStageBytes = Weights::kBytes + Tokens::kBytes;
  using Cluster = sm90::ClusterGrid<1, 1>;
  using Barriers = sm90::Pipeline<Stages, Cluster>;
  using ElementAcc = float;
  static constexpr int kProducers = 1;

  char* stages;
  Barriers& pipeline;
  sm90::PipelineState<Stages> state;

  CUTGEN_DEVICE Mainloop(char* stages, Barriers& pipeline) : stages(stages), pipeline(pipeline) {}

  // Producer: loads K tiles, as sm90::Mainloop::load does. Tokens past the edge are never loaded. Whatever a stage
  // holds in their place reaches only their own accumulators, which are never stored.
  template <class Hook>
  CUTGEN_DEVICE void load(Source<Weights> const& weights, sm90::Source<Tokens> const& tokens, int first, int i, int end,
                          Hook before) {
#pragma unroll 1
    for (; i < end; ++i) {
      before(i);
      load_tokens(tokens, first + i, claim(weights, tokens, first + i));
    }
  }

  // Producer: starts the kernel, as sm90::Mainloop::start does.
  template <bool kWeightsAreX, class Hook>
  CUTGEN_DEVICE void start(Source<Weights> const& weights, sm90::Source<Tokens> const& tokens, int first, int early,
                           Hook overlapped) {
#pragma unroll 1
    for (int i = 0; i < early; ++i) claim(weights, tokens, first + i);
    overlapped();
    wait_for_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < early; ++i) load_tokens(tokens, first + i, i);
  }

  // Consumer: sets `acc` to the product over `k_tiles` K tiles, at least one, for the tile's rows from `row` on.
  template <class Acc>
  CUTGEN_DEVICE void multiply(Acc& acc, typename Weights::Maps const& maps, Origin const& origin, int row, int slice,
                              int k_tiles) {
    Rows<Acc::kBlocks>(stages, maps, origin, row, 64, slice)
        .template run<Instruction>(
            acc, state, k_tiles, [&] { pipeline.wait(state); }, [&](int stage) { pipeline.release(stage, Cluster()); });
  }

 private:
  template <int Blocks> using Rows = Multiplier<Weights, Tokens, Stages, Blocks, Slices>;

  // Takes the next stage, and requests its weights.
  CUTGEN_DEVICE int claim(Source<Weights> const& weights, sm90::Source<Tokens> const& tokens, int k_tile) {
    int const stage = state.stage;
    pipeline.acquire(state, Weights::kLoadedBytes + tokens.bytes(true));
    weights.load(k_tile, stages + stage * kStageBytes, stages + Rows<1>::table_offset(stage),
                 pipeline.full_barrier(stage));
    state.advance();
    return stage;
  }

  CUTGEN_DEVICE void load_tokens(sm90::Source<Tokens> const& tokens, int k_tile, int stage) {
    tokens.load(tokens.boxes(true), k_tile, stages + stage * kStageBytes + Weights::kBytes,
                pipeline.full_barrier(stage));
  }
};

// Adapts Mainloop to the template parameters that SplitBlock gives its loop.
template <int Slices> struct Loop {
  template <class Spec, class Instruction, class Weights, class Tokens, int Stages, class Cluster, class Scales, bool>
  using Of = Mainloop<Instruction, Weights, Tokens, Stages, Slices>;
};

}  // namespace cutgen::decoded
