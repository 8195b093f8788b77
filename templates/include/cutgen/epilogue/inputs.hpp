// How a kernel sees a generated epilogue: a struct with `kInputs`, and `apply` over the accumulators and those inputs.
#pragma once

#include <cutgen/core/abi.h>

#include <array>
#include <cutgen/core/types.hpp>

namespace cutgen {

enum class Axes { scalar, m, n, mn };

// A gated kernel reads a length-N input twice, once for each half of the weight.
enum class Half { none, gate, up };

struct Input {
  char const* name;
  Axes axes;
  Type type;
  Half half = Half::none;
  int unread_if_zero = -1;      // the scalar input that switches this one off, as beta does c
  bool is_mean_square = false;  // a vector along M that is given as partial sums of squares
  int picked_by = -1;           // the int32 input that says which row of this table each row of the output reads
};

constexpr int kSquaresBlock = 64;  // the columns that each of those partial sums covers

template <class Epilogue> constexpr int kInputCount = int(Epilogue::kInputs.size());
template <class Epilogue> constexpr int kInputSlots = max(1, kInputCount<Epilogue>);  // C++ has no empty arrays
template <class Epilogue, int I> constexpr Axes kAxesOf = Epilogue::kInputs[I].axes;
template <class Epilogue, int I> constexpr Type kTypeOf = Epilogue::kInputs[I].type;

// How many of the first `end` inputs have these axes.
template <class Epilogue> constexpr int count_inputs(Axes axes, int end = kInputCount<Epilogue>) {
  int count = 0;
  for (int i = 0; i < end; ++i) count += Epilogue::kInputs[i].axes == axes;
  return count;
}

template <class Epilogue, int I> constexpr bool kIsMeanSquare = Epilogue::kInputs[I].is_mean_square;
template <class Epilogue, int I> constexpr int kPickedBy = Epilogue::kInputs[I].picked_by;
template <class Epilogue, int I> constexpr bool kMayBeUnread = Epilogue::kInputs[I].unread_if_zero >= 0;

template <class Epilogue> constexpr bool has_mean_square() {
  for (Input const& input : Epilogue::kInputs) {
    if (input.is_mean_square) return true;
  }
  return false;
}

// Holds an `InputFragment<I>` for each input. It cannot be an array, because their types differ.
template <template <int> class InputFragment, class Indices> struct InputFragments;
template <template <int> class InputFragment, int... I>
struct InputFragments<InputFragment, std::integer_sequence<int, I...>> : InputFragment<I>... {};
template <class Epilogue, template <int> class InputFragment>
using ForEachInput = InputFragments<InputFragment, std::make_integer_sequence<int, kInputCount<Epilogue>>>;

// Returns a scalar input: `loaded` if the scalar is in GPU memory, or else the value that came with the arguments.
template <class InputFragment> CUTGEN_FN float scalar_of(cutgen_tensor const& input, InputFragment const& loaded) {
  return input.data ? float(loaded) : input.value;
}

// Returns whether a table has a row. Its `value` is its count of rows, and any other row reads as zeros.
CUTGEN_FN bool has_row(cutgen_tensor const& table, int row) { return uint32_t(row) < uint32_t(table.value); }

template <class Epilogue, int... I, class... Acc>
CUTGEN_FN float apply_to(float const* inputs, std::integer_sequence<int, I...>, Acc... acc) {
  return Epilogue::apply(acc..., inputs[I]...);
}

// `acc` is one accumulator, or gate and up. Put Index<E> before them to get the extra output E instead.
template <class Epilogue, class... Acc> CUTGEN_FN float evaluate(float const* inputs, Acc... acc) {
  return apply_to<Epilogue>(inputs, std::make_integer_sequence<int, kInputCount<Epilogue>>{}, acc...);
}

// The same for the element at (row, col) of the output. An expression that reads either gets both, after `acc`.
template <class Epilogue, class... Acc> CUTGEN_FN float evaluate_at(int row, int col, float const* inputs, Acc... acc) {
  if constexpr (Epilogue::kReadsRow || Epilogue::kReadsCol)
    return evaluate<Epilogue>(inputs, acc..., float(row), float(col));
  else return evaluate<Epilogue>(inputs, acc...);
}

}  // namespace cutgen
