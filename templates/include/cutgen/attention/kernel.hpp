// The attention kernel's tiles, shared memory and parameters. Plain C++; block.cuh is the kernel.
#pragma once

#include <cutgen/attention/head.hpp>
#include <cutgen/attention/work.hpp>
#include <cutgen/core/divisor.hpp>
#include <cutgen/epilogue/steps/scale_out.hpp>

namespace cutgen::attention {

constexpr int kScheduleThreads = 256, kMergeThreads = 256;
constexpr int kBoxKeys = 16;  // the fewest keys that TMA loads together

enum Side { kKeys, kValues };

// A row's softmax statistics so far. Its probabilities are exp(score - row_max) / sum.
struct alignas(8) RowStats {
  float row_max, sum;
};

// Where results go. Rows of `out` and `lse` are tokens, and their columns are heads.
struct Output {
  cutgen_tensor out, lse, out_scale;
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
  static constexpr int kDim = Spec::kHeadDim, kDimV = Spec::kHeadDimV;
  static constexpr int kTileRows = Config::kTileRows, kTileKeys = Config::kTileKeys, kStages = Config::kStages;

  // In latent attention, a key's first elements are its value too, so there is one cache and one side to load.
  static constexpr int kSides = Spec::kIsLatent ? 1 : 2;

  // In the mma.sync kernel, each warp takes `kWarpKeys` of a KV tile, and widens FP8 in its registers.
  // In the wgmma kernel, FP8 lands in narrow stages, and extra warps widen it into the two stages that wgmma reads.
  static constexpr bool kUsesMmaSync = kTileRows == 16, kFp8 = size_of(Spec::kTypeCache) == 1,
                        kWidens = kFp8 && !kUsesMmaSync;
  static constexpr int kCacheStages = kWidens ? 2 : kStages, kWarpKeys = kTileKeys > 128 ? 32 : 16;

  template <Side S>
  using HeadOf = Head<S == kValues && kSides == 2 ? kDimV : kDim, kTileKeys, size_of(Spec::kTypeCache), kWidens>;
  using Keys = HeadOf<kKeys>;
  using Values = HeadOf<kValues>;

  // No thread has registers for more than 256 columns of the output. Beyond that, a second warpgroup takes half of
  // them, and is handed the first one's probabilities.
  static constexpr int kColumnParts = kDimV > 256 ? 2 : 1;

  // The warps that compute scores, any that only multiply values, the four that load, and those that widen FP8.
  static constexpr int kScoringWarps = kUsesMmaSync ? kTileKeys / kWarpKeys : kTileRows / 16;
  static constexpr int kConsumerWarps = kScoringWarps * kColumnParts;
  static constexpr int kWideningWarps =
      kWidens * (kTileRows == 64 && max(kDim, kDimV) < 256 ? 8 : 4) / kSides;  // a side
  static constexpr int kThreads = 32 * (kConsumerWarps + 4 + kSides * kWideningWarps);
  static constexpr int kMinBlocks = 1;

  // More consumers leave the loading warps too few registers to order the work themselves. See claims.cuh.
  static constexpr bool kMayGoUnlisted = kTileRows <= 64 && kColumnParts == 1;

  // The mma.sync kernel's warps add their accumulators a few rows at a time. The padding avoids bank conflicts, and
  // holds RowStats.
  static constexpr int kJoinedRows = 4, kAccPitch = Values::kPadded + 8;

  // What the second warpgroup is handed for each row: probabilities, a factor for its accumulators, and RowStats.
  static constexpr int kHandedBytes = kColumnParts > 1 ? kTileRows * (2 * kTileKeys + 12) : 0;

  // Shared memory is Q, the stages of K and then V, the narrow stages or mma.sync's accumulators, what is handed over,
  // and the barriers.
  static constexpr int kCacheOffset = Keys::kSlabs * kTileRows * sm90::kSwizzleBytes;
  static constexpr int kExtraOffset =
      kCacheOffset + kCacheStages * (Keys::kStageBytes + (kSides - 1) * Values::kStageBytes);
  static constexpr int kHandedOffset =
      kExtraOffset + (kUsesMmaSync ? kConsumerWarps * kJoinedRows * kAccPitch * 4
                                   : kStages * (Keys::kNarrowBytes + (kSides - 1) * Values::kNarrowBytes));
  static constexpr int kControlOffset = kHandedOffset + kHandedBytes;

  // A block takes over half of an SM. Otherwise some SMs get two and others none, and decode is up to a quarter slower.
  static constexpr int kSmemBytes = max(kControlOffset + 1024, 114 << 10);

  struct Params {
    CUtensorMap q, cache[2];  // K, then V
    Batch batch;
    Output output;
    cutgen_tensor gathered[2], table, scale, cache_scales[2], sinks, inputs[kInputSlots<Spec>];
    int heads;
    bool keys_are_read_once;
    bool starts_early;    // the work is found before the dependency wait
    bool gathers;         // a page is not whole boxes, so cp.async loads each key by itself
    int pages, box_keys;  // one TMA box never crosses a page
    int prefetched_keys;  // of each block's first piece of work
    Divisor page, heads_per_kv;
  };
};

}  // namespace cutgen::attention
