// The small-M kernel's epilogue: adds the blocks' partial accumulators in rank order, evaluates and stores.
#pragma once

#include <cutgen/epilogue/row_fragment.cuh>
#include <cutgen/gemm/sm90/split.hpp>

namespace cutgen::gemm {

// A thread keeps to four neighbouring columns, a quad, and walks down its rank's share of the tokens.
// Few warps run this, and nothing hides its latency, so addresses are computed once and loads are batched.
template <class Kernel> class SplitEpilogue {
  using Spec = typename Kernel::Spec;
  using Params = typename Kernel::Params;
  template <Type T>
  using Quad = std::conditional_t<size_of(T) == 1, uint32_t, std::conditional_t<size_of(T) == 2, uint2, uint4>>;

  static constexpr Type kOut = Spec::kTypeOut;
  static constexpr bool kIntegerAcc = Spec::kTypeA == Type::int8;  // the floats then carry integer bits
  static constexpr int kParts = kHalves<Spec>, kQuads = Kernel::kOutCols / 4;
  static constexpr int kLines = 128 * Kernel::kGroups / kQuads;  // rows in one pass of the block
  static constexpr int kPasses = ceil_div(Kernel::kTileRows, kLines);

  static constexpr bool kHasRowSteps = !Spec::RowSteps::kIsEmpty;
  using Span = RowFragment<Spec::kSpan / 4, 4, 1>;
  using RowState = typename Spec::RowSteps::template State<Span>;

  // Returns the registers that the inputs take: those loaded for each pass, or those loaded once.
  static constexpr int input_registers(bool each_pass) {
    int count = 0;
    for (Input const& input : Spec::kInputs) {
      if (each_pass) count += input.axes == Axes::mn ? size_of(input.type) : input.axes == Axes::m;
      else count += input.axes == Axes::n ? 4 : input.axes == Axes::scalar;
    }
    return count;
  }
  static constexpr int kPassRegisters = input_registers(true) + kHasRowSteps * int(sizeof(RowState)) / 4;
  static constexpr int kLaneRegisters = 512;  // in each of an SM's four partitions, whose warps divide them
  static constexpr int kRegisters = min(kLaneRegisters / ceil_div(Kernel::kThreads / 32 * Kernel::kMinBlocks, 4), 255);
  static constexpr int kMaxLoadedPasses = max((kRegisters >= 128 ? 32 : 16) / max(kPassRegisters, 1), 1);  // in passes

  // The accumulators of `kBatch` passes are read together, and the inputs of `kLoadedPasses`.
  static constexpr int kBatch = min(min(kExtraCount<Spec> ? 2 : 4 / kParts, kMaxLoadedPasses), kPasses);
  static constexpr int kLoadedPasses =
      kPassRegisters ? min(kMaxLoadedPasses / kBatch, ceil_div(kPasses, kBatch)) * kBatch : kBatch;
  static constexpr int kRanksAtOnce = 8 / (kBatch * kParts);

  // Inputs stay unconverted, so that nothing waits for a load until its value is used.
  template <int I> struct InputFragment {
    Stored<kTypeOf<Spec, I>> line[max(kLoadedPasses, 4)];  // a scalar or a vector
    Quad<kTypeOf<Spec, I>> quads[kLoadedPasses];           // a matrix
  };

  Params const& params_;
  int const tile_row_, batch_;
  int col_, columns_;  // the quad's first column, and how many columns exist from there on
  int row_, end_;      // this thread's current row in the tile, and the end of its rank's rows
  typename Spec::Steps steps_;
  ArrayOrEmpty<RowState, kLoadedPasses * kHasRowSteps> row_steps_{};
  ForEachInput<Spec, InputFragment> fragments_{};

 public:
  // Whether the inputs fit beside the accumulators, so that they can arrive while the mainloop runs.
  static constexpr int kAccumulators = Kernel::kTileRows * Kernel::kTileCols / (128 * Kernel::kGroups);
  static constexpr int kMainloopRegisters = 44;  // all that the mainloop needs besides its accumulators
  static constexpr bool kReadsEarly =
      kAccumulators + kLoadedPasses * kPassRegisters + input_registers(false) + kMainloopRegisters <= kRegisters;

  CUTGEN_DEVICE SplitEpilogue(Params const& params, int row, int col, int batch, int rank)
      : params_(params),
        tile_row_(row),
        batch_(batch),
        col_(col + threadIdx.x % kQuads * 4),
        columns_(params.cols - col_) {
    int const tokens = min(Kernel::kTileRows, params.rows - row);
    int const share = (ceil_div(tokens, kLines) + params.splits.value - 1) / params.splits * kLines;
    row_ = rank * share + threadIdx.x / kQuads;
    end_ = columns_ > 0 || kReducesRows<Spec> ? min(tokens, (rank + 1) * share) : 0;
    if (kReducesRows<Spec> && columns_ <= 0) col_ = 0;  // it joins the reductions, but stores nothing
  }

  // Requests the inputs of the first rows. The previous kernel must have ended.
  CUTGEN_DEVICE void read_inputs() {
    steps_.begin(params_.step_tensors);
    static_for<kInputCount<Spec>>([&](auto I) {
      constexpr int kCount = kAxesOf<Spec, I> == Axes::n ? 4 : kAxesOf<Spec, I> == Axes::scalar;
      cutgen_tensor const& input = params_.inputs[I];
#pragma unroll
      for (int e = 0; e < kCount; ++e) {
        int const col = kCount == 1 ? 0 : min(col_ + e, params_.cols - 1);
        if (input.data)
          static_cast<InputFragment<I>&>(fragments_).line[e] = *address<kTypeOf<Spec, I>>(input, 0, col, batch_);
      }
    });
    read_rows();
    __syncwarp();
  }

  // `partial` has this block's accumulators, as [token][weight row]. Every block must have written its own.
  CUTGEN_DEVICE void finish(float const* partial) {
    for (; row_ < end_; row_ += kLoadedPasses * kLines, read_rows()) {
      float const* const acc = partial + row_ * Kernel::kAccPitch + threadIdx.x % kQuads * 4;
      static_for<kLoadedPasses / kBatch>([&](auto batch) {
        constexpr int kFirst = decltype(batch)::value * kBatch;
        if (has(kFirst)) finish_batch<kFirst>(acc);
      });
    }
    steps_.end(params_.step_tensors);
  }

 private:
  CUTGEN_DEVICE bool has(int pass) const { return pass * kLines < end_ - row_; }

  CUTGEN_DEVICE int row_of(int pass) const { return tile_row_ + row_ + pass * kLines; }

  CUTGEN_DEVICE Span span() const {
    int const cols = columns_ + threadIdx.x * 4 % Spec::kSpan;
    return {params_.cols - cols, cols};
  }

  CUTGEN_DEVICE void read_rows() {
    static_for<kLoadedPasses * kHasRowSteps>([&](auto pass) {
      if (!has(pass)) return;
      row_steps_[pass].begin(params_.row_steps, batch_ * params_.rows + row_of(pass), true);
      row_steps_[pass].read_span(params_.row_steps, span());
    });
    static_for<kInputCount<Spec>>([&](auto I) {
      constexpr Type kType = kTypeOf<Spec, I>;
      if constexpr (kIsMeanSquare<Spec, I>) {
#pragma unroll
        for (int pass = 0; pass < kLoadedPasses; ++pass) {
          if (has(pass))
            static_cast<InputFragment<I>&>(fragments_).line[pass] =
                mean_square(params_.inputs[I], row_of(pass), batch_);
        }
      } else if constexpr (kAxesOf<Spec, I> == Axes::m || kAxesOf<Spec, I> == Axes::mn) {
        cutgen_tensor const& input = params_.inputs[I];
        InputFragment<I>& loaded = fragments_;
        if (!input.data || !has(0)) return;
        Stored<kType> const* at =
            address<kType>(input, tile_row_ + row_, kAxesOf<Spec, I> == Axes::m ? 0 : col_, batch_);
        int64_t const down = kLines * input.row_stride;
        // Returns whether a pass loads its quad. For a table, it first moves `at` to the row that the id picks.
        auto const seek = [&](int pass) {
          if constexpr (kPickedBy<Spec, I> >= 0) {
            int const row = static_cast<InputFragment<kPickedBy<Spec, I>>&>(fragments_).line[pass];
            at = address<kType>(input, row, col_, batch_), loaded.quads[pass] = {};
            if (!has_row(input, row)) return false;
          }
          return has(pass);
        };
        if constexpr (kAxesOf<Spec, I> == Axes::m) {
#pragma unroll
          for (int pass = 0; pass < kLoadedPasses; ++pass, at += down) {
            if (has(pass)) loaded.line[pass] = *at;
          }
        } else if (params_.vector_loads) {
#pragma unroll
          for (int pass = 0; pass < kLoadedPasses; ++pass, at += down) {
            if (seek(pass)) loaded.quads[pass] = *reinterpret_cast<Quad<kType> const*>(at);
          }
        } else {
          int const last = params_.cols - 1 - col_;
#pragma unroll
          for (int pass = 0; pass < kLoadedPasses; ++pass, at += down) {
            if (!has(pass)) break;
            if (!seek(pass)) continue;
            alignas(Quad<kType>) Stored<kType> elements[4];
#pragma unroll
            for (int e = 0; e < 4; ++e) elements[e] = at[min(e, last) * input.col_stride];
            std::memcpy(&loaded.quads[pass], elements, sizeof elements);
          }
        }
      }
    });
    static_for<kLoadedPasses * kHasRowSteps>([&](auto pass) {
      if (has(pass)) row_steps_[pass].read_row(params_.row_steps, span());
    });
  }

  // Reads one block's accumulators for a batch of passes, or zeros if the block is not `present`.
  template <int kFirst>
  CUTGEN_DEVICE void read_partials(float const* from, bool present, float4 (&into)[kBatch][kParts]) const {
#pragma unroll
    for (int i = 0; i < kBatch * kParts; ++i) {
      int const pass = kFirst + i / kParts;
      float const* const at = from + pass * kLines * Kernel::kAccPitch + i % kParts * Kernel::kOutCols;
      into[i / kParts][i % kParts] = present && has(pass) ? *reinterpret_cast<float4 const*>(at) : float4{};
    }
  }

  CUTGEN_DEVICE static void add(float& sum, float part) {
    sum = kIntegerAcc ? __uint_as_float(__float_as_uint(sum) + __float_as_uint(part)) : sum + part;
  }

  template <int kFirst> CUTGEN_DEVICE void add_up(float const* own, float4 (&acc)[kBatch][kParts]) const {
    int const splits = params_.splits.value;
    read_partials<kFirst>(own, splits == 1, acc);
    if (splits == 1) return;
#pragma unroll 1
    for (int first = 0; first < splits; first += kRanksAtOnce) {
      float4 parts[kRanksAtOnce][kBatch][kParts];
#pragma unroll
      for (int r = 0; r < kRanksAtOnce; ++r) {
        bool const present = first + r < splits;
        void* const remote = __cluster_map_shared_rank(own, present ? first + r : 0);
        read_partials<kFirst>(static_cast<float const*>(remote), present, parts[r]);
      }
#pragma unroll
      for (int i = 0; i < kRanksAtOnce * kBatch * kParts; ++i) {
        float4 const part = parts[i / (kBatch * kParts)][i / kParts % kBatch][i % kParts];
        float4& sum = acc[i / kParts % kBatch][i % kParts];
        add(sum.x, part.x), add(sum.y, part.y), add(sum.z, part.z), add(sum.w, part.w);
      }
    }
  }

  // Evaluates one element of the extra output `X`, or of the main output if X is -1.
  template <int X> CUTGEN_DEVICE float result(int pass, int e, float4 const (&acc)[kParts]) const {
    float inputs[kInputSlots<Spec>];
    static_for<kInputCount<Spec>>([&](auto I) {
      InputFragment<I> const& loaded = fragments_;
      if constexpr (kAxesOf<Spec, I> == Axes::scalar) {
        inputs[I] = scalar_of(params_.inputs[I], loaded.line[0]);
      } else if constexpr (kAxesOf<Spec, I> == Axes::mn) {
        Stored<kTypeOf<Spec, I>> elements[4];
        std::memcpy(elements, &loaded.quads[pass], sizeof elements);
        inputs[I] = float(elements[e]);
      } else {
        inputs[I] = float(loaded.line[kAxesOf<Spec, I> == Axes::m ? pass : e]);
      }
    });
    auto const sum = [&](int part) {
      float4 const quad = acc[part];
      float const loaded = e == 0 ? quad.x : e == 1 ? quad.y : e == 2 ? quad.z : quad.w;
      return kIntegerAcc ? value_of<kOut>(__float_as_uint(loaded)) : loaded;
    };
    auto const apply = [&](auto... terms) {
      if constexpr (X < 0) return evaluate_at<Spec>(row_of(pass), col_ + e, inputs, terms...);
      else return evaluate_at<Spec>(row_of(pass), col_ + e, inputs, Index<X>{}, terms...);
    };
    if constexpr (kParts == 2) return apply(sum(0), sum(1));
    else return apply(sum(0));
  }

  template <int kFirst> CUTGEN_DEVICE void finish_batch(float const* own) {
    float4 acc[kBatch][kParts];
    add_up<kFirst>(own, acc);
    static_for<1 + kExtraCount<Spec>>([&](auto index) {
      constexpr int X = decltype(index)::value - 1;
      float values[kBatch][4];
#pragma unroll
      for (int i = 0; i < 4 * kBatch; ++i) values[i / 4][i % 4] = result<X>(kFirst + i / 4, i % 4, acc[i / 4]);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (has(kFirst + i)) steps_.template apply<X>(params_.step_tensors, Fragment{*this, kFirst + i, values[i]});
      }
      if constexpr (X >= 0) store<kExtraType<Spec, X>, kFirst>(params_.extras[X], values);
      else if (apply_row_steps<kFirst>(values)) store<kOut, kFirst>(params_.out, values);
    });
  }

  // Returns whether this thread's columns go on to `out`.
  template <int kFirst> CUTGEN_DEVICE bool apply_row_steps(float (&values)[kBatch][4]) {
    if constexpr (kHasRowSteps) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        Span own = span();
        std::memcpy(own.values, values[i], sizeof own.values);
        if (has(kFirst + i)) row_steps_[kFirst + i].apply(params_.row_steps, own);
        std::memcpy(values[i], own.values, sizeof own.values);
      }
      return Spec::RowSteps::kKeepsOut && col_ < params_.row_steps.stored_cols;
    }
    return true;
  }

  // One pass's quad, as epilogue/steps.hpp describes it. Neighbouring lanes hold the rest of a span.
  struct Fragment {
    static constexpr int kRuns = 1, kSize = 4;
    SplitEpilogue const& tile;
    int pass;
    float (&values)[4];

    CUTGEN_DEVICE float& operator()(int, int i) const { return values[i]; }
    CUTGEN_DEVICE int row(int) const { return tile.row_of(pass); }
    CUTGEN_DEVICE int col(int, int i) const { return tile.col_ + i; }
    CUTGEN_DEVICE static constexpr bool has_row(int) { return true; }
    CUTGEN_DEVICE bool valid(int, int i) const { return i < tile.columns_; }
    CUTGEN_DEVICE static constexpr bool is_whole() { return false; }  // four tests cost less than a branch
    template <int Span> CUTGEN_DEVICE static constexpr bool starts(int i) { return i == 0; }
    template <int Span> CUTGEN_DEVICE static constexpr bool ends(int i) { return i == kSize - 1; }

    template <int Span, class Join> CUTGEN_DEVICE float reduce(float value, Join join) const {
      return reduce_lanes<Span / kSize>(value, join);
    }

    template <int Span> CUTGEN_DEVICE void store_for_span(cutgen_tensor const& tensor, int r, int, float value) const {
      if (valid(r, 0) && col(r, 0) % Span == 0)
        *address<Type::fp32>(tensor, row(r), col(r, 0) / Span, tile.batch_) = value;
    }
  };

  template <Type T, int kFirst>
  CUTGEN_DEVICE void store(cutgen_tensor const& tensor, float const (&values)[kBatch][4]) const {
    if (kReducesRows<Spec> && columns_ <= 0) return;
    Pair<T> results[kBatch][2];
#pragma unroll
    for (int i = 0; i < 2 * kBatch; ++i)
      results[i / 2][i % 2] = to_pair<T>(values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
    int64_t const down = kLines * tensor.row_stride;
    Stored<T>* out = address<T>(tensor, row_of(0), col_, batch_) + kFirst * down;
    if (params_.vector_stores) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i, out += down) {
        Quad<T> quad;
        std::memcpy(&quad, results[i], sizeof quad);
        if (has(kFirst + i)) __stwb(reinterpret_cast<Quad<T>*>(out), quad);  // an assignment gets split in two
      }
      return;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i, out += down) {
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        Pair<T> const pair = results[i][e / 2];
        if (has(kFirst + i) && e < columns_) out[e * tensor.col_stride] = e % 2 ? pair.y : pair.x;
      }
    }
  }
};

}  // namespace cutgen::gemm
