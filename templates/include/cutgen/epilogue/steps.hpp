// What follows an epilogue's expression: further matrices, and a list of steps. Plain C++; steps/ has the steps.
//
// A step is written once, against a fragment: what one thread holds of one output matrix, as `kRuns` runs of `kSize`
// values, each run within one row. Every kernel has its own fragment type, because its speed depends on its layout.
//
//   operator()(r, i)                   Value i of run r, which a step may change.
//   row(r), col(r, i)                  Where that value lies in the matrix.
//   has_row(r), valid(r, i)            Whether the row exists, and whether the column does.
//   is_whole()                         Whether every column exists.
//   starts<Span>(i), ends<Span>(i)     Whether value i is this thread's first, or last, in a span of columns.
//   reduce<Span>(value, join)          Joins one value from each thread that shares the span. All of them call it.
//   store_for_span<Span>(to, r, i, x)  Has one of those threads store x as the span's element of an fp32 tensor.
#pragma once

#include <cutgen/core/abi.h>

#include <cutgen/epilogue/inputs.hpp>
#include <cutgen/epilogue/row_steps.hpp>

namespace cutgen {

constexpr int kScaleBlock = 128;  // the elements along each axis that share a block scale

// An fp32 argument of a step.
struct StepTensor {
  char const* name;
  int block = 0;          // it has one value for each `block` columns of a row; with 0, it is one number
  bool is_scale = false;  // whether that number is a positive input; any other tensor is an output
};

// A step derives from this, declares `kTensors`, and has `apply(tensors, fragment)`.
struct Step {
  static constexpr int kOutput = -1;  // the matrix that it sees: `out`, or one of the extras
  static constexpr int kColumns = 1;  // the neighbouring columns that it must see at once

  CUTGEN_FN void begin(cutgen_tensor const*) {}  // before the mainloop, but after the dependency wait
  CUTGEN_FN void end(cutgen_tensor const*) {}    // called by a whole warp, after its last fragment of a tile
};

struct Empty {};
template <class T, int N> using ArrayOrEmpty = std::conditional_t<N == 0, Empty, T[max(N, 1)]>;
template <class Of> constexpr int kTensorCount = int(Of::kTensors.size());

// The steps in the order that they run, with one thread's state of each.
template <class... Each> struct Steps : Each... {
  static constexpr bool kIsEmpty = sizeof...(Each) == 0;
  static constexpr bool kReducesRows = (false || ... || (Each::kColumns > 1));

  static constexpr auto kTensors = [] {
    std::array<StepTensor, (0 + ... + kTensorCount<Each>)> all{};
    int count = 0;
    auto const append = [&](auto const& own) {
      for (StepTensor const& tensor : own) all[count++] = tensor;
    };
    (append(Each::kTensors), ...);
    return all;
  }();
  using Tensors = ArrayOrEmpty<cutgen_tensor, kIsEmpty ? 0 : max(int(kTensors.size()), 1)>;

#ifdef __CUDACC__
  CUTGEN_DEVICE void begin(Tensors const& tensors) {
    for_each(tensors, [](auto& step, cutgen_tensor const* own) { step.begin(own); });
  }

  CUTGEN_DEVICE void end(Tensors const& tensors) {
    for_each(tensors, [](auto& step, cutgen_tensor const* own) { step.end(own); });
  }

  template <int Output, class Fragment> CUTGEN_DEVICE void apply(Tensors const& tensors, Fragment fragment) {
    for_each(tensors, [&](auto& step, cutgen_tensor const* own) {
      if constexpr (std::decay_t<decltype(step)>::kOutput == Output) step.apply(own, fragment);
    });
  }

 private:
  template <class Visit> CUTGEN_DEVICE void for_each(Tensors const& tensors, Visit visit) {
    [[maybe_unused]] int first = 0;
    ((visit(static_cast<Each&>(*this), tensors + first), first += kTensorCount<Each>), ...);
  }
#endif
};

// A further output, from --store. It has an `apply` of its own, and a kernel stores it as it stores `out`.
struct Extra {
  char const* name;
  Type type;
};

// An epilogue derives from this, and replaces what differs.
struct OneOutput {
  static constexpr int kFirstInput = 0;  // among those that the kernel is given
  static constexpr bool kReadsRow = false, kReadsCol = false;
  static constexpr std::array<Extra, 0> kExtras{};
  using Steps = cutgen::Steps<>;
  using RowSteps = cutgen::RowSteps<>;
  static constexpr int kSpan = 8;  // the columns that those see at once
};

template <class Epilogue> constexpr int kExtraCount = int(Epilogue::kExtras.size());
template <class Epilogue> constexpr int kExtraSlots = max(1, kExtraCount<Epilogue>);
template <class Epilogue, int I> constexpr Type kExtraType = Epilogue::kExtras[I].type;

// Whether the epilogue reduces along rows, in which case even a thread past the last column must take part.
template <class Epilogue>
constexpr bool kReducesRows =
    Epilogue::Steps::kReducesRows || !Epilogue::RowSteps::kIsEmpty || has_mean_square<Epilogue>();

}  // namespace cutgen
