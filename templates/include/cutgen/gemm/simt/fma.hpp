// The fp32 kernel on CUDA cores: its parameters, shared memory and planner. Plain C++; fma.cuh is the kernel.
#pragma once

#include <cutgen/gemm/plan.hpp>
#include <cutgen/scheduler/persistent.hpp>

namespace cutgen::gemm {

template <class Spec_, class Config_> struct Simt {
  using Spec = Spec_;
  using Config = Config_;

  static constexpr Layout kLayoutA = Config::kLayoutA, kLayoutB = Config::kLayoutB;
  static constexpr bool kAlignedOutput = false;
  static constexpr int kTileRows = Config::kTileM, kTileCols = Config::kTileN, kTileK = Config::kTileK;
  static constexpr int kParts = kHalves<Spec>, kOutCols = kTileCols / kParts;

  // A warp's lanes stand 4 by 8, and each holds 4 x 4 accumulators of every 16 x 32 patch of the warp's tile.
  static constexpr int kPatchRows = 16, kPatchCols = 32;
  static constexpr int kWarpRows = Config::kWarpM, kWarpOutCols = Config::kWarpN / kParts;
  static constexpr int kWarpsAcross = kTileCols / Config::kWarpN, kWarps = kTileRows / kWarpRows * kWarpsAcross;
  static_assert(kWarpRows % kPatchRows == 0 && kWarpOutCols % kPatchCols == 0, "a warp's tile is whole patches");
  static_assert(kTileRows % kWarpRows == 0 && kTileCols % Config::kWarpN == 0, "a tile is whole warp tiles");

  static constexpr int kThreads = 32 * kWarps, kMinBlocks = Config::kBlocksPerSm, kStages = Config::kStages;
  static_assert(kStages >= 2 && kTileK % 8 == 0, "a pipeline has two stages or more, each a multiple of 8 deep");

  // A stage is A as [k][row], then each part of B as [k][column]. The padding spreads a transposing copy over the
  // banks. Afterwards each warp passes one patch at a time through the same memory.
  static constexpr int kPitchA = kTileRows + 4, kPitchB = kOutCols + 4, kPatchPitch = kPatchCols + 4;
  static constexpr int kStageFloats = kTileK * (kPitchA + kParts * kPitchB), kPatchFloats = kPatchRows * kPatchPitch;
  static constexpr int kSmemBytes = 4 * max(kStages * kStageFloats, kWarps * kParts * kPatchFloats);

  static constexpr int kMaxSplits = 32, kReduceThreads = 256;

  struct Params {
    cutgen_tensor a, b[kParts];  // B is transposed, so that K runs along the columns of both
    cutgen_tensor out;
    cutgen_tensor inputs[kInputSlots<Spec>];
    cutgen_tensor partial;  // shaped like the output, one `plane` for each part of each split
    int64_t plane;
    TileScheduler scheduler;
    int rows, cols, depth, batch;
    int splits, split_depth;
  };

  // Returns the most splits that the SMs hold at once, while each keeps enough of K to be worth a block.
  static int auto_splits(cutgen_device const& device, int64_t tiles, int64_t depth) {
    constexpr int kLeastDepth = 64;
    int64_t const room = int64_t(device.sm_count) * kMinBlocks / tiles;
    return Spec::kBatchInvariant ? 1 : int(min<int64_t>(max<int64_t>(min(room, depth / kLeastDepth), 1), kMaxSplits));
  }

  static void plan(Planner& planner, Operands<Spec> const& operands) {
    cutgen_launch const& launch = planner.launch;
    if (!planner.require(launch.split_k <= kMaxSplits, "this kernel splits K at most %d ways", kMaxSplits)) return;
    View const& out = operands.out;
    Params params{};
    params.a = operands.a.tensor();
    for (int h = 0; h < kParts; ++h) params.b[h] = operands.b[h].transposed().tensor();
    params.out = out.tensor();
    for (int i = 0; i < kInputCount<Spec>; ++i) params.inputs[i] = operands.inputs[i].tensor(operands.values[i]);
    params.rows = int(out.rows);
    params.cols = int(out.cols);
    params.depth = int(operands.a.cols);
    params.batch = int(out.batch);

    int64_t const down = ceil_div(out.rows, kTileRows), across = ceil_div(out.cols, kOutCols);
    bool const along_rows = launch.raster == CUTGEN_RASTER_AUTO ? down > across : launch.raster == CUTGEN_RASTER_M;
    params.scheduler = TileScheduler::make(down, across, out.batch, along_rows, launch.swizzle ? launch.swizzle : 8);

    uint32_t const tiles = params.scheduler.count;
    int const wanted = launch.split_k ? launch.split_k : auto_splits(planner.device, tiles, params.depth);
    params.split_depth = round_up(ceil_div(params.depth, wanted), kTileK);
    params.splits = int(ceil_div<int64_t>(params.depth, params.split_depth));  // none is left empty
    int64_t const elements = params.plane = out.rows * out.cols * out.batch;
    if (params.splits > 1) {
      bool const by_rows = Spec::kLayoutOut == Layout::row_major;
      char* const data = planner.reserve(4 * elements * kParts * params.splits);
      params.partial = {data, by_rows ? out.cols : 1, by_rows ? 1 : out.rows, out.rows * out.cols, 0};
    }

    planner.run("cutgen_main", {{tiles, uint32_t(params.splits)}, {kThreads}, {}, kSmemBytes}, params, launch.pdl);
    if (params.splits > 1) {
      uint32_t const blocks = uint32_t(min<int64_t>(ceil_div(elements, kReduceThreads), 1 << 20));
      planner.run("cutgen_reduce", {{blocks}, {kReduceThreads}, {}, 0}, params, launch.pdl);
    }
    int64_t const work = min<int64_t>(int64_t(tiles) * params.splits, INT32_MAX);
    planner.report_work(work, min<int64_t>(work, planner.device.sm_count * kMinBlocks));
  }
};

}  // namespace cutgen::gemm
