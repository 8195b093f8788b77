// The fp32 kernel's epilogue: evaluates and stores, or leaves partial accumulators for a second kernel to add.
#pragma once

#include <cutgen/core/convert.cuh>
#include <cutgen/core/pdl.cuh>
#include <cutgen/gemm/simt/fma.hpp>

namespace cutgen::gemm {

// Lanes lie along the output's contiguous axis, so a warp's accesses coalesce at any alignment. Each lane takes a run
// of elements along the other axis.
template <class Kernel> class SimtEpilogue {
  using Spec = typename Kernel::Spec;
  using Params = typename Kernel::Params;

  static constexpr int kParts = Kernel::kParts;
  static constexpr bool kRunsDown = Spec::kLayoutOut == Layout::row_major;
  static constexpr Axes kRunAxis = kRunsDown ? Axes::m : Axes::n;

  // A run's inputs are all requested before its first store, which might overwrite one, so they need registers.
  static constexpr int kVarying = count_inputs<Spec>(Axes::mn) + count_inputs<Spec>(kRunAxis);
  static constexpr int kRun = kVarying + kParts <= 2 ? 16 : kVarying + kParts <= 4 ? 8 : kVarying <= 6 ? 4 : 2;

  CUTGEN_DEVICE static int64_t run_stride(cutgen_tensor const& tensor) {
    return kRunsDown ? tensor.row_stride : tensor.col_stride;
  }

  // Evaluates and stores the first `count` elements of a run that starts at (row, col).
  template <int kLength>
  CUTGEN_DEVICE static void store(Params const& params, int row, int col, int batch, int count,
                                  float const (&acc)[kLength][kParts]) {
    float inputs[kLength][kInputSlots<Spec>];
    static_for<kInputCount<Spec>>([&](auto I) {
      constexpr bool kVaries = kAxesOf<Spec, I> == Axes::mn || kAxesOf<Spec, I> == kRunAxis;
      cutgen_tensor const& input = params.inputs[I];
      auto const* from = address<kTypeOf<Spec, I>>(input, row, col, batch);
#pragma unroll
      for (int i = 0; i < kLength; ++i, from += run_stride(input)) {
        inputs[i][I] = i && !kVaries ? inputs[0][I] : input.data && i < count ? float(*from) : input.value;
      }
    });
    auto* to = address<Spec::kTypeOut>(params.out, row, col, batch);
#pragma unroll
    for (int i = 0; i < kLength; ++i, to += run_stride(params.out)) {
      int const r = kRunsDown ? row + i : row, c = kRunsDown ? col : col + i;
      float result;
      if constexpr (kParts == 2) result = evaluate_at<Spec>(r, c, inputs[i], acc[i][0], acc[i][1]);
      else result = evaluate_at<Spec>(r, c, inputs[i], acc[i][0]);
      if (i < count) *to = Stored<Spec::kTypeOut>(result);
    }
  }

  CUTGEN_DEVICE static void store_partial(Params const& params, int row, int col, int batch, int count,
                                          float const (&acc)[kRun][kParts]) {
    float* to = address<Type::fp32>(params.partial, row, col, batch) + blockIdx.y * kParts * params.plane;
#pragma unroll
    for (int i = 0; i < kRun; ++i, to += run_stride(params.partial)) {
#pragma unroll
      for (int part = 0; part < kParts; ++part) {
        if (i < count) to[part * params.plane] = acc[i][part];
      }
    }
  }

 public:
  // Returns where a patch's element lies in shared memory. SimtBlock::finish also swaps each pair of columns.
  CUTGEN_DEVICE static int slot(int part, int row, int col) {
    return part * Kernel::kPatchFloats + row * Kernel::kPatchPitch + col;
  }

  // One warp finishes the patch whose corner is (top, left) in the output.
  CUTGEN_DEVICE static void finish(Params const& params, float const* patch, int top, int left, int batch) {
    int const lane = threadIdx.x % 32;
#pragma unroll 1
    for (int first = 0; first < 16; first += kRun) {
      int const r = kRunsDown ? first : lane % 16, c = kRunsDown ? lane : lane / 16 * 16 + first;
      int const row = top + r, col = left + c;
      if (row >= params.rows || col >= params.cols) break;
      float acc[kRun][kParts];
#pragma unroll
      for (int i = 0; i < kRun * kParts; ++i) {
        int const element = i / kParts, part = i % kParts;
        acc[element][part] = patch[kRunsDown ? slot(part, r + element, c ^ 1) : slot(part, r, c + (element ^ 1))];
      }
      int const count = kRunsDown ? params.rows - row : params.cols - col;
      if (params.splits == 1) store(params, row, col, batch, count, acc);
      else store_partial(params, row, col, batch, count, acc);
    }
  }

  // The second kernel adds the splits in order, so that the result is deterministic.
  CUTGEN_DEVICE static void reduce(Params const& params) {
    wait_for_previous_kernel();
    int64_t const length = kRunsDown ? params.cols : params.rows, lines = kRunsDown ? params.rows : params.cols;
    int64_t const first = int64_t(blockIdx.x) * Kernel::kReduceThreads + threadIdx.x;
    for (int64_t at = first; at < params.plane; at += int64_t(gridDim.x) * Kernel::kReduceThreads) {
      float const* from = static_cast<float const*>(params.partial.data) + at;
      float acc[1][kParts]{};
#pragma unroll 8
      for (int split = 0; split < params.splits; ++split) {
#pragma unroll
        for (int part = 0; part < kParts; ++part, from += params.plane) acc[0][part] += *from;
      }
      int const along = int(at % length), line = int(at / length % lines), batch = int(at / length / lines);
      store(params, kRunsDown ? line : along, kRunsDown ? along : line, batch, 1, acc);
    }
  }
};

}  // namespace cutgen::gemm
