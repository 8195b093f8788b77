// Turns a plain e4m3 weight into bf16 or fp16: exactly, or times its block's scale in fp32 and then rounded.
#pragma once

#include <cutgen/core/convert.cuh>
#include <cutgen/formats/decoded/reader.cuh>
#include <cutgen/formats/fp8.hpp>

namespace cutgen::decoded {

// ldmatrix would give a lane four neighbouring bytes, and wgmma wants two of every eight, so each pair is a load.
template <class Weights, bool InBlocks> class Reader<Weights, format::Fp8<InBlocks>> {
  static constexpr int kWindow = 32 * kScaleBlock;

  uint32_t pair_;  // this lane's offset
  // The lanes hold the scales of a window of K, and of the next one. `k_` is where this stage lies in the window.
  View const* scales_;
  float const* first_;
  float now_, next_, scale_;
  int block_, k_;

  CUTGEN_DEVICE float next_window() {
    float const scale = block_ < scales_->rows ? first_[block_ * scales_->row_stride] : 0;
    block_ += 32;
    return scale;
  }

  CUTGEN_DEVICE uint32_t converted(uint16_t bytes) const {
    __half2 const halves = __nv_cvt_fp8x2_to_halfraw2(bytes, __NV_E4M3);
    float2 const wide = __half22float2(halves);
    if constexpr (InBlocks) {
      auto const rounded = to_pair<Weights::kType>(wide.x * scale_, wide.y * scale_);
      return reinterpret_cast<uint32_t const&>(rounded);
    } else if constexpr (Weights::kType == Type::bf16) {
      return __byte_perm(__float_as_uint(wide.x), __float_as_uint(wide.y), 0x7632);
    } else {
      return reinterpret_cast<uint32_t const&>(halves);
    }
  }

 public:
  static constexpr int kDepth = 32;
  static constexpr float kFactor = 1;

  struct Raw {
    uint16_t pairs[2][4];
  };

  CUTGEN_DEVICE void begin(typename Weights::Maps const& maps, Origin const& origin, int row, int k) {
    int const lane = threadIdx.x % 32;
    pair_ = swizzled<Weights>(row + lane / 4, k + lane % 4 * 2);
    if constexpr (InBlocks) {
      scales_ = &maps.scales[row / Weights::kHalfRows];
      int const across = min((origin.row + row % Weights::kHalfRows) / kScaleBlock, int(scales_->cols) - 1);
      first_ = address<Type::fp32>(scales_->tensor(), 0, across, origin.batch);
      block_ = origin.k / kScaleBlock + lane, k_ = origin.k % kScaleBlock + k;
      now_ = next_window();
      next_ = next_window();
    }
  }

  CUTGEN_DEVICE void end_k_tile() {
    if (!InBlocks || (k_ += Weights::kDepth) < kWindow) return;
    k_ -= kWindow, now_ = next_;
    next_ = next_window();
  }

  template <int K> CUTGEN_DEVICE void read(char const* values, char const*, Raw& into) const {
    static_for<8>([&](auto i) {
      char const* const upper = further<Weights, K + i / 4 * 16>(values, pair_) + i / 2 % 2 * 8;
      into.pairs[i / 4][i % 4] = *reinterpret_cast<uint16_t const*>(upper + i % 2 * 8 * Weights::kLineBytes);
    });
  }

  template <int K> CUTGEN_DEVICE void convert(Raw const& from, Operand& into) {
    if (InBlocks && K % kScaleBlock == 0) scale_ = __shfl_sync(kAllLanes, now_, (k_ + K) / kScaleBlock);
#pragma unroll
    for (int i = 0; i < 4; ++i) into[i] = converted(from.pairs[K / 16 % 2][i]);
  }
};

}  // namespace cutgen::decoded
