// A warpgroup's loop over K, with the narrowest wgmma that covers the tile's tokens.
#pragma once

#include <cutgen/grouped/product.hpp>
#include <cutgen/sm90/mainloop.cuh>

namespace cutgen::grouped {

// The instructions that a kernel chooses from, narrowest first.
template <class... Instructions> struct Widths {};

template <class Kernel, class Ring> class Multiplier {
  using Weights = sm90::Descriptor<typename Kernel::Weights>;
  using Tokens = sm90::Descriptor<typename Kernel::Tokens>;
  static constexpr int kBlocks = Kernel::kBlocks, kBlockStride = Kernel::kTileCols / 2;

  // Left alone, two FP8 warpgroups multiply together and then scale together, which idles the tensor cores.
  static constexpr bool kTakesTurns = Kernel::kScaled && Kernel::kGroups == 2;
  using Turn = cutlass::arch::NamedBarrier;

  Ring& ring_;
  int const group_;
  Weights const weights_;
  Tokens const tokens_;

 public:
  using Sums = sm90::Accumulators<kBlocks, Kernel::kTileRows>;

  CUTGEN_DEVICE Multiplier(Ring& ring, int group)
      : ring_(ring), group_(group), weights_(ring.smem, 64 * group), tokens_(ring.smem + Kernel::Weights::kBytes, 0) {
    if (kTakesTurns && group == 1) Turn::arrive(256, 0);
  }

  // Sets the sums of at least the first `tokens` columns.
  template <class Instruction, class... Wider>
  CUTGEN_DEVICE void run(Widths<Instruction, Wider...>, Sums& sums, int tokens, int steps) {
    constexpr int kCount = sm90::kSumsOf<Instruction>;
    if constexpr (sizeof...(Wider) > 0) {
      if (tokens > 2 * kCount) return run(Widths<Wider...>{}, sums, tokens, steps);
    }
    if constexpr (Kernel::kScaled) sum_scaled<Instruction, kCount>(sums, steps);
    else sum<Instruction, kCount>(sums, steps);
  }

 private:
  CUTGEN_DEVICE void wait_for_stage() {
    ring_.pipeline.wait(ring_.cursor);
    if constexpr (Kernel::kGathers) cutlass::arch::fence_view_async_shared();  // cp.async's writes, for wgmma
  }

  template <int kCount> CUTGEN_DEVICE static void fence(float* sums) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) cute::warpgroup_fence_operand(sums[i]);
  }

  template <class Instruction> CUTGEN_DEVICE void issue(int block, int k, float* sums, bool add) const {
    uint32_t const offset = ring_.cursor.stage * Kernel::kStageBytes;
    sm90::issue<Instruction>(sums, add, weights_.at(offset, block * kBlockStride, k), tokens_.at(offset, 0, k));
  }

  template <class Instruction, int kCount> CUTGEN_DEVICE void sum(Sums& sums, int steps) {
    sm90::InFlight<Sums, (Kernel::kStages > 2), kCount> in_flight;
    auto const release = [&](int stage) { ring_.release(stage); };
    int step = 0;
#pragma unroll 1
    do {
      wait_for_stage();
      sums.template fence<kCount>();
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < Kernel::Tokens::kDepth; k += Tokens::kStepDepth) {
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) issue<Instruction>(b, k, sums.block[b], step > 0 || k > 0);
      }
      cute::warpgroup_commit_batch();
      in_flight.end_step(sums, step, ring_.cursor.stage, release);
      ring_.cursor.advance();
    } while (++step < steps);
    in_flight.end_loop(sums, release);
  }

  // The tensor core sums 128 of K at a time, in its short accumulator. The scales apply as each part joins an fp32 sum.
  template <class Instruction, int kCount> CUTGEN_DEVICE void sum_scaled(Sums& sums, int steps) {
    constexpr bool kHoldsScales = kCount <= 48;  // a wider tile has no registers for them
    static_for<kBlocks * kCount>([&](auto i) { sums.block[i / kCount][i % kCount] = 0; });
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.cursor.advance()) {
      wait_for_stage();
#pragma unroll
      for (int slab = 0; slab < Kernel::kScaleSteps; ++slab) {
        float const* const scales = ring_.scales() + slab * Kernel::kScalePitch;
        auto const of_tokens = [&](int j) { return reinterpret_cast<float2 const*>(scales)[4 * j + threadIdx.x % 4]; };
        float2 held[kCount / 4];
#pragma unroll
        for (int j = 0; j < kCount / 4 * kHoldsScales; ++j) held[j] = of_tokens(j);
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) {
          float const of_weights = scales[Kernel::kTileRows + b * Kernel::kGroups + group_];
          float part[kCount];
          sum_slab<Instruction>(b, slab, part);
          sm90::promote<kCount, true>(sums.block[b], part, [&](int j) {
            float2 const scale = kHoldsScales ? held[j] : of_tokens(j);
            return float4{scale.x * of_weights, scale.y * of_weights, scale.x * of_weights, scale.y * of_weights};
          });
          fence<kCount>(sums.block[b]);
        }
      }
      __syncwarp();  // every lane has read its scales
      ring_.release(ring_.cursor.stage);
    }
  }

  template <class Instruction, int kCount> CUTGEN_DEVICE void sum_slab(int block, int slab, float (&part)[kCount]) {
    if constexpr (kTakesTurns) Turn::sync(256, group_);
    auto const queue = [&] {
#pragma unroll
      for (int k = 0; k < kScaleBlock; k += Tokens::kStepDepth)
        issue<Instruction>(block, slab * kScaleBlock + k, part, k > 0);
    };
    sm90::accumulate_stretch(queue, [&] {
      if constexpr (kTakesTurns) Turn::arrive(256, group_ ^ 1);
    });
    fence<kCount>(part);
  }
};

}  // namespace cutgen::grouped
