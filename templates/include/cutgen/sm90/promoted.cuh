// The mainloop for FP8. The tensor core accumulates with only 14 bits, so each 128 of K goes into partial accumulators,
// which are then scaled and added in fp32. While one warpgroup adds, another multiplies.
#pragma once

#include <cutgen/core/convert.cuh>
#include <cutgen/sm90/mainloop.cuh>
#include <cutgen/sm90/scale_tile.hpp>

namespace cutgen::sm90 {

// Gives an instruction two sets of partial accumulators, so that a warpgroup adds one while the other is multiplied.
template <class Instruction> struct DoubleBuffered : Instruction {};
template <class Instruction> constexpr int kBuffersOf = 1;
template <class Instruction> constexpr int kBuffersOf<DoubleBuffered<Instruction>> = 2;

// The stages of `Scales` lie just before the barriers. The instruction may be half as wide as the tile, which halves
// the registers that the partial accumulators take.
template <class Instruction, class TileX, class TileY, int Stages, class Cluster, class Scales, bool kWeightsAreX>
struct PromotedMainloop : Mainloop<Instruction, TileX, TileY, Stages, Cluster> {
  using Base = Mainloop<Instruction, TileX, TileY, Stages, Cluster>;
  using Base::Base, Base::cluster, Base::state, Base::kStageBytes, Base::pipeline, Base::stages;

  static constexpr int kUnitAccs = kAccCount<Instruction>, kBuffers = kBuffersOf<Instruction>;
  static constexpr int kPartialAccs = kBuffers * kUnitAccs;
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
        float* const to = scales_of(state.stage, slab) + lane;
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

  // The same warp passes stages that hold no K tile, since their barriers count it too.
  CUTGEN_DEVICE void skip_scales(int count) {
    for (int i = 0; i < count; ++i, state.advance()) {
      pipeline.wait_until_empty(state);
      pipeline.full[state.stage].arrive();
    }
  }

  CUTGEN_DEVICE void finish_scales() { asm volatile("cp.async.wait_all;" ::: "memory"); }

  template <class Acc, class Hook> CUTGEN_DEVICE void multiply(Acc& acc, int row, int k_tiles, Hook issued) {
    acc.for_each([](float& value) { value = 0; });
    Consumer<Acc, Hook> consumer(*this, acc, row, issued);
    if constexpr (kBuffers == 2) consumer.run_overlapped(k_tiles);
    else consumer.run(k_tiles);
  }

 private:
  struct Factors;

  // A unit is one instruction's accumulators over 128 of K. Narrow units are issued in batches that share one wait.
  template <class Acc, class Hook> class Consumer {
    static constexpr int kParts = Acc::kPerBlock / kUnitAccs, kPerSlab = Acc::kBlocks * kParts;
    static constexpr int kUnits = Scales::kSlabs * kPerSlab, kAtOnce = std::gcd(kUnits, max(32 / kUnitAccs, 1));
    static constexpr int kBatches = kUnits / kAtOnce, kSideParts = kParts / Base::template kSides<Acc>;
    // Scales along the columns do not fit in registers, so with those the stage is kept until they have been used.
    static constexpr bool kReleasesEarly = !(kWeightsAreX && Scales::kOfTokens);

    struct Batch {
      Accumulators<kAtOnce, 2 * kUnitAccs> partial;
      Factors factors[kAtOnce];
    };

    PromotedMainloop& loop_;
    Acc& acc_;
    Hook issued_;
    Descriptor<TileX> const x_;
    Descriptor<TileY> const y_;
    int const own_row_;
    int k_tile_ = 0;
    Batch batches_[kBuffers];

   public:
    CUTGEN_DEVICE Consumer(PromotedMainloop& loop, Acc& acc, int row, Hook issued)
        : loop_(loop),
          acc_(acc),
          issued_(issued),
          x_(Descriptor<TileX>(loop.stages, row).pinned()),
          y_(Descriptor<TileY>(loop.stages + TileX::kBytes, 0).pinned()),
          own_row_(row + threadIdx.x % 128 / 32 * 16 + threadIdx.x % 32 / 4) {}

    // Any instruction between one batch's adds and the next one's wgmmas can idle the tensor cores.
    CUTGEN_DEVICE void run(int k_tiles) {
      constexpr int kUnroll = kUnitAccs >= 48 ? 4 : 1;  // a narrow tile is bound by memory
      bool is_full = false;
#pragma unroll kUnroll
      for (; k_tile_ < k_tiles; ++k_tile_, loop_.state.advance()) {
        if (!is_full) loop_.pipeline.wait(loop_.state);
        static_for<kBatches>([&](auto index) {
          begin<index>(batches_[0]);
          if constexpr (index + 1 == kBatches) is_full = loop_.pipeline.is_next_full(loop_.state);
          cute::warpgroup_wait<0>();
          finish<index>(batches_[0], loop_.state.stage);
        });
      }
    }

    // The last K tile stands outside the loop, since ptxas drains the wgmmas in a loop that has several exits.
    CUTGEN_DEVICE void run_overlapped(int k_tiles) {
      constexpr int kSecond = kBatches % 2;  // the buffer that every other K tile begins in
      loop_.pipeline.wait(loop_.state);
      begin<0>(batches_[0]);
#pragma unroll 1
      while (k_tile_ + 2 < k_tiles) overlap<0, false>(), overlap<kSecond, false>();
      if (k_tile_ + 1 < k_tiles) overlap<0, false>(), overlap<kSecond, true>();
      else overlap<0, true>();
    }

   private:
    CUTGEN_DEVICE static constexpr int row_of(int unit) {
      return unit % kPerSlab / kParts * 64 + unit % kParts / kSideParts * TileX::kRows / 2;
    }
    CUTGEN_DEVICE static constexpr int col_of(int unit) { return unit % kSideParts * 2 * kUnitAccs; }

    // Runs a K tile whose first batch is in flight in `kBuffer`. Each batch is finished once the next has begun.
    template <int kBuffer, bool kIsLastTile> CUTGEN_DEVICE void overlap() {
      static_for<kBatches>([&](auto index) {
        constexpr int kNext = decltype(index)::value + 1, kOwn = (kBuffer + kNext - 1) % 2;
        constexpr bool kHasNext = kNext < kBatches || !kIsLastTile;
        int const stage = loop_.state.stage;
        if constexpr (kNext == kBatches) loop_.state.advance(), ++k_tile_;
        if constexpr (kNext == kBatches && kHasNext) loop_.pipeline.wait(loop_.state);
        if constexpr (kHasNext) begin<kNext % kBatches>(batches_[1 - kOwn]);
        cute::warpgroup_wait<kHasNext>();
        finish<kNext - 1>(batches_[kOwn], stage);
      });
    }

    template <int kIndex> CUTGEN_DEVICE void begin(Batch& batch) {
      constexpr int kFirst = kIndex * kAtOnce;
      uint32_t const offset = loop_.state.stage * kStageBytes;
#pragma unroll
      for (int u = kFirst; u < kFirst + kAtOnce; ++u) {
        float const* const scales = loop_.scales_of(loop_.state.stage, u / kPerSlab);
        batch.factors[u - kFirst].read(scales, own_row_ + row_of(u), col_of(u));
      }
      batch.partial.fence();
      cute::warpgroup_arrive();
#pragma unroll
      for (int k = 0; k < kScaleBlock; k += Descriptor<TileX>::kInstructionK) {
#pragma unroll
        for (int u = kFirst; u < kFirst + kAtOnce; ++u) {
          int const depth = u / kPerSlab * kScaleBlock + k;
          issue<Instruction>(batch.partial.block[u - kFirst], k > 0, x_.at(offset, row_of(u), depth),
                             y_.at(offset, col_of(u), depth));
        }
      }
      cute::warpgroup_commit_batch();
      if constexpr (kIndex == 0) issued_(k_tile_);
    }

    // The batch's wgmmas must have ended.
    template <int kIndex> CUTGEN_DEVICE void finish(Batch& batch, int stage) {
      constexpr int kFirst = kIndex * kAtOnce;
      constexpr bool kIsLast = kIndex + 1 == kBatches;
      batch.partial.fence();
      if constexpr (kIsLast && kReleasesEarly) loop_.release(stage);
#pragma unroll
      for (int u = kFirst; u < kFirst + kAtOnce; ++u) {
        batch.factors[u - kFirst].add(acc_.block[u % kPerSlab / kParts] + u % kParts * kUnitAccs,
                                      batch.partial.block[u - kFirst], loop_.scales_of(stage, u / kPerSlab), col_of(u));
      }
      acc_.fence();  // these adds end before the next instruction overwrites what they read
      if constexpr (kIsLast && !kReleasesEarly) loop_.release(stage);
    }
  };

  CUTGEN_DEVICE float* scales_of(int stage, int slab) const {
    char* const ring = reinterpret_cast<char*>(&pipeline) - Stages * Scales::kBytes;
    return reinterpret_cast<float*>(ring + stage * Scales::kBytes) + slab * Scales::kSlabFloats;
  }

  CUTGEN_DEVICE void release(int stage) {
    if constexpr (Scales::kAny) __syncwarp();  // every lane has read its scales
    pipeline.release(stage, cluster);
  }

  CUTGEN_DEVICE static void copy(float* to, float const* from, bool exists) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(cute::cast_smem_ptr_to_uint(to)), "l"(from),
                 "r"(4 * exists)
                 : "memory");
  }

  // One unit's scales: for this thread's two rows, and each group of the weights that its columns touch.
  struct Factors {
    static constexpr int kGroups =
        kWeightsAreX || !Scales::kOfWeights ? 1 : ceil_div(2 * kUnitAccs, Scales::kGroupRows);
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

    CUTGEN_DEVICE void add(float* acc, float const* partial, float const* scales, int col) const {
      promote<kUnitAccs, Scales::kAny>(acc, partial, [&](int j) {
        float const weight = weights[kGroups == 1 ? 0 : (col + 8 * j) / Scales::kGroupRows - col / Scales::kGroupRows];
        if constexpr (kTokensAreRows) {
          return float4{weight * rows[0], weight * rows[0], weight * rows[1], weight * rows[1]};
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
