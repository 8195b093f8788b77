// A warpgroup's loop over K, with the narrowest wgmma that covers the tile's tokens.
#pragma once

#include <cutgen/formats/decoded/multiply.cuh>
#include <cutgen/scheduler/grouped.cuh>

namespace cutgen::grouped {

template <class Kernel, class Ring> class Multiplier {
  using Weights = sm90::Descriptor<typename Kernel::Weights>;
  using Tokens = sm90::Descriptor<typename Kernel::Tokens>;
  static constexpr int kBlocks = Kernel::kBlocks, kBlockStride = Kernel::kTileCols / 2;

  // Left alone, two FP8 warpgroups multiply together and then scale together, which idles the tensor cores.
  static constexpr bool kPingpong = Kernel::kScaled && Kernel::kGroups == 2;
  using Acc = sm90::Accumulators<kBlocks, Kernel::kTileRows>;
  using OrderBarrier = cutlass::arch::NamedBarrier;

  Ring& ring_;
  int const group_;
  Weights const weights_;
  Tokens const tokens_;

 public:
  CUTGEN_DEVICE Multiplier(Ring& ring, int group)
      : ring_(ring), group_(group), weights_(ring.smem, 64 * group), tokens_(ring.smem + Kernel::Weights::kBytes, 0) {
    if (kPingpong && group == 1) OrderBarrier::arrive(256, 0);
  }

  // Calls `finish` on accumulators that cover the tile's rows.
  template <class Widths, class Finish>
  CUTGEN_DEVICE void run(Widths widths, typename Kernel::Params const&, ExpertWork const& work, Finish finish) {
    int const k_tiles = work.k_tiles;
    Acc acc;
    sm90::with_narrowest(widths, work.rows, [&](auto instruction) {
      using Instruction = decltype(instruction);
      if constexpr (Kernel::kScaled) multiply_scaled<Instruction, sm90::kAccCount<Instruction>>(acc, k_tiles);
      else multiply<Instruction, sm90::kAccCount<Instruction>>(acc, k_tiles);
    });
    finish(acc);
  }

 private:
  template <int kCount> CUTGEN_DEVICE static void fence(float* acc) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(acc[i]);
  }

  template <class Instruction> CUTGEN_DEVICE void issue(int block, int k, float* acc, bool add) const {
    uint32_t const offset = ring_.state.stage * Kernel::kStageBytes;
    sm90::issue<Instruction>(acc, add, weights_.at(offset, block * kBlockStride, k), tokens_.at(offset, 0, k));
  }

  template <class Instruction, int kCount> CUTGEN_DEVICE void multiply(Acc& acc, int k_tiles) {
    sm90::InFlight<Acc, (Kernel::kStages > 2), kCount> in_flight;
    auto const release = [&](int stage) { ring_.release(stage); };
    int k_tile = 0;
#pragma unroll 1
    do {
      ring_.wait_until_full();
      acc.template fence<kCount>();
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < Kernel::Tokens::kDepth; k += Tokens::kInstructionK) {
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) issue<Instruction>(b, k, acc.block[b], k_tile > 0 || k > 0);
      }
      cute::warpgroup_commit_batch();
      in_flight.end_k_tile(acc, k_tile, ring_.state.stage, release);
      ring_.state.advance();
    } while (++k_tile < k_tiles);
    in_flight.end_loop(acc, release);
  }

  // The tensor core accumulates 128 of K at a time in partial accumulators, which are scaled and added in fp32.
  template <class Instruction, int kCount> CUTGEN_DEVICE void multiply_scaled(Acc& acc, int k_tiles) {
    constexpr bool kHoldsScales = kCount <= 48;  // a wider tile has no registers for them
    static_for<kBlocks * kCount>([&](auto i) { acc.block[i / kCount][i % kCount] = 0; });
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, ring_.state.advance()) {
      ring_.wait_until_full();
#pragma unroll
      for (int slab = 0; slab < Kernel::kScaleSlabs; ++slab) {
        float const* const scales = ring_.scales() + slab * Kernel::kScalePitch;
        auto const of_tokens = [&](int j) {
          return Kernel::kScalesTokens ? reinterpret_cast<float2 const*>(scales)[4 * j + threadIdx.x % 4]
                                       : float2{1, 1};
        };
        float2 token_scales[kCount / 4];
#pragma unroll
        for (int j = 0; j < kCount / 4 * kHoldsScales; ++j) token_scales[j] = of_tokens(j);
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) {
          float const of_weights =
              Kernel::Format::kBlockScalesB ? scales[Kernel::kTileRows + b * Kernel::kGroups + group_] : 1;
          float partial[kCount];
          multiply_slab<Instruction>(b, slab, partial);
          sm90::promote<kCount, true>(acc.block[b], partial, [&](int j) {
            float2 const scale = kHoldsScales ? token_scales[j] : of_tokens(j);
            return float4{scale.x * of_weights, scale.y * of_weights, scale.x * of_weights, scale.y * of_weights};
          });
          fence<kCount>(acc.block[b]);
        }
      }
      __syncwarp();  // every lane has read its scales
      ring_.release(ring_.state.stage);
    }
  }

  template <class Instruction, int kCount>
  CUTGEN_DEVICE void multiply_slab(int block, int slab, float (&partial)[kCount]) {
    if constexpr (kPingpong) OrderBarrier::sync(256, group_);
    auto const queue = [&] {
#pragma unroll
      for (int k = 0; k < kScaleBlock; k += Tokens::kInstructionK)
        issue<Instruction>(block, slab * kScaleBlock + k, partial, k > 0);
    };
    sm90::accumulate_partial(queue, [&] {
      if constexpr (kPingpong) OrderBarrier::arrive(256, group_ ^ 1);
    });
    fence<kCount>(partial);
  }
};

// The same for weights that are decoded in registers. Each width has accumulators and an epilogue of its own, because
// ptxas runs out of registers if it must overlay them.
template <class Kernel, class Ring> struct DecodingMultiplier {
  Ring& ring;
  int group;

  template <class Widths, class Finish>
  CUTGEN_DEVICE void run(Widths widths, typename Kernel::Params const& params, ExpertWork const& work, Finish finish) {
    decoded::Multiplier<typename Kernel::Weights, typename Kernel::Tokens, Kernel::kStages, Kernel::kBlocks> rows(
        ring.smem, params.weights, {work.col, 0, work.batch}, 64 * group, Kernel::kTileCols / 2);
    sm90::with_narrowest(widths, work.rows, [&](auto instruction) {
      sm90::Accumulators<Kernel::kBlocks, 2 * sm90::kAccCount<decltype(instruction)>> acc;
      rows.template run<decltype(instruction)>(
          acc, ring.state, work.k_tiles, [&] { ring.wait_until_full(); }, [&](int stage) { ring.release(stage); });
      finish(acc);
    });
  }
};

}  // namespace cutgen::grouped
