// Brings one operand of the fp32 kernel into shared memory as [k][line], where a line is a row of A or a column of B.
#pragma once

#include <cutgen/core/convert.cuh>
#include <cutgen/gemm/simt/instructions.cuh>

namespace cutgen::gemm {

// What lies past the end of K arrives as zeros. Lines past the edge may hold anything: their results are not stored.
template <int kLines, int kDepth, int kThreads, bool kKMajor> class SimtOperand;

// Lines are neighbours in memory already, so they move four at a time.
template <int kLines, int kDepth, int kThreads> class SimtOperand<kLines, kDepth, kThreads, false> {
  static constexpr int kPitch = kLines + 4, kAcross = kLines / 4, kDown = kThreads / kAcross;
  static_assert(kDown > 0, "the threads cover a row of a stage");

  float const* from_;
  int64_t stride_;
  int k_, to_, bytes_;

 public:
  static constexpr int kCopies = ceil_div(kDepth, kDown);

  CUTGEN_DEVICE void start(cutgen_tensor const& tensor, int first, int lines, int k, int batch) {
    int const line = threadIdx.x % kAcross * 4;
    k_ = threadIdx.x / kAcross;
    to_ = k_ * kPitch + line;
    bytes_ = 4 * min(max(lines - first - line, 0), 4);
    from_ = address<Type::fp32>(tensor, bytes_ ? first + line : 0, k + k_, batch);
    stride_ = tensor.col_stride;
  }

  // `left` is how much of K remains, this K tile included.
  CUTGEN_DEVICE void copy(int i, float* stage, int left) {
    if ((kThreads % kAcross && k_ >= kDown) || (kDepth % kDown && k_ + i * kDown >= kDepth)) return;
    sm80::copy_async(reinterpret_cast<char*>(stage + to_ + i * kDown * kPitch),
                     reinterpret_cast<char const*>(from_ + i * kDown * stride_), k_ + i * kDown < left ? bytes_ : 0);
  }

  CUTGEN_DEVICE void advance() { from_ += kDepth * stride_; }
};

// K is contiguous, so elements move singly and land transposed. A warp takes 8 of K from 4 lines, which is four whole
// sectors of memory, and 32 different banks.
template <int kLines, int kDepth, int kThreads> class SimtOperand<kLines, kDepth, kThreads, true> {
  static constexpr int kPitch = kLines + 4, kAtOnce = kThreads / 8, kPasses = ceil_div(kLines, kAtOnce);

  float const* from_[kPasses];
  int k_, line_;
  uint32_t done_ = 0;

 public:
  static constexpr int kCopies = kPasses * kDepth / 8;

  CUTGEN_DEVICE void start(cutgen_tensor const& tensor, int first, int lines, int k, int batch) {
    k_ = threadIdx.x % 8;
    line_ = threadIdx.x / 8;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      from_[pass] = address<Type::fp32>(tensor, min(first + line_ + pass * kAtOnce, lines - 1), 0, batch) + k + k_;
    }
  }

  CUTGEN_DEVICE void copy(int i, float* stage, int left) {
    int const pass = i / (kDepth / 8), k = i % (kDepth / 8) * 8, line = line_ + pass * kAtOnce;
    if (kLines % kAtOnce && line >= kLines) return;
    simt::copy_element_async(stage + (k_ + k) * kPitch + line, from_[pass] + done_ + k, k_ + k < left);
  }

  CUTGEN_DEVICE void advance() { done_ += kDepth; }
};

}  // namespace cutgen::gemm
