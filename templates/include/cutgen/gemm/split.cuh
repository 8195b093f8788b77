// The CuTe kernel for small M. The weights fill wgmma's 64-row side, the blocks of a cluster each take a part of K,
// and their partial sums are added in rank order through distributed shared memory.
#pragma once

#include <cutgen/convert.cuh>
#include <cutgen/gemm/split.hpp>
#include <cutgen/hopper/mainloop.cuh>

namespace cutgen::gemm {

template <class Kernel, class Instruction> struct SplitBlock {
  using Spec = typename Kernel::Spec;
  using Params = typename Kernel::Params;
  using Weights = typename Kernel::Weights;
  using Tokens = typename Kernel::Tokens;
  using Mainloop = hopper::Mainloop<Instruction, Weights, Tokens, Kernel::kStages, hopper::ClusterGrid<1, 1>>;

  static constexpr int kGroupRows = Kernel::kTileCols / Kernel::kGroups;
  static constexpr int kConsumers = 128 * Kernel::kGroups, kMaxSplits = CUTGEN_MAX_CLUSTER;
  static constexpr int kQuads = Kernel::kOutCols / 4;  // the epilogue works on four neighbouring columns at a time
  static constexpr int kBatch = Kernel::kTileRows >= 64 && kInputCount<Spec> <= 2 ? 4 : 1;  // quads in flight a thread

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
      int const end = early ? lesser(early + params.prefetch_steps, work.steps) : 0;
      for (int i = early; i < end; ++i) weights.prefetch_to_l2(work.first_step + i);
    });
    // The next kernel starts as this one runs out of loads. Its early loads then keep memory busy in the gap between
    // the two; any sooner, and they would only compete with these.
#pragma unroll 1
    for (int i = early; i < work.steps; ++i) {
      if (i == greater(handover, early)) allow_next_kernel();
      mainloop.load(weights, tokens, work.first_step + i);
    }
    allow_next_kernel();
  }

  CUTGEN_DEVICE static void multiply(Mainloop& mainloop, Work const& work, int warp, int tokens, float* partial) {
    hopper::Accumulators<kGroupRows / 64, Kernel::kTileRows> sums;
    sums.for_each([](float& sum) { sum = 0; });
    if (work.steps > 0) mainloop.multiply(sums, warp / 4 * kGroupRows, work.steps, [](int) {});
    cutlass::arch::NamedBarrier::sync(kConsumers, 0);  // every warp has read the stages that the sums overwrite

    int const lane = threadIdx.x % 32;
    float* const first = partial + lane % 4 * 2 * Kernel::kSumPitch + warp / 4 * kGroupRows + warp % 4 * 16 + lane / 4;
#pragma unroll
    for (int i = 0; i < sums.kPerBlock; ++i) {
      if (i / 4 * 8 >= tokens) break;
#pragma unroll
      for (int b = 0; b < sums.kBlocks; ++b) {
        first[(i / 4 * 8 + i % 2) * Kernel::kSumPitch + 64 * b + i / 2 % 2 * 8] = sums.block[b][i];
      }
    }
  }

  struct QuadInputs {
    float of[4][kInputSlots<Spec>];
  };

  CUTGEN_DEVICE static QuadInputs read_inputs(Params const& params, Work const& work, int quad) {
    QuadInputs inputs;
    int const row = lesser(work.row + quad / kQuads, params.rows - 1), col = work.col + quad % kQuads * 4;
    static_for<kInputCount<Spec>>([&](auto index) {
      constexpr int I = decltype(index)::value;
      constexpr bool kPerColumn = kAxesOf<Spec, I> == Axes::n || kAxesOf<Spec, I> == Axes::mn;
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        inputs.of[e][I] = e > 0 && !kPerColumn ? inputs.of[0][I]
                                               : load<kTypeOf<Spec, I>>(params.inputs[I], row,
                                                                        lesser(col + e, params.cols - 1), work.batch);
      }
    });
    return inputs;
  }

  CUTGEN_DEVICE static void write_quad(Params const& params, Work const& work, int quad, QuadInputs const& inputs,
                                       float const (&sums)[kHalves<Spec>][4]) {
    constexpr Type kOut = Spec::kTypeOut;
    int const row = work.row + quad / kQuads, col = work.col + quad % kQuads * 4;
    if (col >= params.cols) return;
    float results[4];
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      if constexpr (kHalves<Spec> == 2) results[e] = evaluate<Spec>(inputs.of[e], sums[0][e], sums[1][e]);
      else results[e] = evaluate<Spec>(inputs.of[e], sums[0][e]);
    }
    Stored<kOut>* const out = address<kOut>(params.out, row, col, work.batch);
    if (params.vector_stores) {
      struct alignas(4 * size_of(kOut)) Quad {
        Pair<kOut> low, high;
      } const packed{to_pair<kOut>(results[0], results[1]), to_pair<kOut>(results[2], results[3])};
      using Word = std::conditional_t<size_of(kOut) == 2, uint2, uint4>;
      *reinterpret_cast<Word*>(out) = reinterpret_cast<Word const&>(packed);
      return;
    }
#pragma unroll
    for (int e = 0; e < 4; ++e) {
      if (col + e < params.cols) out[e * params.out.col_stride] = Stored<kOut>(results[e]);
    }
  }

  // Adds up `kBatch` quads, `stride` apart. Every remote read is issued before any result is stored.
  CUTGEN_DEVICE static void finish_quads(Params const& params, Work const& work, float* partial, int first, int stride,
                                         int count, QuadInputs const (&inputs)[kBatch]) {
    float sums[kBatch][kHalves<Spec>][4] = {};
#pragma unroll(kBatch == 1 ? kMaxSplits : 1)
    for (int rank = 0; rank < (kBatch == 1 ? kMaxSplits : params.splits); ++rank) {
      bool const present = rank < params.splits;
      auto const* remote = static_cast<float const*>(__cluster_map_shared_rank(partial, present ? rank : 0));
#pragma unroll
      for (int q = 0; q < kBatch; ++q) {
        int const quad = lesser(first + q * stride, count - 1);
#pragma unroll
        for (int h = 0; h < kHalves<Spec>; ++h) {
          float const* at = remote + quad / kQuads * Kernel::kSumPitch + h * Kernel::kOutCols + quad % kQuads * 4;
          float4 const part = present ? *reinterpret_cast<float4 const*>(at) : float4{};
          sums[q][h][0] += part.x, sums[q][h][1] += part.y, sums[q][h][2] += part.z, sums[q][h][3] += part.w;
        }
      }
    }
#pragma unroll
    for (int q = 0; q < kBatch; ++q) {
      if (first + q * stride < count) write_quad(params, work, first + q * stride, inputs[q], sums[q]);
    }
  }

  CUTGEN_DEVICE static void run(Params const& params, char* smem) {
    Mainloop mainloop(smem, *reinterpret_cast<typename Mainloop::Barriers*>(smem + Kernel::kBarrierOffset));
    int const warp = hopper::warp_index();
    bool const is_producer = warp == 4 * Kernel::kGroups;
    if (is_producer) {
      if (cute::elect_one_sync()) hopper::prefetch_maps(params.weights), hopper::prefetch_maps(params.tokens);
      mainloop.pipeline.init(threadIdx.x % 32, 4 * Kernel::kGroups);
    }
    Work const work = find_work(params);
    __syncthreads();  // the barriers are initialised before anyone uses them

    float* const partial = reinterpret_cast<float*>(smem);
    int const tokens = lesser(Kernel::kTileRows, params.rows - work.row);
    int const count = is_producer ? 0 : tokens * kQuads, stride = params.splits * kConsumers;
    int first = work.rank * kConsumers + threadIdx.x;
    QuadInputs inputs[kBatch];
    auto const read_batch = [&] {
#pragma unroll
      for (int q = 0; q < kBatch; ++q) {
        if (first + q * stride < count) inputs[q] = read_inputs(params, work, first + q * stride);
      }
    };
    if (is_producer) {
      if (cute::elect_one_sync()) produce(params, mainloop, work);
      __syncwarp();
    } else {
      wait_for_previous_kernel();
      if constexpr (kBatch == 1) read_batch();  // few tokens: the inputs' latency hides behind the mainloop
      multiply(mainloop, work, warp, tokens, partial);
      if constexpr (kBatch > 1) read_batch();
    }

    cute::cluster_sync();  // every block's partial sums are written
    for (; first < count; read_batch()) {
      finish_quads(params, work, partial, first, stride, count, inputs);
      first += kBatch * stride;
    }
    if (params.splits > 1) {
      // No block leaves while another may still read its sums. Those reads have returned, so nothing needs flushing.
      __syncwarp();
      cute::cluster_arrive_relaxed();
      cute::cluster_wait();
    }
  }
};

}  // namespace cutgen::gemm
