// The CuTe kernel for small M: its parameters, shared memory and planner. Plain C++; split.cuh is the kernel.
#pragma once

#include <cutgen/core/divisor.hpp>
#include <cutgen/gemm/plan.hpp>
#include <cutgen/sm90/scale_tile.hpp>
#include <cutgen/sm90/tensor_map.hpp>

namespace cutgen::gemm {

// The operands are swapped: the tile's M counts rows of the weights, and its N counts tokens.
template <class Spec_, class Config_> struct Split {
  using Spec = Spec_;
  using Config = Config_;

  static constexpr Layout kLayoutA = Config::kLayoutA, kLayoutB = Config::kLayoutB;
  static constexpr bool kAlignedOutput = false, kPicksRows = true;
  static constexpr int kTileRows = Config::kTileN, kTileCols = Config::kTileM;
  static constexpr int kOutCols = kTileCols / kHalves<Spec>;

  using Tokens = sm90::OperandTile<Spec::kTypeA, kTileRows, Config::kTileK, kLayoutA == Layout::row_major>;
  using Format = typename Spec::Format;
  using Weights = typename Format::template Sm90Tile<Spec, kTileCols, Config::kTileK, kLayoutB == Layout::col_major,
                                                     /*Multicast=*/1>;

  using Scales = sm90::ScaleTile<Format::kBlockScalesA, Format::kBlockScalesB, kTileRows, kTileCols, kHalves<Spec>,
                                 Config::kTileK>;

  // The block has the consumer warpgroups, then one producer warp, and another warp if there are block scales.
  static constexpr int kRowGroups = kTileCols == 256 ? 2 : kTileCols / 64, kSlices = 1, kGroups = kRowGroups;
  static constexpr bool kReallocates = false, kReadsInterleaved = false;
  static constexpr int kThreads = 128 * kGroups + (Scales::kAny ? 64 : 32), kMinBlocks = Config::kBlocksPerSm,
                       kStages = Config::kStages;

  // The partial accumulators, [token][weight row], reuse the stages. Four floats of padding avoid bank conflicts.
  static constexpr int kAccPitch = kTileCols + 4;
  static constexpr int kBarrierOffset =
      max(kStages * (Weights::kBytes + Tokens::kBytes), kTileRows * kAccPitch * 4) + kStages * Scales::kBytes;
  static constexpr int kSmemBytes = kBarrierOffset + sm90::kStageBarrierBytes * kStages;

  // These count bytes of weights over the whole grid: those prefetched into L2, beyond the stages, before the
  // dependency wait; and those still to load when the next kernel may start (the handover). Each is a microsecond or
  // two of memory traffic. Much more measured slower.
  static constexpr int kPrefetchBytes = kMinBlocks == 2 ? 6 << 20 : 0;
  static constexpr int kHandoverBytes = kMinBlocks == 2 ? 6 << 20 : 4 << 20;

  // Weights that are not constant can only be prefetched into L2. DRAM idles while the stages then fill from there, so
  // the kernel prefetches 1 / kPrefetchedPart of the weights, within these limits.
  static constexpr int kPrefetchedPart = 6, kLeastPrefetchBytes = 3 << 20, kMostPrefetchBytes = 10 << 20;

  struct Params {
    typename Weights::Maps weights;
    typename Tokens::Maps tokens;
    cutgen_tensor out;
    cutgen_tensor inputs[kInputSlots<Spec>];
    int rows, cols, k_tiles;
    Divisor splits, tiles_down, tiles_across;
    int prefetch_end, handover_k_tiles;
    bool weights_are_constant, vector_loads, vector_stores;
    typename Scales::Sources scales;
    cutgen_tensor extras[kExtraSlots<Spec>];
    typename Spec::Steps::Tensors step_tensors;
    typename Spec::RowSteps::Params row_steps;
  };

  // Returns the most splits that still give every block an SM of its own, and enough of K to be worth a block.
  static int auto_splits(cutgen_device const& device, int64_t tiles, int k_tiles) {
    constexpr int kMinSplitK = 512;
    int best = 1;
    for (int splits = 2; splits <= CUTGEN_MAX_CLUSTER && !Spec::kBatchInvariant; ++splits) {
      bool const fits = tiles * splits <= device.sm_count && tiles <= device.resident_clusters[splits];
      if (fits && k_tiles * Config::kTileK >= kMinSplitK * splits) best = splits;
    }
    return best;
  }

  // `Kernel` is this one, or one that derives from it.
  template <class Kernel = Split> static void plan(Planner& planner, Operands<Spec> const& operands) {
    cutgen_launch const& launch = planner.launch;
    planner.require(launch.swizzle <= 1 && launch.raster != CUTGEN_RASTER_N, "this kernel's tile order is fixed");
    if (!planner.require(launch.split_k <= CUTGEN_MAX_CLUSTER, "this kernel splits K at most 8 ways")) return;
    View const& out = operands.out;
    Params params{};
    Tokens::bind(planner, operands.a, params.tokens);
    Format::template bind_tile<Weights>(planner, operands, params.weights);
    params.out = out.tensor();
    params.vector_loads = true;
    for (int i = 0; i < kInputCount<Spec>; ++i) {
      View const& input = operands.inputs[i];
      params.inputs[i] = input.tensor(operands.values[i]);
      if (Spec::kInputs[i].axes == Axes::mn && input.data)
        params.vector_loads &= input.is_whole_vectors(Layout::row_major);
    }
    params.rows = int(out.rows);
    params.cols = int(operands.cols());
    params.k_tiles = int(ceil_div(operands.a.cols, Config::kTileK));
    params.tiles_down = uint32_t(ceil_div(out.rows, kTileRows));
    params.tiles_across = uint32_t(ceil_div(params.cols, kOutCols));
    params.weights_are_constant = operands.b_is_constant;
    params.vector_stores = out.is_whole_vectors(Layout::row_major);
    params.scales = Scales::bind(operands.a_scale, operands.b_scale);
    bind_steps(operands, params.step_tensors);
    params.row_steps = operands.row_steps;
    static_for<kExtraCount<Spec>>([&](auto i) {
      params.extras[i] = operands.extras[i].tensor();
      params.vector_stores &= operands.extras[i].is_whole_vectors(Layout::row_major);
    });

    int64_t const tiles = int64_t(params.tiles_down.value) * params.tiles_across.value * out.batch;
    uint32_t const splits = launch.split_k ? launch.split_k : auto_splits(planner.device, tiles, params.k_tiles);
    params.splits = splits;
    planner.resident_clusters(splits);
    uint32_t const blocks = uint32_t(tiles * splits);
    int const resident = min(int(blocks), planner.device.sm_count * kMinBlocks);
    Kernel::overlap(planner, params, blocks, resident * Weights::kBytes);
    Geometry const geometry{{blocks}, {Kernel::kThreads}, {splits}, Kernel::kSmemBytes};
    planner.run("cutgen_main", geometry, params, launch.pdl);
    planner.report_work(blocks, resident);
  }

  // Whether the next kernel is let in before this one's dependency wait.
  CUTGEN_FN static bool hands_over_at_once(Params const&, int handover_k_tile) { return handover_k_tile <= 0; }

  // Sets how far the weights are prefetched, and when the next kernel is let in.
  static void overlap(Planner& planner, Params& params, uint32_t blocks, int k_tile_bytes) {
    if (params.weights_are_constant) {
      bool const long_run = params.k_tiles > 2 * kStages * int(params.splits.value);
      params.prefetch_end = kStages + (long_run ? kPrefetchBytes / k_tile_bytes : 0);
    } else {
      int64_t const part = int64_t(params.tiles_across.value) * params.k_tiles * Weights::kBytes / kPrefetchedPart;
      int const bytes = max(int(min<int64_t>(part, kMostPrefetchBytes)), kLeastPrefetchBytes);
      params.prefetch_end = planner.launch.pdl ? (bytes + k_tile_bytes / 2) / k_tile_bytes : 0;
    }
    params.handover_k_tiles = kHandoverBytes / k_tile_bytes;
  }
};

}  // namespace cutgen::gemm
