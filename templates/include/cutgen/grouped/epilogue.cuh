// Applies a generated epilogue to one warp's accumulators, and writes a line of shared memory for each token.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cutgen/core/convert.cuh>
#include <cutgen/scheduler/grouped.cuh>

namespace cutgen::grouped {

// A thread holds two columns of the output for each of `kParts`, and two tokens of every eight.
template <class Kernel> class Epilogue {
  using Spec = typename Kernel::Spec;
  using Params = typename Kernel::Params;
  static constexpr Type kOut = Spec::kTypeOut;
  static constexpr int kParts = Kernel::kBlocks / Kernel::kHalves, kPartStride = Kernel::kTileCols / 2;
  static constexpr int kRowsPerLane = ceil_div(Kernel::kTileRows, 32);

  // Inputs stay unconverted, so that nothing waits for a load until its value is used.
  template <int I> struct InputFragment {
    Stored<kTypeOf<Spec, I>> line[max(2 * kParts, kRowsPerLane)];
  };

  Params const& params_;
  ExpertWork const& work_;
  int const first_col_, lane_ = threadIdx.x % 32;  // the warp's first column in the tile
  ForEachInput<Spec, InputFragment> fragments_;

 public:
  // Requests the inputs. They arrive, or reach L2, while the mainloop runs.
  CUTGEN_DEVICE Epilogue(Params const& params, ExpertWork const& work, int warp)
      : params_(params), work_(work), first_col_(16 * warp) {
    static_for<kInputCount<Spec>>([&](auto I) {
      auto& line = static_cast<InputFragment<I>&>(fragments_).line;
      if constexpr (kAxesOf<Spec, I> == Axes::scalar) {
        if (params.inputs[I].data) line[0] = *at<I>(0, 0);
      } else if constexpr (kAxesOf<Spec, I> == Axes::n) {
#pragma unroll
        for (int i = 0; i < 2 * kParts; ++i) line[i] = *at<I>(0, col_of(i / 2, i % 2));
      } else {
        // Each lane loads for some of the tokens. A vector's values are later shuffled to the lanes that need them.
#pragma unroll
        for (int i = 0; i < kRowsPerLane; ++i) {
          if (32 * i + lane_ >= work.rows || !params.inputs[I].data) continue;
          if constexpr (kAxesOf<Spec, I> == Axes::m) line[i] = *at<I>(work.row + 32 * i + lane_, 0);
          for (int part = 0; part < kParts * (kAxesOf<Spec, I> == Axes::mn); ++part) {
            asm volatile("prefetch.global.L2 [%0];" ::"l"(at<I>(work.row + 32 * i + lane_, col_of(part, 0))));
          }
        }
      }
    });
  }

  // `line(token)` is where a token's results go. The lines of each aligned group of eight tokens are contiguous.
  template <class Acc, class Line> CUTGEN_DEVICE void write(Acc const& acc, Line line) const {
    constexpr int kTogether = 4;  // groups of eight tokens between branches, so that their latencies overlap
#pragma unroll
    for (int first = 0; first < Acc::kPerBlock / 4; first += kTogether) {
      if (8 * first >= work_.rows) break;
      Pair<kOut> pairs[kTogether][kParts][2];
#pragma unroll
      for (int i = 0; i < min(kTogether, Acc::kPerBlock / 4 - first) * kParts * 2; ++i) {
        int const j = first + i / (2 * kParts), part = i / 2 % kParts, half = i % 2;
        pairs[j - first][part][half] = to_pair<kOut>(result(acc, j, part, half, 0), result(acc, j, part, half, 1));
      }
#pragma unroll
      for (int i = 0; i < min(kTogether, Acc::kPerBlock / 4 - first) * kParts; ++i) {
        int const j = first + i / kParts, part = i % kParts;
        if (8 * j < work_.rows) put(pairs[j - first][part], line(8 * j), part);
      }
    }
  }

 private:
  template <int I> CUTGEN_DEVICE auto const* at(int row, int col) const {
    return address<kTypeOf<Spec, I>>(params_.inputs[I], row, col, work_.batch);
  }

  // Past the edge, a thread reads the last column instead. What it computes from that is never stored.
  CUTGEN_DEVICE int col_of(int part, int half) const {
    return min(work_.col + first_col_ + part * kPartStride + 8 * half + lane_ / 4, params_.cols - 1);
  }

  // Evaluates the element for token `e` of this thread's two, in the j-th group of eight.
  template <class Acc> CUTGEN_DEVICE float result(Acc const& acc, int j, int part, int half, int e) const {
    int const token = 8 * j + lane_ % 4 * 2 + e;
    float inputs[kInputSlots<Spec>];
    static_for<kInputCount<Spec>>([&](auto I) {
      InputFragment<I> const& loaded = fragments_;
      if constexpr (kAxesOf<Spec, I> == Axes::scalar) {
        inputs[I] = scalar_of(params_.inputs[I], loaded.line[0]);
      } else if constexpr (kAxesOf<Spec, I> == Axes::n) {
        inputs[I] = float(loaded.line[2 * part + half]);
      } else if constexpr (kAxesOf<Spec, I> == Axes::m) {
        inputs[I] = __shfl_sync(kAllLanes, float(loaded.line[j / 4]), token % 32);
      } else {
        Stored<kTypeOf<Spec, I>> value{};
        if (params_.inputs[I].data && token < work_.rows) value = *at<I>(work_.row + token, col_of(part, half));
        inputs[I] = float(value);
      }
    });
    int const i = 4 * j + 2 * half + e, row = work_.row + token, col = col_of(part, half);
    if constexpr (Kernel::kHalves == 2) return evaluate_at<Spec>(row, col, inputs, acc.block[0][i], acc.block[1][i]);
    else return evaluate_at<Spec>(row, col, inputs, acc.block[part][i]);
  }

  // Writes 16 columns of eight tokens, transposed.
  CUTGEN_DEVICE void put(Pair<kOut> const (&pairs)[2], char* lines, int part) const {
    char* const corner = lines + (first_col_ + part * kPartStride) * size_of(kOut);
    if constexpr (size_of(kOut) == 2) {
      auto* const row = reinterpret_cast<cute::uint128_t*>(corner + lane_ % 8 * Kernel::kLineBytes) + lane_ / 8 % 2;
      auto const word = [&](int half) { return reinterpret_cast<uint32_t const&>(pairs[half]); };
      cute::SM90_U16x4_STSM_T::copy(word(0), word(1), *row);
    } else {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        auto* const row = reinterpret_cast<float*>(corner + (lane_ % 4 * 2 + i % 2) * Kernel::kLineBytes);
        row[i / 2 * 8 + lane_ / 4] = i % 2 ? pairs[i / 2].y : pairs[i / 2].x;
      }
    }
  }
};

}  // namespace cutgen::grouped
