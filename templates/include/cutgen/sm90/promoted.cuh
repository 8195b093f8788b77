// The mainloop for FP8. The tensor core accumulates with only 14 bits, so each 128 of K goes into partial accumulators,
// which are then scaled and added in fp32. While one warpgroup adds, another multiplies.
#pragma once

#include <cutgen/core/convert.cuh>
#include <cutgen/sm90/mainloop.cuh>
#include <cutgen/sm90/scale_tile.hpp>

namespace cutgen::sm90 {

// The stages of `Scales` lie just before the barriers. The instruction may be half as wide as the tile, which halves
// the registers that the partial accumulators take.
template <class Instruction, class TileX, class TileY, int Stages, class Cluster, class Scales, bool kWeightsAreX>
struct PromotedMainloop : Mainloop<Instruction, TileX, TileY, Stages, Cluster> {
  using Base = Mainloop<Instruction, TileX, TileY, Stages, Cluster>;
  using Base::Base, Base::cluster, Base::state, Base::kStageBytes, Base::pipeline, Base::stages;

  static constexpr int kPartialAccs = kAccCount<Instruction>;
  static constexpr int kProducers = Scales::kAny ? 1 + 32 : 1;  // the threads that arrive on a full barrier

  // Loads the scales of `k_tiles` K tiles, for the tile at this token and this row of each half of the weights. Scales
  // past an edge are 0. A dedicated warp calls it, once the previous kernel has ended. That warp shares its warp
  // scheduler with two that multiply, so a K tile must cost it few instructions.
  template <class Sources>
  CUTGEN_DEVICE void load_scales(Sources const& from, int token, int row, int batch, int first, int k_tiles) {
    int const lane = threadIdx.x % 32, half = lane * Scales::kGroupRows / Scales::kHalfRows;
    int const block = (row + lane * Scales::kGroupRows % Scales::kHalfRows) / kScaleBlock;
    int k = first * Scales::kSlabs;
    float const* tokens = address<Type::fp32>(from.tokens, token + lane, k, batch);
    float const* weights = address<Type::fp32>(from.weights, k, half * from.half_blocks + block, batch);
#pragma unroll 1
    for (int k_tile = 0; k_tile < k_tiles; ++k_tile, state.advance()) {
      pipeline.wait_until_empty(state);
#pragma unroll
      for (int slab = 0; slab < Scales::kSlabs; ++slab, ++k) {
        float* const to = scales_of(slab) + lane;
        int const rows = k < from.depth ? from.rows - token - lane : 0;
        float const* at = tokens;
#pragma unroll
        for (int i = 0; i < Scales::kTokens; i += 32, at += 32 * from.tokens.row_stride) {
          if (i + 32 <= Scales::kTokens || i + lane < Scales::kTokens) copy(to + i, at, i < rows);
        }
        if (lane < Scales::kGroups) copy(to + Scales::kTokens, weights, k < from.depth && block < from.half_blocks);
        tokens += from.tokens.col_stride, weights += from.weights.row_stride;
      }
      cutlass::arch::cpasync_barrier_arrive_noinc(pipeline.full_barrier(state.stage));
    }
  }

  CUTGEN_DEVICE void finish_scales() { asm volatile("cp.async.wait_all;" ::: "memory"); }

  template <class Acc, class Hook> CUTGEN_DEVICE void multiply(Acc& acc, int row, int k_tiles, Hook issued) {
    // A unit is one instruction's accumulators over 128 of K. Narrow units are issued in batches that share one wait.
    constexpr int kParts = Acc::kPerBlock / kPartialAccs, kPerSlab = Acc::kBlocks * kParts;
    constexpr int kUnits = Scales::kSlabs * kPerSlab, kAtOnce = std::gcd(kUnits, max(32 / kPartialAccs, 1));
    // Scales along the columns do not fit in registers, so with those the stage is kept until they have been used.
    constexpr bool kReleasesEarly = !(kWeightsAreX && Scales::kOfTokens);
    Descriptor<TileX> const x(stages, row);
    Descriptor<TileY> const y(stages + TileX::kBytes, 0);
    int const own_row = row + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4;
    Accumulators<kAtOnce, 2 * kPartialAccs> partial;
    acc.for_each([](float& value) { value = 0; });
    bool is_full = false;
#pragma unroll 1
    for (int i = 0; i < k_tiles; ++i, state.advance()) {
      uint32_t const offset = state.stage * kStageBytes;
      if (!is_full) pipeline.wait(state);
      static_for<kUnits / kAtOnce>([&](auto batch) {
        constexpr int kFirst = decltype(batch)::value * kAtOnce;
        constexpr bool kIsLast = kFirst + kAtOnce == kUnits;
        partial.fence();
        auto const queue = [&] {
#pragma unroll
          for (int k = 0; k < kScaleBlock; k += Descriptor<TileX>::kInstructionK) {
#pragma unroll
            for (int u = kFirst; u < kFirst + kAtOnce; ++u) {
              int const depth = u / kPerSlab * kScaleBlock + k;
              issue<Instruction>(partial.block[u - kFirst], k > 0, x.at(offset, u % kPerSlab / kParts * 64, depth),
                                 y.at(offset, u % kParts * 2 * kPartialAccs, depth));
            }
          }
        };
        Factors factors[kAtOnce];
        accumulate_partial(queue, [&] {
          if constexpr (kFirst == 0) issued(i);
#pragma unroll
          for (int u = kFirst; u < kFirst + kAtOnce; ++u) {
            factors[u - kFirst].read(scales_of(u / kPerSlab), own_row + u % kPerSlab / kParts * 64,
                                     u % kParts * 2 * kPartialAccs);
          }
          // Any instruction between one unit's adds and the next unit's wgmmas can idle the tensor cores.
          if constexpr (kIsLast) is_full = pipeline.is_next_full(state);
        });
        partial.fence();
        // This zero depends on the accumulators. Without it, ptxas waits for the scales between two wgmmas.
        uint32_t const late_zero = __float_as_uint(partial.block[0][0]) & k_tiles >> 31;
        if constexpr (kIsLast && kReleasesEarly) release();
#pragma unroll
        for (int u = kFirst; u < kFirst + kAtOnce; ++u) {
          factors[u - kFirst].add(acc.block[u % kPerSlab / kParts] + u % kParts * kPartialAccs,
                                  partial.block[u - kFirst], scales_of(u / kPerSlab), u % kParts * 2 * kPartialAccs,
                                  late_zero);
        }
        acc.fence();  // these adds end before the next instruction overwrites what they read
        if constexpr (kIsLast && !kReleasesEarly) release();
      });
    }
  }

 private:
  CUTGEN_DEVICE float* scales_of(int slab) const {
    char* const ring = reinterpret_cast<char*>(&pipeline) - Stages * Scales::kBytes;
    return reinterpret_cast<float*>(ring + state.stage * Scales::kBytes) + slab * Scales::kSlabFloats;
  }

  CUTGEN_DEVICE void release() {
    if constexpr (Scales::kAny) __syncwarp();  // every lane has read its scales
    pipeline.release(state.stage, cluster);
  }

  CUTGEN_DEVICE static void copy(float* to, float const* from, bool exists) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(cute::cast_smem_ptr_to_uint(to)), "l"(from),
                 "r"(4 * exists)
                 : "memory");
  }

  // One unit's scales: for this thread's two rows, and each group of the weights that its columns touch.
  struct Factors {
    static constexpr int kGroups =
        kWeightsAreX || !Scales::kOfWeights ? 1 : ceil_div(2 * kPartialAccs, Scales::kGroupRows);
    static constexpr bool kTokensAreRows = Scales::kOfTokens && !kWeightsAreX;
    float weights[kGroups], rows[2];

    CUTGEN_DEVICE void read(float const* scales, int row, int col) {
#pragma unroll
      for (int g = 0; g < kGroups; ++g) {
        int const group = kWeightsAreX ? row / Scales::kGroupRows : col / Scales::kGroupRows + g;
        weights[g] = Scales::kOfWeights ? scales[Scales::kTokens + group] : 1;
      }
      if constexpr (kTokensAreRows) rows[0] = scales[row], rows[1] = scales[row + 8];
    }

    CUTGEN_DEVICE void add(float* acc, float const* partial, float const* scales, int col, uint32_t zero) const {
      promote<kPartialAccs, Scales::kAny>(acc, partial, [&](int j) {
        float const weight = weights[kGroups == 1 ? 0 : (col + 8 * j) / Scales::kGroupRows - col / Scales::kGroupRows];
        if constexpr (kTokensAreRows) {
          float const late = __uint_as_float(__float_as_uint(weight) | zero);
          return float4{late * rows[0], late * rows[0], late * rows[1], late * rows[1]};
        } else if constexpr (Scales::kOfTokens) {
          float2 const tokens = *reinterpret_cast<float2 const*>(scales + col + 8 * j + threadIdx.x % 4 * 2);
          return float4{weight * tokens.x, weight * tokens.y, weight * tokens.x, weight * tokens.y};
        } else {
          return float4{weight, weight, weight, weight};
        }
      });
    }
  };
};

// Selects the promoting mainloop if the Spec asks for it, and otherwise the plain one.
template <class Spec, class Instruction, class TileX, class TileY, int Stages, class Cluster, class Scales,
          bool kWeightsAreX>
using MainloopFor =
    std::conditional_t<Spec::kPromotes,
                       PromotedMainloop<Instruction, TileX, TileY, Stages, Cluster, Scales, kWeightsAreX>,
                       Mainloop<Instruction, TileX, TileY, Stages, Cluster>>;

}  // namespace cutgen::sm90
