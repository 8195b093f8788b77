// The split-K kernel for weights that are decoded in registers: its warps, shared memory and timing. Plain C++.
#pragma once

#include <cutgen/gemm/sm90/split.hpp>

namespace cutgen::gemm {

template <class Spec, class Config> struct Decoding : Split<Spec, Config> {
  using Base = Split<Spec, Config>;
  using typename Base::Params, typename Base::Tokens, typename Base::Weights;

  // Warpgroups divide the tile's rows, and `kWays` of them share each row. The producer is one warp; or a warpgroup,
  // which can lend its registers to the others.
  static constexpr int kRowGroups = Config::kRowGroups, kWays = Config::kWays, kGroups = kRowGroups * kWays;
  static constexpr bool kLendsRegisters = Config::kLendsRegisters, kReadsInterleaved = true;
  static constexpr int kThreads = 128 * kGroups + (kLendsRegisters ? 128 : 32);

  static constexpr int kRingBytes = Base::kStages * (Weights::kBytes + Tokens::kBytes + Weights::kTableBytes);
  static constexpr int kBarrierOffset = greater(kRingBytes, 4 * Base::kTileRows * Base::kSumPitch);
  static constexpr int kSmemBytes = kBarrierOffset + 16 * Base::kStages;

  CUTGEN_FN static bool hands_over_at_once(Params const& params, int) { return params.handover_steps > params.steps; }

  // The next kernel's blocks fetch their weights at once, which slows these unless some SMs are idle. Where this grid
  // takes most of the room, those that fit might as well start.
  static void overlap(Planner& planner, Params& params, uint32_t blocks, int) {
    constexpr int kBytes = 4 << 20;
    int64_t const count = blocks, sms = planner.device.sm_count;
    params.prefetch_end = planner.launch.pdl ? Base::kStages : 0;
    params.handover_steps = count > sms           ? params.steps + 1
                            : 8 * count > 7 * sms ? 0
                                                  : lesser(int(kBytes / (count * Weights::kBytes)), params.steps);
  }

  static void plan(Planner& planner, Operands<Spec> const& operands) {
    Base::template plan<Decoding>(planner, operands);
  }
};

}  // namespace cutgen::gemm
