// The mma.sync kernel: its parameters, shared memory and planner. Plain C++; mma.cuh is the kernel.
#pragma once

#include <cutgen/gemm/plan.hpp>
#include <cutgen/scheduler/persistent.hpp>
#include <cutgen/sm80/scale_tiles.hpp>

namespace cutgen::gemm {

template <class Spec, class Config> constexpr auto scale_tile() {
  using Format = typename Spec::Format;
  if constexpr (Format::kIsDecoded) {
    return sm80::GroupScaleTile<Format, Config::kTileN, Config::kTileK>{};
  } else if constexpr (Format::kBlockScalesA || Format::kBlockScalesB) {
    return sm80::BlockScaleTile<Config::kTileM, Config::kTileN / kHalves<Spec>, Config::kWarpN / kHalves<Spec>,
                                kHalves<Spec>, Config::kTileK, Format::kBlockScalesA, Format::kBlockScalesB>{};
  } else {
    return sm80::NoScaleTile{};
  }
}

template <class Spec_, class Config> struct Mma {
  using Spec = Spec_;

  static constexpr Layout kLayoutA = Config::kLayoutA, kLayoutB = Config::kLayoutB, kLayoutOut = Layout::row_major;
  static constexpr bool kAlignedOutput = true;
  static constexpr int kHalves = gemm::kHalves<Spec>;
  static constexpr int kTileRows = Config::kTileM, kTileCols = Config::kTileN, kTileK = Config::kTileK;
  static constexpr int kOutCols = kTileCols / kHalves;

  // If a warp's K is less than the tile's, warps take slices of every K tile, and add them at the end.
  static constexpr int kWarpM = Config::kWarpM, kWarpN = Config::kWarpN, kWarpK = Config::kWarpK;
  static constexpr int kWarpsM = kTileRows / kWarpM, kWarpsN = kTileCols / kWarpN, kSlices = kTileK / kWarpK;
  static constexpr int kThreads = 32 * kWarpsM * kWarpsN * kSlices, kMinBlocks = Config::kBlocksPerSm;

  // To cp.async and ldmatrix, 4-bit weights are a 16-bit matrix a quarter as deep.
  static constexpr bool kPacked = Spec::Format::kIsDecoded,
                        kBlockScales = Spec::Format::kBlockScalesA || Spec::Format::kBlockScalesB;
  static constexpr int kPacking = kPacked ? 4 : 1;
  static constexpr bool kReadsInterleaved = false;

  using TileA = sm80::Tile<Spec::kTypeA, kTileRows, kTileK, kLayoutA == Layout::row_major, Config::kSwizzle>;
  using TileB = sm80::Tile<kPacked ? Spec::kTypeA : Spec::kTypeB, kOutCols, kTileK / kPacking,
                           kLayoutB == Layout::col_major, Config::kSwizzle>;
  using ScaleTile = decltype(scale_tile<Spec, Config>());

  // Accumulators leave the tensor cores as `Wide`, and the epilogue takes 16 bytes of output at a time.
  static constexpr Type kTypeAcc = Config::kTypeAcc;
  using Wide = std::conditional_t<kTypeAcc == Type::int32, int32_t, float>;
  static constexpr int kRun = sm80::kChunkBytes / size_of(Spec::kTypeOut);

  // Each warp's patch of 16 rows of accumulators reuses the stages. Eight words of padding avoid bank conflicts.
  static constexpr int kStages = Config::kStages;
  static constexpr int kStageBytes = TileA::kBytes + kHalves * TileB::kBytes + round_up(ScaleTile::kBytes, 128);
  static constexpr int kPatchPitch = kWarpN + 8, kPatchWords = 16 * kPatchPitch;
  static constexpr int kSmemBytes = max(kStages * kStageBytes, kThreads / 32 * kPatchWords * 4);

  static constexpr int kMaxSplits = 128, kReduceThreads = 128;

  static_assert(kTileRows % kWarpM == 0 && kTileCols % kWarpN == 0 && kTileK % kWarpK == 0, "warps fill the tile");
  static_assert(kWarpM % 16 == 0 && kWarpN % 16 == 0 && kWarpN <= 128, "a warp's tile is whole fragments");
  static_assert(kWarpK * TileA::kSize % (2 * sm80::kMmaBytes) == 0, "fragments alternate between two buffers");
  static_assert(kStages >= 2 && kThreads <= 1024, "the block cannot run");

  struct Params {
    sm80::Lines a, b[kHalves];
    cutgen_tensor out;
    cutgen_tensor inputs[kInputSlots<Spec>];
    TileScheduler scheduler;
    int rows, cols, depth, batches, splits;
    Wide* partial;  // [split][batch][row][half][partial_pitch]
    int partial_pitch;
    typename ScaleTile::Sources scales;
  };

  // Returns the most splits that still give every block an SM, and a kilobyte of each row. A tile with few rows only
  // streams weights, which goes faster with two blocks on an SM.
  static int auto_splits(cutgen_device const& device, int64_t tiles, int64_t depth) {
    constexpr int64_t kMinSplitBytes = 1024, kMaxAutoSplits = 16;
    int64_t const room = device.sm_count * (kTileRows <= 32 ? min(kMinBlocks, 2) : 1) / tiles;
    return Spec::kBatchInvariant ? 1 : int(min(min(room, depth * TileA::kSize / kMinSplitBytes), kMaxAutoSplits));
  }

  static sm80::Lines lines_of(View const& view, Layout layout) {
    return {view.data, view.pitch(layout) * size_of(view.type), view.batch_stride * size_of(view.type)};
  }

  static typename ScaleTile::Sources scales_of(Operands<Spec> const& operands) {
    typename ScaleTile::Sources sources{};
    int const rows = int(operands.out.rows), cols = int(operands.out.cols), depth = int(operands.a.cols);
    if constexpr (kPacked) {
      for (int h = 0; h < kHalves; ++h) {
        sources.scales[h] = lines_of(operands.format.scales[h], Layout::row_major);
        if (Spec::Format::kHasZeros) sources.zeros[h] = lines_of(operands.format.zeros[h], Layout::row_major);
      }
      sources.spans = ceil_div(depth, Spec::Format::kSpan);
      sources.cols = cols;
    } else if constexpr (kBlockScales) {
      sources = {operands.a_scale.tensor(), operands.b_scale.tensor(), rows, cols, ceil_div(depth, kScaleBlock)};
    }
    return sources;
  }

  static TileScheduler make_scheduler(cutgen_launch const& launch, View const& out) {
    constexpr int kBandExtent = 2048;  // about the side of the square that the tiles in flight can form
    int64_t const down = ceil_div(out.rows, kTileRows), across = ceil_div(out.cols, kOutCols);
    bool const along_rows =
        launch.raster == CUTGEN_RASTER_AUTO ? out.rows > out.cols * kHalves : launch.raster == CUTGEN_RASTER_M;
    int64_t const band = launch.swizzle ? launch.swizzle : kBandExtent / (along_rows ? kTileCols : kTileRows);
    return TileScheduler::make(down, across, out.batch, along_rows, int(min(band, along_rows ? across : down)));
  }

  static void plan(Planner& planner, Operands<Spec> const& operands) {
    cutgen_launch const& launch = planner.launch;
    View const& out = operands.out;
    int64_t const depth = operands.a.cols;
    planner.require(!launch.pdl, "this kernel cannot be launched with PDL");
    planner.require(launch.split_k <= kMaxSplits, "this kernel splits K at most %d ways", kMaxSplits);
    Params params{};
    params.a = lines_of(operands.a, kLayoutA);
    for (int h = 0; h < kHalves; ++h) params.b[h] = lines_of(operands.b[h], kLayoutB);
    params.scales = scales_of(operands);
    params.out = out.tensor();
    for (int i = 0; i < kInputCount<Spec>; ++i) params.inputs[i] = operands.inputs[i].tensor(operands.values[i]);
    params.scheduler = make_scheduler(launch, out);
    params.rows = int(out.rows);
    params.cols = int(out.cols);
    params.depth = int(depth);
    params.batches = int(out.batch);

    uint32_t const tiles = params.scheduler.count;
    int const wanted = launch.split_k ? launch.split_k : auto_splits(planner.device, tiles, depth);
    params.splits = min(max(wanted, 1), ceil_div(params.depth, kTileK));
    params.partial_pitch = round_up(params.cols, kRun);
    int64_t const outputs = out.batch * out.rows * params.partial_pitch, blocks = int64_t(tiles) * params.splits;
    int64_t const reducers = ceil_div(outputs / kRun, kReduceThreads);
    if (params.splits > 1) {
      planner.require(max(blocks, reducers) <= INT32_MAX, "this call is too large to split K; use --split-k 1");
      params.partial = planner.reserve<Wide>(params.splits * outputs * kHalves);
    }
    planner.run("cutgen_main", {{tiles, uint32_t(params.splits)}, {kThreads}, {}, kSmemBytes}, params, false);
    if (params.splits > 1) planner.run("cutgen_reduce", {{uint32_t(reducers)}, {kReduceThreads}}, params, false);
    planner.report_work(blocks, min(blocks, int64_t(planner.device.sm_count) * kMinBlocks));
  }
};

}  // namespace cutgen::gemm
