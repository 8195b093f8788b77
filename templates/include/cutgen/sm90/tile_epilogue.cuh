// Applies a generated epilogue to one warp's accumulators, in wgmma's own register layout.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cutgen/epilogue/row_fragment.cuh>
#include <cutgen/sm90/staged_input.cuh>
#include <cutgen/sm90/tile_store.cuh>

namespace cutgen::sm90 {

// The warp holds 16 rows of each of `Blocks` blocks, 64 rows apart, and `Cols` columns of the output.
// With two `Halves`, the accumulators are twice as wide: all of gate, then all of up.
// `Output` has the tensor maps `chunk` and `tail`, the size `rows` by `cols`, and the epilogue's `inputs`.
// Its `width()` is `Cols`, or fewer where the planner narrowed the tile.
// For an epilogue with steps or extra outputs, it also has `steps`, `row_steps`, and maps of the `extras`.
// If `Transposed`, the matrix inputs are contiguous down the columns. One of them may be `Staged` in shared memory.
template <class Spec, class Output, int Blocks, int Cols, int Halves, bool Transposed, class Staged>
class TileEpilogue {
  static constexpr Type kOut = Spec::kTypeOut;
  static constexpr int kChunkCols = WarpStore<kOut, 1>::kChunkCols;
  static constexpr int kChunks = ceil_div(Cols, kChunkCols);
  static constexpr int kSlots = kInputSlots<Spec>;
  static constexpr bool kHasSteps = !Spec::Steps::kIsEmpty, kHasRowSteps = !Spec::RowSteps::kIsEmpty;
  using Span = RowFragment<4, 2, Spec::kSpan / 8, true>;
  using RowState = typename Spec::RowSteps::template State<Span>;
  template <int I> static constexpr bool kIsDirect = kAxesOf<Spec, I> == Axes::mn && I != Staged::kInput;
  static constexpr int kDirectMatrices = count_inputs<Spec>(Axes::mn) - (Staged::kInput >= 0);

  // Each input's values, unconverted, so that nothing waits for a load until the value is used.
  template <int I> struct InputFragment {
    Stored<kTypeOf<Spec, I>> line[max(2 * Blocks, ceil_div(Cols, 32))];  // a scalar or a vector
    Pair<kTypeOf<Spec, I>> chunk[2][kChunkCols / 8][2];                  // this chunk and the next of a matrix
  };

  // The next chunk of a matrix is requested before this one is used, where there are registers for both.
  static constexpr int kRegisterBudget = 192, kAccRegisters = Blocks * Cols * Halves / 2;
  static constexpr bool kLoadAhead =
      kAccRegisters + max(kChunkCols, 64) * (kDirectMatrices + kExtraCount<Spec>) <= kRegisterBudget;

  Output const& output_;
  Staged const& staged_;
  int const row_, col_, batch_, lane_;
  ForEachInput<Spec, InputFragment> fragments_;
  typename Spec::Steps steps_;
  ArrayOrEmpty<RowState, 2 * Blocks * kHasRowSteps> row_steps_;

 public:
  // Requests the scalars and vectors. They arrive while the mainloop runs.
  CUTGEN_DEVICE TileEpilogue(Output const& output, Staged const& staged, int row, int col, int batch)
      : output_(output), staged_(staged), row_(row), col_(col), batch_(batch), lane_(threadIdx.x % 32) {
    if constexpr (kHasSteps) steps_.begin(output.steps);
    static_for<2 * Blocks * kHasRowSteps>([&](auto i) {
      int const own = row + i / 2 * 64 + i % 2 * 8 + lane_ / 4;
      row_steps_[i].begin(output.row_steps, batch * output.rows + own, own < output.rows);
    });
    static_for<kInputCount<Spec>>([&](auto index) {
      constexpr int I = decltype(index)::value;
      auto& line = static_cast<InputFragment<I>&>(fragments_).line;
      auto const read = [&](int r, int c) { return *address<kTypeOf<Spec, I>>(input<I>(), r, c, batch); };
      if constexpr (kAxesOf<Spec, I> == Axes::scalar) {
        if (input<I>().data) line[0] = read(0, 0);
      } else if constexpr (kIsMeanSquare<Spec, I>) {
#pragma unroll
        for (int i = 0; i < 2 * Blocks; ++i) line[i] = mean_square(input<I>(), row_of(i / 2, i % 2), batch);
      } else if constexpr (kAxesOf<Spec, I> == Axes::m) {
#pragma unroll
        for (int i = 0; i < 2 * Blocks; ++i) line[i] = read(row_of(i / 2, i % 2), 0);
      } else if constexpr (kAxesOf<Spec, I> == Axes::n) {
        // Each lane loads a part of the vector, and `gather` shuffles it to the lanes that need it.
#pragma unroll
        for (int i = 0; i < ceil_div(Cols, 32); ++i) line[i] = read(0, min(col + 32 * i + lane_, output.cols - 1));
      }
    });
  }

  // Prefetches the other M x N inputs into L2. Call it shortly before the mainloop ends.
  CUTGEN_DEVICE void prefetch() const {
    static_for<kInputCount<Spec>>([&](auto I) {
      if constexpr (kIsDirect<I> && Transposed) {
        if (!input<I>().data) return;
#pragma unroll 1
        for (int col = col_ + lane_; col < min(col_ + Cols, output_.cols); col += 32) {
          for (int row = row_; row < min(row_ + 64 * Blocks, output_.rows); row += 64) {
            asm volatile("prefetch.global.L2 [%0];" ::"l"(address<kTypeOf<Spec, I>>(input<I>(), row, col, batch_)));
          }
        }
      } else if constexpr (kIsDirect<I> && kPickedBy<Spec, I> < 0) {
        int const row = row_ + lane_ / 16 * 64 + lane_ % 16;
        int const bytes = min(Cols, output_.cols - col_) * size_of(kTypeOf<Spec, I>);
        for (int r = row; r < min(row_ + 64 * Blocks, output_.rows) && bytes > 0 && input<I>().data; r += 128) {
          asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(
                           address<kTypeOf<Spec, I>>(input<I>(), r, col_, batch_)),
                       "r"(bytes));
        }
      }
    });
  }

  // An epilogue subtile is one chunk of one block. `Results` holds finished subtiles until they are stored.
  static constexpr int kSubtiles = Blocks * kChunks;

  struct Results {
    Pair<kOut> pairs[kSubtiles][kChunkCols / 8][2];
    int row, col, batch;

    template <int kSubtile, class Store> CUTGEN_DEVICE void send(Output const& output, Store& store) const {
      constexpr int kFirst = kSubtile % kChunks * kChunkCols, kCols = min(kChunkCols, Cols - kFirst);
      if (kFirst >= output.width() || !output.stores(col + kFirst)) return;
      store.template send<kCols / 8>(pairs[kSubtile],
                                     kFirst + kChunkCols <= output.width() ? output.chunk : output.tail,
                                     row + kSubtile / kChunks * 64, col + kFirst, batch);
    }
  };

  // Subtiles must be computed in order. `store` is needed only for the extras, which are stored at once.
  template <int kSubtile, class Acc, class Store = Empty>
  CUTGEN_DEVICE void compute(Acc const& acc, Results& results, Store&& store = {}) {
    if constexpr (kSubtile == 0) results.row = row_, results.col = col_, results.batch = batch_;
    if constexpr (!kHasRowSteps) {
      Chunk values;
      evaluate_chunk<kSubtile>(acc, values, store);
      if constexpr (kHasSteps) {
        steps_.template apply<-1>(output_.steps, Fragment<kSubtile>{*this, values});
        if constexpr (kSubtile + 1 == kSubtiles) steps_.end(output_.steps);
      }
      round<kOut, kGroupsIn<kSubtile>>(values, results.pairs[kSubtile]);
    } else if constexpr (kSubtile % kChunks == 0) {
      compute_block<kSubtile / kChunks>(acc, results, store);
    }
  }

  // Replaces `compute` before a norm: it leaves the epilogue's values in `kept`, for the norm to finish.
  template <int kSubtile, class Acc, class Kept, class Store>
  CUTGEN_DEVICE void keep(Acc const& acc, Kept& kept, Store& store) {
    Chunk values;
    evaluate_chunk<kSubtile>(acc, values, store);
#pragma unroll
    for (int i = 0; i < 4 * kGroupsIn<kSubtile>; ++i) {
      kept.block[kSubtile / kChunks][kSubtile % kChunks * kChunkCols / 2 + i] = values[i / 4][i % 4];
    }
  }

 private:
  template <int I> CUTGEN_DEVICE cutgen_tensor const& input() const { return output_.inputs[Spec::kFirstInput + I]; }

  using Chunk = float[kChunkCols / 8][4];  // this thread's four elements of each group of 8 columns
  template <int kSubtile> static constexpr int kGroupsIn = min(kChunkCols, Cols - kSubtile % kChunks * kChunkCols) / 8;

  template <Type T, int Groups> CUTGEN_DEVICE static void round(float const (*values)[4], Pair<T> (*pairs)[2]) {
#pragma unroll
    for (int i = 0; i < 2 * Groups; ++i)
      pairs[i / 2][i % 2] = to_pair<T>(values[i / 2][i % 2 * 2], values[i / 2][i % 2 * 2 + 1]);
  }

  // Row steps see more than a chunk, so a block's subtiles are computed together. The two rows take turns, which halves
  // the registers for what the steps load. Loading it before or during the mainloop measured slower.
  template <int kBlock, class Acc, class Store>
  CUTGEN_DEVICE void compute_block(Acc const& acc, Results& results, Store& store) {
    Chunk chunks[kChunks];
    static_for<kChunks>([&](auto c) { evaluate_chunk<kBlock * kChunks + c>(acc, chunks[c], store); });
    static_for<2>([&](auto r) {
      RowState& steps = row_steps_[2 * kBlock + r];
#pragma unroll
      for (int first = 0; first < Cols; first += Span::kSpan) {
        Span span{col_ + first, output_.cols - col_ - first};
        if (first == 0) steps.read_row(output_.row_steps, span);
        steps.read_span(output_.row_steps, span);
#pragma unroll
        for (int i = 0; i < Span::kSize; ++i) {
          int const col = first + i / 2 * 8;
          span.values[i] = chunks[col / kChunkCols][col % kChunkCols / 8][2 * r + i % 2];
        }
        steps.apply(output_.row_steps, span);
#pragma unroll
        for (int i = 0; i < Span::kSize; i += 2) {
          int const col = first + i / 2 * 8;
          results.pairs[kBlock * kChunks + col / kChunkCols][col % kChunkCols / 8][r] =
              to_pair<kOut>(span.values[i], span.values[i + 1]);
        }
      }
    });
  }

  template <int kSubtile, class Acc, class Store>
  CUTGEN_DEVICE void evaluate_chunk(Acc const& acc, Chunk& values, Store& store) {
    if constexpr (kSubtile == 0 && kLoadAhead) load_matrices<0>();
    load_matrices<kSubtile + kLoadAhead>();
    Chunk extras[kExtraSlots<Spec>];
#pragma unroll
    for (int j = 0; j < kGroupsIn<kSubtile>; ++j) {
      float inputs[4][kSlots];
      gather<kSubtile>(inputs, j);
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        Fragment<kSubtile> const place{*this, values};
        int const down = place.row(e / 2), across = place.col(e / 2, 2 * j + e % 2);
        int const row = Transposed ? across : down, col = Transposed ? down : across;
        auto const apply = [&](auto... terms) {
          values[j][e] = evaluate_at<Spec>(row, col, inputs[e], terms...);
          static_for<kExtraCount<Spec>>(
              [&](auto x) { extras[x][j][e] = evaluate_at<Spec>(row, col, inputs[e], x, terms...); });
        };
        auto const* const value = &acc.block[kSubtile / kChunks][kSubtile % kChunks * kChunkCols / 2 + 4 * j + e];
        if constexpr (Halves == 2) apply(value_of<kOut>(value[0]), value_of<kOut>(value[Cols / 2]));
        else apply(value_of<kOut>(value[0]));
      }
    }
    static_for<kExtraCount<Spec>>([&](auto x) {
      if constexpr (kHasSteps) steps_.template apply<x>(output_.steps, Fragment<kSubtile>{*this, extras[x]});
      send_extra<kSubtile, x>(extras[x], store);
    });
  }

  template <int kSubtile, int X, class Store> CUTGEN_DEVICE void send_extra(Chunk const& values, Store& store) const {
    constexpr Type kType = kExtraType<Spec, X>;
    constexpr int kGroups = extra_box_cols(kType, kOut, Cols) / 8;
#pragma unroll
    for (int j = 0; j < kGroupsIn<kSubtile>; j += kGroups) {
      Pair<kType> pairs[kGroups][2];
      round<kType, kGroups>(values + j, pairs);
      store.template send<kGroups, kType>(pairs, output_.extras[X], row_ + kSubtile / kChunks * 64,
                                          col_ + kSubtile % kChunks * kChunkCols + 8 * j, batch_);
    }
  }

  // A chunk as epilogue/steps.hpp describes it. Four lanes share each of its two rows, two columns in every eight.
  template <int kSubtile> struct Fragment {
    static constexpr int kRuns = 2, kSize = 2 * kGroupsIn<kSubtile>, kFirst = kSubtile % kChunks * kChunkCols;
    TileEpilogue const& tile;
    Chunk& values;

    CUTGEN_DEVICE float& operator()(int r, int i) const { return values[i / 2][2 * r + i % 2]; }
    CUTGEN_DEVICE int row(int r) const { return tile.row_ + kSubtile / kChunks * 64 + 8 * r + tile.lane_ / 4; }
    CUTGEN_DEVICE int col(int, int i) const { return tile.col_ + tile.lane_ % 4 * 2 + offset(i); }
    CUTGEN_DEVICE bool has_row(int r) const { return row(r) < tile.output_.rows; }
    CUTGEN_DEVICE bool valid(int, int i) const {
      return offset(i) < tile.output_.cols - tile.col_ - tile.lane_ % 4 * 2;
    }
    CUTGEN_DEVICE bool is_whole() const { return tile.col_ + kFirst + 4 * kSize <= tile.output_.cols; }
    CUTGEN_DEVICE static constexpr int offset(int i) { return kFirst + i / 2 * 8 + i % 2; }
    template <int Span> CUTGEN_DEVICE static constexpr bool starts(int i) { return offset(i) % Span == 0; }
    template <int Span> CUTGEN_DEVICE static constexpr bool ends(int i) { return offset(i) % Span == Span - 7; }

    template <int Span, class Join> CUTGEN_DEVICE float reduce(float value, Join join) const {
      return reduce_lanes<4>(value, join);
    }

    template <int Span>
    CUTGEN_DEVICE void store_for_span(cutgen_tensor const& tensor, int r, int i, float value) const {
      int const first = tile.col_ + offset(i) / Span * Span;
      if (tile.lane_ % 4 == r && has_row(r) && first < tile.output_.cols)
        *address<Type::fp32>(tensor, row(r), first / Span, tile.batch_) = value;
    }
  };

  // Past the edge, a thread reads the last row or column instead. TMA drops what it computes from them.
  CUTGEN_DEVICE int row_of(int block, int half) const {
    return min(row_ + 64 * block + 8 * half + lane_ / 4, output_.rows - 1);
  }

  template <int kSubtile> CUTGEN_DEVICE void load_matrices() {
    static_for<kInputCount<Spec>>([&](auto index) {
      constexpr int I = decltype(index)::value, kFirst = kSubtile % kChunks * kChunkCols;
      if constexpr (kIsDirect<I> && kSubtile < kSubtiles && Transposed) {
        load_transposed<kSubtile, I>();
      } else if constexpr (kIsDirect<I> && kSubtile < kSubtiles) {
        using Two = Pair<kTypeOf<Spec, I>>;
        cutgen_tensor const& matrix = input<I>();
        int const col = col_ + kFirst + lane_ % 4 * 2;
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          int row = row_of(kSubtile / kChunks, half);
          bool exists = matrix.data;
          if constexpr (kPickedBy<Spec, I> >= 0) {
            row = static_cast<InputFragment<kPickedBy<Spec, I>>&>(fragments_).line[kSubtile / kChunks * 2 + half];
            exists = has_row(matrix, row);
          }
          auto const* line = reinterpret_cast<Two const*>(address<kTypeOf<Spec, I>>(matrix, row, 0, batch_) + col);
#pragma unroll
          for (int j = 0; j < min(kChunkCols, Cols - kFirst) / 8; ++j) {
            bool const present = exists && col + 8 * j < output_.cols;
            static_cast<InputFragment<I>&>(fragments_).chunk[kSubtile % 2][j][half] = present ? line[4 * j] : Two{};
          }
        }
      }
    });
  }

  // A thread loads two neighbours in memory, which lie in successive rows. `gather` transposes each 8 x 8 of them.
  template <int kSubtile, int I> CUTGEN_DEVICE void load_transposed() {
    using Two = Pair<kTypeOf<Spec, I>>;
    constexpr int kFirst = kSubtile % kChunks * kChunkCols;
    cutgen_tensor const& matrix = input<I>();
    int const row = row_ + kSubtile / kChunks * 64 + lane_ % 4 * 2, col = col_ + kFirst + lane_ / 4;
    auto const* line = address<kTypeOf<Spec, I>>(matrix, 0, col, batch_) + row;
#pragma unroll
    for (int j = 0; j < min(kChunkCols, Cols - kFirst) / 8; ++j, line += 8 * matrix.col_stride) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        bool const present = matrix.data && col + 8 * j < output_.cols && row + 8 * half < output_.rows;
        static_cast<InputFragment<I>&>(fragments_).chunk[kSubtile % 2][j][half] =
            present ? reinterpret_cast<Two const*>(line)[4 * half] : Two{};
      }
    }
  }

  // Transposes an 8 x 8 matrix in which a lane holds row lane / 4, and columns 2 * (lane % 4) and the next.
  template <class Two> CUTGEN_DEVICE Two transpose(Two pair) const {
    if constexpr (sizeof pair == 4) {
      uint32_t& word = reinterpret_cast<uint32_t&>(pair);
      cute::SM75_U32x1_MOVM_T::copy(word, word);
      return pair;
    } else {
      auto const element = [&](int e) {
        int const holder = (lane_ % 4 * 2 + e) * 4 + lane_ / 8;
        auto const even = __shfl_sync(kAllLanes, pair.x, holder), odd = __shfl_sync(kAllLanes, pair.y, holder);
        return lane_ / 4 % 2 ? odd : even;
      };
      return {element(0), element(1)};
    }
  }

  // Collects the inputs of this thread's four elements in one group of 8 columns.
  template <int kSubtile> CUTGEN_DEVICE void gather(float (&inputs)[4][kSlots], int group) const {
    static_for<kInputCount<Spec>>([&](auto I) {
      InputFragment<I> const& loaded = fragments_;
      [[maybe_unused]] uint32_t staged[2];
      if constexpr (I == Staged::kInput) {
        staged_.read(kSubtile / kChunks, kSubtile % kChunks * kChunkCols + 8 * group, staged[0], staged[1]);
        if (kMayBeUnread<Spec, I> && !input<I>().data) staged[0] = staged[1] = 0;
      }
#pragma unroll
      for (int e = 0; e < 4; ++e) {
        if constexpr (kAxesOf<Spec, I> == Axes::scalar) {
          inputs[e][I] = scalar_of(input<I>(), loaded.line[0]);
        } else if constexpr (kAxesOf<Spec, I> == Axes::m) {
          inputs[e][I] = float(loaded.line[kSubtile / kChunks * 2 + e / 2]);
        } else if constexpr (kAxesOf<Spec, I> == Axes::n) {
          int const first = kSubtile % kChunks * kChunkCols + 8 * group, holder = first % 32 + lane_ % 4 * 2 + e % 2;
          inputs[e][I] = e < 2 ? __shfl_sync(kAllLanes, float(loaded.line[first / 32]), holder) : inputs[e % 2][I];
        } else if (e % 2 == 0) {
          auto pair = loaded.chunk[kSubtile % 2][group][e / 2];
          if constexpr (I == Staged::kInput) pair = reinterpret_cast<decltype(pair) const&>(staged[e / 2]);
          else if constexpr (Transposed) pair = transpose(pair);
          inputs[e][I] = float(pair.x), inputs[e + 1][I] = float(pair.y);
        }
      }
    });
  }
};

}  // namespace cutgen::sm90
