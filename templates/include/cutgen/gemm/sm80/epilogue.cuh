// The mma.sync kernel's epilogue. A thread handles runs of `kRun` neighbouring columns, one under another.
#pragma once

#include <cutgen/core/convert.cuh>
#include <cutgen/gemm/sm80/mma.hpp>

namespace cutgen::gemm {

// Elements that move in one access.
template <class Element, int N> struct alignas(N * sizeof(Element)) Packet {
  Element at[N];
};

template <class Kernel> struct AccRun {
  using Four = Packet<typename Kernel::Wide, 4>;
  static constexpr int kFours = Kernel::kRun / 4;

  Four fours[Kernel::kHalves][kFours];

  CUTGEN_DEVICE auto operator()(int half, int i) const { return fours[half][i / 4].at[i % 4]; }

  // Up's accumulators are `gap` after gate's.
  CUTGEN_DEVICE static AccRun read(typename Kernel::Wide const* from, int gap) {
    AccRun run;
#pragma unroll
    for (int i = 0; i < Kernel::kHalves * kFours; ++i) {
      run.fours[i / kFours][i % kFours] = reinterpret_cast<Four const*>(from + i / kFours * gap)[i % kFours];
    }
    return run;
  }

  CUTGEN_DEVICE void write(typename Kernel::Wide* to, int gap) const {
#pragma unroll
    for (int i = 0; i < Kernel::kHalves * kFours; ++i) {
      reinterpret_cast<Four*>(to + i / kFours * gap)[i % kFours] = fours[i / kFours][i % kFours];
    }
  }

  CUTGEN_DEVICE void operator+=(AccRun const& other) {
#pragma unroll
    for (int half = 0; half < Kernel::kHalves; ++half) {
#pragma unroll
      for (int i = 0; i < Kernel::kRun; ++i) fours[half][i / 4].at[i % 4] += other(half, i);
    }
  }
};

// Stores one split's accumulators in the workspace, for cutgen_reduce.
template <class Kernel> struct PartialStore {
  struct Inputs {};

  typename Kernel::Params const& params;
  int col, batch, split;

  CUTGEN_DEVICE auto* address(int row) const {
    int64_t const line = (int64_t(split) * params.batches + batch) * params.rows + row;
    return params.partial + line * Kernel::kHalves * params.partial_pitch + col;
  }

  CUTGEN_DEVICE Inputs read(int) const { return {}; }
  CUTGEN_DEVICE void write(int row, Inputs, AccRun<Kernel> const& acc) const {
    acc.write(address(row), params.partial_pitch);
  }
};

// Evaluates and stores. The planner ensures that rows of the output and the M x N inputs are whole 16-byte vectors.
template <class Kernel> struct Results {
  using Spec = typename Kernel::Spec;
  static constexpr int kRun = Kernel::kRun;

  struct Inputs {
    float of[kRun][kInputSlots<Spec>];
  };

  typename Kernel::Params const& params;
  int col, batch;
  Inputs fixed;  // those that every row shares

  CUTGEN_DEVICE Results(typename Kernel::Params const& params, int col, int batch)
      : params(params), col(col), batch(batch), fixed{} {
    static_for<kInputCount<Spec>>([&](auto I) {
      constexpr Type T = kTypeOf<Spec, I>;
      if constexpr (kAxesOf<Spec, I> == Axes::scalar) {
        spread<I>(fixed, load<T>(params.inputs[I], 0, 0, batch));
      } else if constexpr (kAxesOf<Spec, I> == Axes::n) {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          fixed.of[i][I] = float(*address<T>(params.inputs[I], 0, min(col + i, params.cols - 1), batch));
        }
      }
    });
  }

  template <int I> CUTGEN_DEVICE static void spread(Inputs& inputs, float value) {
#pragma unroll
    for (int i = 0; i < kRun; ++i) inputs.of[i][I] = value;
  }

  template <class Element> CUTGEN_DEVICE Element* run_in(cutgen_tensor const& tensor, int row) const {
    return static_cast<Element*>(tensor.data) + batch * tensor.batch_stride + row * tensor.row_stride + col;
  }

  // A row past the end reads nothing.
  CUTGEN_DEVICE Inputs read(int row) const {
    Inputs inputs = fixed;
    static_for<kInputCount<Spec>>([&](auto I) {
      constexpr Type T = kTypeOf<Spec, I>;
      cutgen_tensor const& tensor = params.inputs[I];
      if constexpr (kAxesOf<Spec, I> == Axes::m) {
        spread<I>(inputs, row < params.rows ? float(*address<T>(tensor, row, 0, batch)) : 0.0f);
      } else if constexpr (kAxesOf<Spec, I> == Axes::mn) {
        constexpr int kWidth = min(kRun, sm80::kChunkBytes / size_of(T));
        using Words = Packet<uint32_t, kWidth * size_of(T) / 4>;
#pragma unroll
        for (int first = 0; first < kRun; first += kWidth) {
          Words words{};
          if (tensor.data && row < params.rows && col + first < params.cols) {
            words = *reinterpret_cast<Words const*>(run_in<Stored<T>>(tensor, row) + first);
          }
          Stored<T> elements[kWidth];
          memcpy(static_cast<void*>(elements), &words, sizeof words);
#pragma unroll
          for (int i = 0; i < kWidth; ++i) inputs.of[first + i][I] = float(elements[i]);
        }
      }
    });
    return inputs;
  }

  CUTGEN_DEVICE void write(int row, Inputs const& inputs, AccRun<Kernel> const& acc) const {
    constexpr Type T = Spec::kTypeOut;
    auto const result = [&](int i) {
      if constexpr (Kernel::kHalves == 2)
        return evaluate_at<Spec>(row, col + i, inputs.of[i], float(acc(0, i)), float(acc(1, i)));
      else return evaluate_at<Spec>(row, col + i, inputs.of[i], float(acc(0, i)));
    };
    uint4 words;
    if constexpr (T == Type::int32) {
      memcpy(&words, &acc.fours[0][0], sizeof words);  // fp32 would round values above 2^24
    } else {
      Pair<T> pairs[kRun / 2];
#pragma unroll
      for (int i = 0; i < kRun / 2; ++i) pairs[i] = to_pair<T>(result(2 * i), result(2 * i + 1));
      memcpy(&words, pairs, sizeof words);
    }
    *reinterpret_cast<uint4*>(run_in<Stored<T>>(params.out, row)) = words;
  }
};

}  // namespace cutgen::gemm
