// The CuTe kernel for large M: its parameters, shared memory and planner. Plain C++; persistent.cuh is the kernel.
#pragma once

#include <cutgen/gemm/plan.hpp>
#include <cutgen/scheduler/persistent.hpp>
#include <cutgen/sm90/scale_tile.hpp>
#include <cutgen/sm90/staged_input.hpp>

namespace cutgen::gemm {

// The epilogue of a kernel that computes the transpose, whose rows run along N.
template <class Spec> struct TransposedSpec : Spec {
  static constexpr auto kInputs = [] {
    auto inputs = Spec::kInputs;
    for (Input& input : inputs)
      input.axes = input.axes == Axes::m ? Axes::n : input.axes == Axes::n ? Axes::m : input.axes;
    return inputs;
  }();
};

// With `kSwap` it computes the transpose. Its A is then the weights, and its tile's N can fit the tokens to within 8.
// The planner narrows that side for each call, down to `kNarrowestN`, so that the tiles fill whole waves.
// Gate and up are then rows, so the mainloop must keep the accumulators of their matching rows side by side.
template <class Spec_, class Config_> struct Persistent {
  using Config = Config_;
  static constexpr bool kSwap = Config::kSwap, kNarrows = Config::kNarrowestN < Config::kTileN;
  using Spec = std::conditional_t<kSwap, TransposedSpec<Spec_>, Spec_>;
  static_assert(!kSwap || (!kReducesRows<Spec> && !kExtraCount<Spec>), "these need rows that run along M");
  static_assert(!kNarrows || (kSwap && Spec::Steps::kIsEmpty), "a step would see the columns past a narrowed tile");

  static constexpr Layout kLayoutA = Config::kLayoutA, kLayoutB = Config::kLayoutB, kLayoutOut = Layout::row_major;
  static constexpr bool kAlignedOutput = true, kPicksRows = !kSwap;
  static constexpr int kRowHalves = kSwap ? kHalves<Spec> : 1;
  static constexpr int kTileRows = Config::kTileM / kRowHalves, kTileCols = Config::kTileN * kRowHalves;
  static constexpr int kOutCols = kTileCols / kHalves<Spec>;
  // Cooperative warpgroups divide the rows. An odd number of 64-row blocks cannot be halved, so there they divide the
  // columns, and work side by side.
  static constexpr int kColumnGroups = !Config::kPingpong && kTileRows % 128 ? 2 : 1;
  static constexpr int kGroupRows = Config::kPingpong ? kTileRows : kTileRows * kColumnGroups / 2;
  static constexpr int kGroupCols = kOutCols / kColumnGroups, kColumnStep = 8 * kColumnGroups;
  static_assert(kColumnGroups == 1 || (kHalves<Spec> == 1 && !Spec::kPromotes && !Spec::kNormalises),
                "warpgroups cannot work side by side in this kernel");
  static constexpr int kChunkCols = sm90::kSwizzleBytes / size_of(Spec::kTypeOut);
  static constexpr int kClusterSize = Config::kClusterM * Config::kClusterN;

  using Format = typename Spec::Format;
  using Weights =
      typename Format::template Sm90Tile<Spec, kSwap ? Config::kTileM : Config::kTileN, Config::kTileK,
                                         kLayoutB == Layout::col_major, kSwap ? Config::kClusterN : Config::kClusterM>;
  using Tokens =
      sm90::OperandTile<Spec::kTypeA, kSwap ? Config::kTileN : Config::kTileM, Config::kTileK,
                        kLayoutA == Layout::row_major, 1, kSwap ? Config::kClusterM : Config::kClusterN, kNarrows>;
  using TileA = std::conditional_t<kSwap, Weights, Tokens>;
  using TileB = std::conditional_t<kSwap, Tokens, Weights>;

  using Scales = sm90::ScaleTile<Format::kBlockScalesA, Format::kBlockScalesB, Tokens::kRows, Weights::kRows,
                                 kHalves<Spec>, Config::kTileK>;
  using InputTile = sm90::InputTile<Config::kStagedInput, Tokens::kRows, Weights::kRows / kHalves<Spec>,
                                    TileA::kBytes + TileB::kBytes>;
  static_assert(InputTile::kStages <= Config::kStages - 2 * Config::kPingpong, "the staged input would deadlock");

  // Two consumer warpgroups, then the producer's. Shared memory is stages, store buffers, a norm's mailboxes, block
  // scales, barriers.
  static constexpr int kConsumerWarps = 8, kThreads = 384, kMinBlocks = 1, kStages = Config::kStages;
  static constexpr int kWarpStoreBytes = Config::kStoreBuffers * 16 * sm90::kSwizzleBytes;
  static constexpr int kStoreOffset = kStages * (TileA::kBytes + TileB::kBytes);
  static constexpr int kMailboxOffset = kStoreOffset + kConsumerWarps * kWarpStoreBytes;
  static constexpr int kWarpRows = kGroupRows / 4;
  static constexpr int kMailboxBytes = Spec::kNormalises ? 16 + 16 * Config::kClusterN * kWarpRows : 0;
  static constexpr int kBarrierOffset = kMailboxOffset + kConsumerWarps * kMailboxBytes + kStages * Scales::kBytes;
  static constexpr int kSmemBytes = kBarrierOffset + sm90::kStageBarrierBytes * kStages;

  static constexpr int kPrefetchBytes = 32 << 10;  // of its weights, that a block brings into L2 before it waits

  struct Output {
    CUtensorMap chunk, tail;
    ArrayOrEmpty<CUtensorMap, kExtraCount<Spec>> extras;
    typename Spec::Steps::Tensors steps;
    typename Spec::RowSteps::Params row_steps;
    int rows, cols, narrowed;
    cutgen_tensor inputs[kInputSlots<Spec>];

    CUTGEN_FN int width() const { return kNarrows ? narrowed : kGroupCols; }  // of a warpgroup's part of a tile

    // Returns whether `out` has a column. TMA would drop the store anyway, so this is for those that row steps take.
    CUTGEN_FN bool stores(int col) const {
      if constexpr (Spec::RowSteps::kIsEmpty) return true;
      else return Spec::RowSteps::kKeepsOut && col < row_steps.stored_cols;
    }
  };

  struct Params {
    typename TileA::Maps a;
    typename TileB::Maps b;
    Output output;
    typename InputTile::Map input_map;
    typename InputTile::Params input;
    TileScheduler scheduler;  // of whole clusters' tiles
    int k_tiles, early_k_tiles, prefetch_end;
    bool weights_are_read_once;
    typename Scales::Sources scales;
  };

  // Returns a band about as wide as the tiles in flight are long, which minimises the operands that a wave reads.
  static int auto_band(int64_t breadth, int tile_extent) {
    constexpr int kBandExtent = 2048;
    return int(ceil_div(breadth, ceil_div(breadth * tile_extent, kBandExtent + tile_extent / 2)));
  }

  // Returns the tile's width with which the busiest block ends soonest. Loading a tile's weights costs a few columns.
  static int narrow(int64_t strips, int64_t cols, int64_t clusters) {
    constexpr int kWeightCols = 24;
    auto const cost = [&](int width) {
      return ceil_div(strips * ceil_div(cols, width * Config::kClusterN), clusters) * (width + kWeightCols);
    };
    int best = kOutCols;
    for (int width = kOutCols - kColumnStep; kNarrows && width >= Config::kNarrowestN; width -= kColumnStep) {
      if (cost(width) < cost(best)) best = width;
    }
    return best;
  }

  static void plan(Planner& planner, Operands<Spec_> const& operands) {
    cutgen_launch const& launch = planner.launch;
    planner.require(launch.split_k <= 1, "this kernel cannot split K; build it with --swap on --split-k 2");
    auto const as_kernel_sees = [](View const& view) { return kSwap ? view.transposed() : view; };
    auto const store_map = [&](int cols) {
      return operands.out.cols ? sm90::encode(planner, operands.out, kSwap ? 64 : cols, kSwap ? cols : 16)
                               : CUtensorMap{};
    };
    View const out =
        as_kernel_sees(View::of({}, Spec::kTypeOut, operands.out.rows, operands.cols(), operands.out.batch));
    uint32_t const resident = min(planner.resident_clusters(kClusterSize), planner.device.sm_count / kClusterSize);
    int64_t const down = ceil_div(out.rows, kTileRows * Config::kClusterM);
    int const cols = narrow(down * out.batch, out.cols, resident);
    Params params{};
    if constexpr (kSwap) {
      Format::template bind_tile<Weights>(planner, operands, params.a);
      TileB::bind(planner, operands.a, params.b, 0, kNarrows ? cols : TileB::kBoxRows);
    } else {
      TileA::bind(planner, operands.a, params.a);
      Format::template bind_tile<Weights>(planner, operands, params.b);
    }
    params.input = InputTile::bind(planner, operands.inputs, kSwap ? cols : kTileRows, params.input_map);
    int const group_cols = params.output.narrowed = cols / kColumnGroups;
    if (group_cols >= kChunkCols) params.output.chunk = store_map(kChunkCols);
    if (group_cols % kChunkCols) params.output.tail = store_map(group_cols % kChunkCols);
    static_for<kExtraCount<Spec>>([&](auto i) {
      int const box = sm90::extra_box_cols(Spec::kExtras[i].type, Spec::kTypeOut, kGroupCols);
      params.output.extras[i] = sm90::encode(planner, operands.extras[i], box, 16);
    });
    bind_steps(operands, params.output.steps);
    params.output.row_steps = operands.row_steps;
    params.scales = Scales::bind(operands.a_scale, operands.b_scale);
    params.output.rows = int(out.rows);
    params.output.cols = int(out.cols);
    for (int i = 0; i < kInputCount<Spec>; ++i) {
      params.output.inputs[i] = as_kernel_sees(operands.inputs[i]).tensor(operands.values[i]);
    }
    params.k_tiles = int(ceil_div(operands.a.cols, Config::kTileK));
    params.early_k_tiles = operands.b_is_constant ? min(params.k_tiles, kStages) : 0;
    params.prefetch_end = launch.pdl ? min(params.k_tiles, kPrefetchBytes / Weights::kBytes) : 0;

    // These are the operands' rows that one cluster reads.
    int const height = Config::kTileM * Config::kClusterM, width = (kSwap ? cols : kTileCols) * Config::kClusterN;
    int64_t const across = ceil_div(out.cols, cols * Config::kClusterN);
    bool const along_rows = launch.raster == CUTGEN_RASTER_AUTO ? down * height > across * width
                                                                : (launch.raster == CUTGEN_RASTER_M) != kSwap;
    int const band = launch.swizzle ? launch.swizzle : along_rows ? auto_band(across, width) : auto_band(down, height);
    params.scheduler = TileScheduler::make(down, across, out.batch, along_rows, band);

    // The tiles of a single wave read each line of the weights at about the same time.
    params.weights_are_read_once =
        params.scheduler.count <= resident || ((kSwap ? across : down) == 1 && out.batch == 1);
    uint32_t const blocks = min(params.scheduler.count, resident) * kClusterSize;
    planner.run(operands.entry, {{blocks}, {kThreads}, {kClusterSize}, kSmemBytes}, params, launch.pdl);
    planner.report_work(int64_t(params.scheduler.count) * kClusterSize, blocks);
  }
};

}  // namespace cutgen::gemm
