// The attention kernel's tiles, shared memory and parameters. Plain C++; block.cuh is the kernel.
#pragma once

#include <cutgen/attention/work.hpp>
#include <cutgen/epilogue/inputs.hpp>
#include <cutgen/sm90/tensor_map.hpp>

namespace cutgen::attention {

constexpr int kScheduleThreads = 256, kMergeThreads = 256;

// A row's softmax statistics so far. Its probabilities are exp(score - row_max) / sum.
struct alignas(8) RowStats {
  float row_max, sum;
};

// Where results go. Rows of `out` and `lse` are tokens, and their columns are heads.
struct Output {
  cutgen_tensor out, lse;
  float* partials;  // [slot][row][head size], each already divided by its sum
  RowStats* stats;  // [slot][row]
  int slot_rows;
};

struct MergeParams {
  Batch batch;
  Output output;
};

template <class Spec_, class Config_> struct Attention {
  using Spec = Spec_;
  using Config = Config_;
  static constexpr int kDim = Spec::kHeadDim, kTileRows = Config::kTileRows, kTileKeys = Config::kTileKeys;
  static constexpr int kStages = Config::kStages;

  // In the mma.sync kernel, each warp takes 16 keys of a KV tile, and widens FP8 in its registers.
  // In the wgmma kernel, FP8 lands in narrow stages, and extra warps widen it into the two stages that wgmma reads.
  static constexpr bool kUsesMmaSync = kTileRows == 16, kFp8 = size_of(Spec::kTypeCache) == 1,
                        kWidens = kFp8 && !kUsesMmaSync;
  static constexpr int kCacheStages = kWidens ? 2 : kStages, kNarrowBytes = kWidens ? kTileKeys * kDim : 0;

  // Tiles are swizzled slabs of the head, 64 elements wide unless they are FP8. Narrow stages are one plain slab.
  static constexpr int kSlabs = ceil_div(kDim, 64);
  static constexpr int kLoadWidth = kWidens ? kDim : kFp8 && kDim % 128 == 0 ? 128 : 64;
  static constexpr int kLoadSlabs = ceil_div(kDim, kLoadWidth), kLoadBytes = kLoadWidth * size_of(Spec::kTypeCache);
  static constexpr int kStageBytes = kTileKeys * (kWidens ? kSlabs * sm90::kSwizzleBytes : kLoadSlabs * kLoadBytes);

  // The element of the head in a tile's column. TMA is slow to fill a box past the head's end, so a head of 96 has
  // elements 32 to 95 in its first slab and 0 to 63 in its second, half of which is never read.
  CUTGEN_FN static constexpr int element_in(int column) { return kDim % 64 ? (column + 32) % kDim : column; }
  CUTGEN_FN static constexpr int column_of(int element) { return kDim % 64 ? (element + 64) % kDim : element; }

  // The warps that compute, the four that load, and then those that widen K and V.
  static constexpr int kConsumerWarps = (kUsesMmaSync ? kTileKeys : kTileRows) / 16;
  static constexpr int kWideningWarps = !kWidens ? 0 : kTileRows == 64 && kDim < 256 ? 4 : 2;  // for each of K and V
  static constexpr int kThreads = 32 * (kConsumerWarps + 4 + 2 * kWideningWarps), kMinBlocks = 1;

  // A taller tile leaves its loading warps too few registers to order the work themselves. See claims.cuh.
  static constexpr bool kMayGoUnlisted = kTileRows <= 64;

  // The pitch of one warp's accumulators in the mma.sync kernel. The padding avoids bank conflicts, and holds RowStats.
  static constexpr int kAccPitch = kDim + 8;

  // Shared memory is Q, the stages of K and then V, the narrow stages or mma.sync's accumulators, and the barriers.
  static constexpr int kCacheOffset = kSlabs * kTileRows * sm90::kSwizzleBytes;
  static constexpr int kExtraOffset = kCacheOffset + 2 * kCacheStages * kStageBytes;
  static constexpr int kControlOffset =
      kExtraOffset + (kUsesMmaSync ? kTileKeys * kAccPitch * 4 : 2 * kStages * kNarrowBytes);
  static constexpr int kSmemBytes = kControlOffset + 1024;

  struct Params {
    CUtensorMap q, cache[2];  // K, then V
    Batch batch;
    Output output;
    cutgen_tensor table, scale, cache_scales[2], sinks, inputs[kInputSlots<Spec>];
    int heads, heads_per_kv;
    bool keys_are_read_once;
    bool starts_early;          // the work is found, and its first keys prefetched, before the dependency wait
    int pages, page, box_keys;  // one TMA box never crosses a page
  };
};

}  // namespace cutgen::attention
