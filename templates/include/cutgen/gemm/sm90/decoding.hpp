// The split-K kernel for weights that are decoded in registers: its warps, shared memory and timing. Plain C++.
#pragma once

#include <cutgen/gemm/sm90/split.hpp>

namespace cutgen::gemm {

template <class Spec, class Config> struct Decoding : Split<Spec, Config> {
  using Base = Split<Spec, Config>;
  using typename Base::Params, typename Base::Tokens, typename Base::Weights;

  // `kRowGroups` warpgroups divide the tile's rows, and `kSlices` warpgroups divide each row's K. The producer is one
  // warp, or with `kReallocates` a whole warpgroup, which gives its registers to the consumers.
  static constexpr int kRowGroups = Config::kRowGroups, kSlices = Config::kSlices, kGroups = kRowGroups * kSlices;
  static constexpr bool kReallocates = Config::kReallocates, kReadsInterleaved = true;
  static constexpr int kThreads = 128 * kGroups + (kReallocates ? 128 : 32);

  static constexpr int kRingBytes = Base::kStages * (Weights::kBytes + Tokens::kBytes + Weights::kTableBytes);
  static constexpr int kBarrierOffset = max(kRingBytes, 4 * Base::kTileRows * Base::kAccPitch);
  static constexpr int kSmemBytes = kBarrierOffset + sm90::kStageBarrierBytes * Base::kStages;

  CUTGEN_FN static bool hands_over_at_once(Params const& params, int) {
    return params.handover_k_tiles > params.k_tiles;
  }

  // The next kernel's blocks fetch their weights at once, which slows this kernel unless some SMs are idle. If this
  // grid has more blocks than there are SMs, the next kernel's blocks may start as soon as they fit.
  static void overlap(Planner& planner, Params& params, uint32_t blocks, int) {
    constexpr int kHandoverBytes = 4 << 20;
    int64_t const count = blocks, sms = planner.device.sm_count;
    params.prefetch_end = planner.launch.pdl ? Base::kStages : 0;
    bool const fills_sms = 8 * count > 7 * sms;  // at most an eighth of them are idle
    int const late = fills_sms ? 0 : min(int(kHandoverBytes / (count * Weights::kBytes)), params.k_tiles);
    params.handover_k_tiles = count > sms ? params.k_tiles + 1 : late;
  }

  static void plan(Planner& planner, Operands<Spec> const& operands) {
    Base::template plan<Decoding>(planner, operands);
  }
};

}  // namespace cutgen::gemm
