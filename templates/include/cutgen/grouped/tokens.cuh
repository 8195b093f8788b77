// Loads a tile's tokens, and its FP8 scales. Rows past the tile's last hold stale bytes or the next expert's tokens;
// each makes a column of accumulators of its own, which is never stored.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cutgen/scheduler/grouped.cuh>
#include <cutgen/sm90/operand.cuh>

namespace cutgen::grouped {

// TMA cannot gather, and scales are too small for it, so two warps copy those with cp.async.
template <class Kernel> class TokenLoader {
  using Params = typename Kernel::Params;
  using Tokens = typename Kernel::Tokens;
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  static constexpr bool kGathers = Kernel::kGathers, kCopies = kGathers || Kernel::kScaled;
  static constexpr int kSize = size_of(Tokens::kType), kSlabs = Tokens::kDepth / Tokens::kWidth;
  static constexpr int kScaleRows = ceil_div(Kernel::kScalePitch, 64);

  Params const& params_;
  ExpertWork const& work_;
  int const thread_ = threadIdx.x % 64;
  // Eight threads share each row. A copy holds its address's registers for a while, so each row has its own.
  char const* source_[Tokens::kRows / 8];
  float const* scale_[kScaleRows];

 public:
  static constexpr int kWarps = kCopies ? 2 : 1;
  static constexpr int kArrivals = 64 * kCopies + !kGathers;  // on a stage's full barrier

  CUTGEN_DEVICE TokenLoader(Params const& params, ExpertWork const& work) : params_(params), work_(work) {
#pragma unroll
    for (int i = 0; i < Tokens::kRows / 8 * kGathers; ++i) {
      int64_t const first = source_row(8 * i + thread_ / 8) * params.a.row_stride;
      source_[i] = static_cast<char const*>(params.a.data) + first * kSize + thread_ % 8 * 16;
    }
#pragma unroll
    for (int i = 0; i < kScaleRows * Kernel::kScaled; ++i) scale_[i] = first_scale(64 * i + thread_);
  }

  // K tiles are loaded in order.
  CUTGEN_DEVICE void load(int k_tile, char* tile, float* scales, Barrier& full) {
    if constexpr (Kernel::kScaled) copy_scales(k_tile, scales);
    if constexpr (!kGathers) load_boxes(k_tile, tile, full);
    else if ((k_tile + 1) * Tokens::kDepth <= params_.depth) gather<false>(k_tile, tile);
    else gather<true>(k_tile, tile);
    if constexpr (kCopies) cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<uint64_t*>(&full));
#pragma unroll
    for (int i = 0; i < Tokens::kRows / 8 * kGathers; ++i) source_[i] += Tokens::kDepth * kSize;
  }

  // Passes a stage on empty.
  CUTGEN_DEVICE void skip(Barrier& full) const {
    if (kCopies) full.arrive();
    if (!kGathers && thread_ == 0) full.arrive();
  }

 private:
  // A token id outside A is clamped to the nearest row. Rows past the tile's last repeat that last row.
  CUTGEN_DEVICE int source_row(int row) const {
    if (!kGathers) return work_.row + row;
    int const id = index_at(params_.token_ids, min(work_.row + min(row, work_.rows - 1), params_.rows - 1));
    return max(min(id, params_.source_rows - 1), 0);
  }

  CUTGEN_DEVICE void load_boxes(int k_tile, char* tile, Barrier& full) const {
    if (__shfl_sync(kAllLanes, thread_, 0) || !cute::elect_one_sync()) return;
    full.arrive_and_expect_tx(round_up(work_.rows, Kernel::kBoxRows) * Tokens::kDepth * kSize);
#pragma unroll 1
    for (int row = 0; row < work_.rows; row += Kernel::kBoxRows) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        cute::SM90_TMA_LOAD_3D::copy(&params_.tokens, reinterpret_cast<uint64_t*>(&full),
                                     uint64_t(sm90::CacheHint::EVICT_NORMAL),
                                     tile + (slab * Tokens::kRows + row) * sm90::kSwizzleBytes,
                                     k_tile * Tokens::kDepth + slab * Tokens::kWidth, work_.row + row, 0);
      }
    }
  }

  // Writes the 128-byte swizzle that TMA would. In the last K tile, zeros follow the end of each row.
  template <bool kRagged> CUTGEN_DEVICE void gather(int k_tile, char* tile) const {
    int const line = thread_ / 8, vector = thread_ % 8;
    uint32_t const first = cute::cast_smem_ptr_to_uint(tile) + line * sm90::kSwizzleBytes + (vector ^ line) * 16;
#pragma unroll
    for (int i = 0; i < Tokens::kRows / 8; ++i) {
      // If each copy had its own condition, they would all reuse one register, and wait for it.
      if (i % 6 == 0 && 8 * i >= work_.rows) break;
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        int const k = k_tile * Tokens::kDepth + slab * Tokens::kWidth + vector * 16 / kSize;
        int const bytes = max(min(params_.depth - k, 16 / kSize), 0) * kSize;
        uint32_t const to = first + (slab * Tokens::kRows + 8 * i) * sm90::kSwizzleBytes;
        char const* const from = source_[i] + slab * sm90::kSwizzleBytes;
        if (kRagged) asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(bytes));
        else asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16;" ::"r"(to), "l"(from));
      }
    }
  }

  // A stage's scales are the tokens', then the weights'. Returns null for a place that no stored result depends on.
  CUTGEN_DEVICE float const* first_scale(int place) const {
    auto const at = [](cutgen_tensor const& scale, int64_t offset) { return static_cast<float*>(scale.data) + offset; };
    if (Kernel::kScalesTokens && place < work_.rows) {
      return at(params_.a_scale, source_row(place) * params_.a_scale.row_stride);
    }
    int const row = (place - Tokens::kRows) * 64, col = work_.col + row % Kernel::kOutCols;
    if (!Kernel::Format::kBlockScalesB || row < 0 || row >= Kernel::kTileCols || col >= params_.cols) return nullptr;
    bool const interleaved = Kernel::Spec::kGating == gemm::Gating::interleaved;
    int const block = (interleaved ? 2 * col : row / Kernel::kOutCols * params_.first_scaled_up + col) / kScaleBlock;
    return at(params_.b_scale, work_.batch * params_.b_scale.batch_stride + block * params_.b_scale.col_stride);
  }

  // Past the end of K the scales are zero, like the operands.
  CUTGEN_DEVICE void copy_scales(int k_tile, float* scales) const {
#pragma unroll
    for (int i = 0; i < kScaleRows * Kernel::kScaleSlabs; ++i) {
      int const place = i % kScaleRows * 64 + thread_, part = i / kScaleRows, k = k_tile * Kernel::kScaleSlabs + part;
      if (!scale_[i % kScaleRows]) continue;
      bool const present = k * kScaleBlock < params_.depth;
      int64_t const stride = place < Tokens::kRows ? params_.a_scale.col_stride : params_.b_scale.row_stride;
      asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(
                       cute::cast_smem_ptr_to_uint(scales + part * Kernel::kScalePitch + place)),
                   "l"(scale_[i % kScaleRows] + (present ? k * stride : 0)), "r"(present * 4));
    }
  }
};

}  // namespace cutgen::grouped
