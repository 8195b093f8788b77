// The Hopper kernel for 4-bit weights: its shared memory and planner. Plain C++; kernel.cuh is the kernel.
#pragma once

#include <cutgen/gemm/split.hpp>
#include <cutgen/int4/bind.hpp>
#include <cutgen/int4/tile.hpp>

namespace cutgen::gemm {

// Interleaved gate and up are loaded as one matrix, and part on their way to the epilogue.
template <class Spec, class Config>
using PackedWeights = w4::PackedTile<Spec::kTypeA, Config::kTileM, Config::kTileK,
                                     Spec::kGating == Gating::halves ? 2 : 1, Spec::kGroupSize, Spec::kZeroB>;

// The split-K kernel's tiles, parameters and epilogue, around another mainloop.
template <class Spec, class Config> struct Int4 : Split<Spec, Config, PackedWeights<Spec, Config>> {
  using Base = Split<Spec, Config, PackedWeights<Spec, Config>>;
  using typename Base::Params, typename Base::Tokens, typename Base::Weights;

  static constexpr bool kReadsInterleaved = true;

  // Warpgroups divide the tile's rows, and `kWays` of them share each row. The producer is one warp; or a warpgroup,
  // which can lend its registers to the others.
  static constexpr int kRowGroups = Config::kRowGroups, kWays = Config::kWays, kGroups = kRowGroups * kWays;
  static constexpr int kThreads = 128 * kGroups + (Config::kLendsRegisters ? 128 : 32);

  static constexpr int kRingBytes = Base::kStages * (Weights::kBytes + Tokens::kBytes + Weights::kTableBytes);
  static constexpr int kBarrierOffset = greater(kRingBytes, 4 * Base::kTileRows * Base::kSumPitch);
  static constexpr int kSmemBytes = kBarrierOffset + 16 * Base::kStages;

  // How many steps are still to load when the next kernel is let in. Its blocks fetch their weights at once, which
  // slows these unless some SMs are idle. Where this grid takes most of the room, those that fit might as well start.
  static int handover_steps(int64_t blocks, int sms, int steps) {
    constexpr int kBytes = 4 << 20;
    return blocks > sms           ? steps + 1
           : 8 * blocks > 7 * sms ? 0
                                  : lesser(int(kBytes / (blocks * Weights::kBytes)), steps);
  }

  static void plan(Planner& planner, Operands<Spec> const& operands) {
    Params params{};
    if (!Base::bind(planner, operands, params)) return;
    for (int h = 0; h < Weights::kHalves; ++h) {
      Weights::bind(planner, operands.b[h].transposed(), operands.group_scales[h], operands.group_zeros[h],
                    params.weights, h);
    }
    int64_t const tiles = int64_t(params.tiles_down) * params.tiles_across * operands.out.batch;
    params.splits =
        planner.launch.split_k ? planner.launch.split_k : Base::auto_splits(planner.device, tiles, params.steps);
    planner.resident_clusters(params.splits);
    uint32_t const blocks = uint32_t(tiles * params.splits);
    int const resident = lesser(int(blocks), planner.device.sm_count * Base::kMinBlocks);
    params.prefetch_end = planner.launch.pdl ? Base::kStages : 0;
    params.handover_steps = handover_steps(blocks, planner.device.sm_count, params.steps);
    planner.run("cutgen_main", {{blocks}, {kThreads}, {uint32_t(params.splits)}, kSmemBytes}, params,
                planner.launch.pdl);
    planner.report_work(blocks, resident);
  }
};

}  // namespace cutgen::gemm
