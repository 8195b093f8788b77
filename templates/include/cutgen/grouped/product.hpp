// One launch that multiplies each expert's rows by its weight: its parameters, shared memory and planner. Plain C++;
// product.cuh is the kernel.
#pragma once

#include <cutgen/epilogue/steps/scale_out.hpp>
#include <cutgen/formats/dense.hpp>

namespace cutgen::grouped {

// The weights and the epilogue's inputs are stacks with a matrix for each expert.
template <class Spec> struct Operands : gemm::Operands<Spec> {
  View offsets, token_ids;
  int first_scaled_up;      // the column at which up begins, among the blocks of scales
  bool prefetches_weights;  // worth it where the offsets were written before the previous kernel began
};

// The weights take wgmma's rows and the tokens its columns, whose number is any multiple of 8 and can change from tile
// to tile. The blocks of a cluster share the weights, and divide the tokens evenly.
template <class Spec_, class Config_, bool Gathers> struct Product {
  using Spec = Spec_;
  using Config = Config_;

  static constexpr Layout kLayoutA = Layout::row_major, kLayoutB = Config::kLayoutB;
  static constexpr int kTileRows = Config::kTileN, kTileCols = Config::kTileM, kMulticast = Config::kClusterN;
  static constexpr int kHalves = gemm::kHalves<Spec>, kOutCols = kTileCols / kHalves;
  static constexpr bool kGathers = Gathers, kScaled = size_of(Spec::kTypeA) == 1;
  static constexpr Scaling kScaleA = Config::kScaleA;
  static constexpr bool kScalesTokens = kScaleA == Scaling::row || kScaleA == Scaling::block;

  using Format = typename Spec::Format;
  static constexpr bool kDecodes = Format::kIsDecoded, kReadsInterleaved = false;

  using Tokens = sm90::OperandTile<Spec::kTypeA, kTileRows, Config::kTileK, true>;
  using Weights = typename Format::template Sm90Tile<Spec, kTileCols, Config::kTileK, kLayoutB == Layout::col_major,
                                                     kMulticast, kReadsInterleaved>;
  static constexpr int kBoxRows = kTileRows % 16 || kTileRows <= 32 ? 8 : 16;  // of tokens

  // A warpgroup takes 64 rows from each half of the weights' tile, which puts gate and up in one thread.
  // After the consumers come four warps: for the weights, for the results, and two for the tokens.
  static constexpr int kBlocks = kTileCols > 64 ? 2 : 1, kGroups = kTileCols / (64 * kBlocks);
  static constexpr int kConsumerWarps = 4 * kGroups, kThreads = 32 * kConsumerWarps + 128;
  static constexpr int kMinBlocks = Config::kBlocksPerSm, kStages = Config::kStages;

  // Each stage's FP8 scales: for every 128 of K, one for each token and one for each 64 rows of the weights.
  static constexpr int kScaleSlabs = kScaled ? Config::kTileK / kScaleBlock : 0, kScalePitch = kTileRows + 4;
  static constexpr int kScaleBytes = [] {
    if constexpr (kDecodes) return Weights::kTableBytes;
    else return kScaleSlabs * kScalePitch * 4;
  }();

  // Shared memory is stages, scales, barriers, and then room for results, a line for each token. The lines that do not
  // fit there borrow stages. Sixteen bytes of padding spread them over the banks.
  static constexpr int kStageBytes = Weights::kBytes + Tokens::kBytes;
  static constexpr int kScaleOffset = kStages * kStageBytes;
  static constexpr int kBarrierOffset = kScaleOffset + kStages * kScaleBytes;
  static constexpr int kLineOffset = kBarrierOffset + sm90::kStageBarrierBytes * (kStages + 1);
  static constexpr int kLineBytes = kOutCols * size_of(Spec::kTypeOut) + 16;
  static constexpr int kOwnLines = min((Config::kSmemBudget - kLineOffset) / kLineBytes / 8 * 8, kTileRows);
  static constexpr int kStageLines = kStageBytes / kLineBytes / 8 * 8;
  static constexpr int kSmemBytes = kLineOffset + kOwnLines * kLineBytes;
  static_assert(kOwnLines + kStages * kStageLines >= kTileRows, "a tile's results must fit in shared memory");

  CUTGEN_FN static constexpr int borrowed_stages(int lines) {
    return kOwnLines < kTileRows ? ceil_div(max(lines - kOwnLines, 0), kStageLines) : 0;
  }

  struct Params {
    typename Weights::Maps weights;
    CUtensorMap tokens;
    cutgen_tensor a, out, offsets, token_ids, a_scale, b_scale;
    cutgen_tensor inputs[kInputSlots<Spec>];
    int rows, cols, depth, k_tiles, experts, source_rows, first_scaled_up;
    uint32_t tiles_across, band;
    bool prefetches_weights, vector_stores;
  };

  static void plan(Planner& planner, char const* entry, Operands<Spec> const& operands) {
    constexpr int kBandRows = 2048;  // of tokens, which then stay in L2 while the weights pass
    View const &a = operands.a, &out = operands.out;
    Params params{};
    Format::template bind_tile<Weights>(planner, operands, params.weights);
    if (!kGathers) params.tokens = sm90::encode(planner, a, Tokens::kWidth, kBoxRows);
    params.a = a.tensor(), params.out = out.tensor();
    params.offsets = operands.offsets.tensor(), params.token_ids = operands.token_ids.tensor();
    params.a_scale = operands.a_scale.tensor(), params.b_scale = operands.b_scale.tensor();
    for (int i = 0; i < kInputCount<Spec>; ++i) params.inputs[i] = operands.inputs[i].tensor(operands.values[i]);
    params.rows = int(out.rows), params.cols = int(out.cols), params.depth = int(a.cols);
    params.first_scaled_up = operands.first_scaled_up;
    params.k_tiles = int(ceil_div(a.cols, Config::kTileK));
    params.experts = int(operands.b[0].batch), params.source_rows = int(a.rows);
    params.tiles_across = uint32_t(ceil_div(out.cols, kOutCols));
    params.band = planner.launch.swizzle ? planner.launch.swizzle : ceil_div(kBandRows, kTileRows * kMulticast);
    params.prefetches_weights = operands.prefetches_weights && planner.launch.pdl;
    params.vector_stores = out.is_whole_vectors(Layout::row_major);

    // Only the GPU knows how many tiles there are. This is the most that any routing gives.
    int64_t const busy = min<int64_t>(params.experts, out.rows);
    int64_t const tiles = (busy + (out.rows - busy) / (kTileRows * kMulticast)) * params.tiles_across;
    planner.require(tiles < kMaxTiles, "%lld output tiles are too many for one launch; split the call",
                    (long long)tiles);
    int const resident = min(planner.resident_clusters(kMulticast), planner.device.sm_count * kMinBlocks / kMulticast);
    uint32_t const blocks = uint32_t(min<int64_t>(tiles, resident)) * kMulticast;
    planner.run(entry, {{blocks}, {kThreads}, {kMulticast}, kSmemBytes}, params, planner.launch.pdl);
    planner.report_work(tiles * kMulticast, blocks);
  }
};

}  // namespace cutgen::grouped
