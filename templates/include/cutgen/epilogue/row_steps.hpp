// The steps that see many columns of a row at once, and may take them out of `out`. Plain C++; steps/ has the steps,
// and row_fragment.cuh what they see. They follow the expression and any norm, in a GEMM or in the norm kernel.
#pragma once

#include <cutgen/core/arguments.hpp>
#include <cutgen/core/divisor.hpp>

namespace cutgen {

constexpr int kWidestWholeRow = 8192;  // a block of the norm kernel has 1024 threads, each with 8 columns

// Checks the steps' arguments for one call, and collects what its planner must know of them.
class RowBinder {
 public:
  Planner& planner;
  int64_t const m, n, batch;
  int const span;        // the columns in one fragment
  int64_t unstored = 0;  // the last columns of a row, which a step takes and `out` lacks
  Written written;

  RowBinder(Planner& planner, int64_t m, int64_t n, int64_t batch, int span)
      : planner(planner), m(m), n(n), batch(batch), span(span) {}

  cutgen_tensor output(char const* name, View const& view) {
    return (is_empty(view) ? view : written.add(planner, name, view)).tensor();
  }

  cutgen_tensor input(char const* name, View const& view) {
    if (!is_empty(view)) names_[count_] = name, reads_[count_++] = view;
    return view.tensor();
  }

  // Returns a view of `cols` values for each row.
  View for_each_row(cutgen_tensor const& tensor, Type type, int64_t cols = 1) const {
    return View::of(tensor, type, m, cols, batch);
  }

  // Binds an fp32 scalar. `is_sound` and `rule` are about one that is passed by value.
  cutgen_tensor scalar(char const* name, cutgen_tensor const& tensor, bool is_sound = true, char const* rule = "") {
    if (tensor.data) return input(name, View::of(tensor, Type::fp32, 1, 1, 1));
    planner.require(is_sound, "%s must %s, got %g", name, rule, tensor.value);
    return tensor;
  }

  // Returns a view whose rows the kernel moves in vectors of up to `elements`.
  View in_vectors(char const* name, View const& view, int elements) {
    planner.require(
        is_empty(view) || ((view.inner > 1 || view.has_layout(Layout::row_major)) && view.is_aligned_to(elements)),
        "%s's rows must be contiguous and aligned to %d bytes; pass a contiguous copy", name,
        min(elements * size_of(view.type), 16));
    return view;
  }

  // Call it once `outputs` has every output of the call.
  void check_inputs(Written const& outputs) const {
    for (int i = 0; i < count_; ++i) outputs.check_input(planner, names_[i], reads_[i]);
  }

 private:
  char const* names_[12];
  View reads_[12];
  int count_ = 0;

  bool is_empty(View const& view) const { return !m || !n || !batch || !view.rows || !view.cols || !view.batch; }
};

// The row that a thread works on. Past the last one it works on the last again, and must store nothing.
struct RowPlace {
  int line;  // counts the rows of the whole batch
  int row, batch;
  bool exists;
};

// A step derives from this. It has `Params`, `bind(binder, arguments)`, which returns them, and a `State<Fragment>`.
// A kernel calls a State's functions in the order below, each as early as it can, and the last two for each span.
struct RowStep {
  static constexpr int kHeadDim = 0;              // if it works on heads, each of which is then one span
  static constexpr bool kNeedsWholeRows = false;  // otherwise a span may be of any width
  static constexpr bool kKeepsOut = true;         // whether any of the row goes on to `out`

  struct Stateless {
    template <class... Any> CUTGEN_FN void begin(Any const&...) {}      // loads the row's indices
    template <class... Any> CUTGEN_FN void read_row(Any const&...) {}   // loads what they point to
    template <class... Any> CUTGEN_FN void read_span(Any const&...) {}  // loads what runs along the columns
    // apply(params, place, fragment)
  };

  template <class Params> static void plan_after(Planner&, Params const&, int64_t /*lines*/) {}  // a further launch
};

template <class... Each> struct RowSteps {
  static constexpr bool kIsEmpty = sizeof...(Each) == 0;
  static constexpr int kHeadDim = (0 | ... | Each::kHeadDim);  // they all have the same
  static constexpr bool kNeedsWholeRows = (false || ... || Each::kNeedsWholeRows);
  static constexpr bool kSpansWholeRows = kNeedsWholeRows && !kHeadDim;
  static constexpr bool kKeepsOut = (true && ... && Each::kKeepsOut);

  struct Bound : Each::Params... {
    Divisor rows;
    int lines, stored_cols;
    cutgen_tensor handed_on;  // if it has data, a GEMM leaves its values there, since a row is wider than its span
  };
  struct Unbound {};
  using Params = std::conditional_t<kIsEmpty, Unbound, Bound>;

  // `Arguments` is the generated cutgen_arguments, from which each step takes its own by name.
  template <class Arguments> static Params bind(RowBinder& binder, Arguments const& arguments) {
    if constexpr (!kIsEmpty) {
      constexpr int kLimit = 1 << 30;  // leaves 32 bits room for tiles that overhang, and for padded heads
      binder.planner.require_sizes(kLimit, binder.n);
      binder.planner.require(double(binder.m) * binder.batch < kLimit,
                             "there are too many rows for one launch; split the call");
      if (binder.planner.ok())
        return {Each::bind(binder, arguments)..., Divisor(uint32_t(binder.m)), int(binder.m * binder.batch),
                int(binder.n - binder.unstored)};
    }
    return {};
  }

  static void plan_after(Planner& planner, Params const& params) {
    (Each::plan_after(planner, params, params.lines), ...);
  }

  // One thread's state of every step, for one row.
  template <class Fragment> struct State : Each::template State<Fragment>... {
    RowPlace place;

    CUTGEN_FN void begin(Params const& params, int line, bool exists) {
      line = min(line, params.lines - 1);
      int const batch = uint32_t(line) / params.rows;
      place = {line, line - batch * int(params.rows.value), batch, exists};
      (own<Each>().begin(params, place), ...);
    }

    // `fragment` is the leftmost that this thread will apply the steps to. Its values are not read.
    CUTGEN_FN void read_row(Params const& params, Fragment const& fragment) {
      (own<Each>().read_row(params, place, fragment), ...);
    }

    CUTGEN_FN void read_span(Params const& params, Fragment const& fragment) {
      (own<Each>().read_span(params, place, fragment), ...);
    }

    CUTGEN_FN void apply(Params const& params, Fragment& fragment) {
      // Where the heads of a whole row are summed, the threads past its end must reach the block's barriers too.
      if (!(kNeedsWholeRows && kHeadDim) && fragment.cols <= 0) return;
      if constexpr (kNeedsWholeRows) {
        if (params.handed_on.data) return fragment.hand_on(params.handed_on, place);
      }
      (own<Each>().apply(params, place, fragment), ...);
    }

   private:
    template <class Step> CUTGEN_FN auto& own() { return static_cast<typename Step::template State<Fragment>&>(*this); }
  };
};

}  // namespace cutgen
