// A generated epilogue as the single node of a CUTLASS epilogue visitor tree.
//
// CUTLASS's own leaf nodes read scalars before the wait on the previous kernel, and load C even when beta is 0.
// Here vectors go through shared memory, the first M x N input arrives by TMA as C, and any others are read directly.
// Extra outputs are written directly too.
#pragma once

#include <cutgen/core/convert.cuh>
#include <cutgen/core/pdl.cuh>
#include <cutgen/epilogue/steps.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>

namespace cutgen::gemm {

// Returns the index of the input that CUTLASS loads as C, or -1.
template <class Spec> constexpr int source_input() {
  for (int i = 0; i < kInputCount<Spec>; ++i) {
    if (Spec::kInputs[i].axes == Axes::mn) return i;
  }
  return -1;
}

// One result, as epilogue/steps.hpp describes a fragment.
struct ElementFragment {
  static constexpr int kRuns = 1, kSize = 1;
  float& value;
  bool exists;

  CUTGEN_DEVICE float& operator()(int, int) const { return value; }
  CUTGEN_DEVICE bool has_row(int) const { return exists; }
  CUTGEN_DEVICE static constexpr bool valid(int, int) { return true; }
  CUTGEN_DEVICE static constexpr bool is_whole() { return true; }
};

// What the visitor hands to CUTLASS. It rounds 8-bit outputs itself, as the cute kernels do, and int32 is not rounded.
template <Type T> struct Visited {
  using Element =
      std::conditional_t<T == Type::e4m3, cutlass::float_e4m3_t,
                         std::conditional_t<T == Type::e5m2, cutlass::float_e5m2_t,
                                            std::conditional_t<T == Type::int8, int8_t,
                                                               std::conditional_t<T == Type::int32, int, float>>>>;
  static constexpr Type kType = std::is_same_v<Element, float> ? Type::fp32 : T;
};

// Rows and columns here are the kernel's: a swapped kernel's rows run along N. With `kOverlaysStages`, the epilogue's
// shared memory is the mainloop's.
template <class Spec, class TileShape, bool kSwap, bool kOverlaysStages = false> struct EpilogueVisitor {
  using Steps = typename Spec::Steps;
  using Result = Visited<Spec::kTypeOut>;
  static constexpr bool kIsRowMajor = (Spec::kLayoutOut == Layout::row_major) != kSwap;
  static constexpr int kTileRows = cute::size<0>(TileShape{}), kTileCols = cute::size<1>(TileShape{});
  static constexpr Axes kRowAxis = kSwap ? Axes::n : Axes::m, kColAxis = kSwap ? Axes::m : Axes::n;
  static constexpr int kSource = source_input<Spec>();

  template <int I>
  static constexpr int kVectorStart =
      count_inputs<Spec>(kRowAxis, I) * kTileRows + count_inputs<Spec>(kColAxis, I) * kTileCols;
  static constexpr int kVectorFloats = kVectorStart<kInputCount<Spec>>;

  struct SharedStorage {
    alignas(16) float vectors[max(kVectorFloats, 1)];
  };

  struct Arguments {
    cutgen_tensor inputs[kInputSlots<Spec>];
    ArrayOrEmpty<cutgen_tensor, kExtraCount<Spec>> extras;
    typename Steps::Tensors steps;
  };
  using Params = Arguments;

  template <class Shape> static Params to_underlying_arguments(Shape const&, Arguments const& args, void*) {
    return args;
  }
  template <class Shape> static size_t get_workspace_size(Shape const&, Arguments const&) { return 0; }

  Params const& params;
  float* vectors;

  CUTGEN_FN EpilogueVisitor(Params const& params, SharedStorage const& storage)
      : params(params), vectors(const_cast<float*>(storage.vectors)) {}

  CUTGEN_DEVICE bool is_C_load_needed() const { return kSource >= 0 && params.inputs[max(kSource, 0)].data; }
  CUTGEN_DEVICE bool is_producer_load_needed() const { return is_C_load_needed(); }

  template <class Args> CUTGEN_DEVICE auto get_producer_load_callbacks(Args const&) {
    return cutlass::epilogue::fusion::EmptyProducerLoadCallbacks{};
  }

  template <class Coords, class Source, int kThreads>
  struct Callbacks : cutlass::epilogue::fusion::EmptyConsumerStoreCallbacks {
    Params const& params;
    float* vectors;
    Coords coords;         // of this thread's elements, relative to its first
    Source const& source;  // this thread's part of the current subtile of C
    int thread, batch;
    int2 problem, tile, origin;  // the problem's size, the tile's corner, and this thread's first element in the tile
    float scalars[kInputSlots<Spec>];
    Steps steps;

    CUTGEN_DEVICE void begin() {
      if constexpr (kOverlaysStages) {  // every warp's wgmmas have read their last stage
        cutlass::arch::NamedBarrier::sync(kThreads, cutlass::arch::ReservedNamedBarriers::EpilogueBarrier);
      }
      if constexpr (kInputCount<Spec> + kExtraCount<Spec> > 0 || !Steps::kIsEmpty) wait_for_previous_kernel();
      if constexpr (!Steps::kIsEmpty) steps.begin(params.steps);
      static_for<kInputCount<Spec>>([&](auto I) {
        constexpr Type T = kTypeOf<Spec, I>;
        if constexpr (kAxesOf<Spec, I> == Axes::scalar) {
          scalars[I] = load<T>(params.inputs[I], 0, 0, batch);
        } else if constexpr (kAxesOf<Spec, I> != Axes::mn) {
          constexpr bool kRows = kAxesOf<Spec, I> == kRowAxis;
          constexpr int kLength = kRows ? kTileRows : kTileCols;
#pragma unroll
          for (int first = 0; first < kLength; first += kThreads) {
            int const i = first + thread;
            int const row = kRows ? min(tile.x + i, problem.x - 1) : 0;
            int const col = kRows ? 0 : min(tile.y + i, problem.y - 1);
            if (i < kLength) vectors[kVectorStart<I> + i] = float(*address<T>(params.inputs[I], row, col, batch));
          }
        }
      });
    }

    // Orders the vectors' stores before their loads. The barriers of a tile's last store order the reverse.
    CUTGEN_DEVICE bool begin_sync_needed() const { return kVectorFloats > 0; }

    CUTGEN_DEVICE void end() {
      if constexpr (!Steps::kIsEmpty) steps.end(params.steps);
    }

    // Accumulators come in pairs of neighbouring columns.
    template <class Accumulator, int kSize>
    CUTGEN_DEVICE auto visit(cutlass::Array<Accumulator, kSize> const& acc, int fragment, int epi_m, int epi_n) {
      alignas(16) cutlass::Array<typename Result::Element, kSize> results;
      auto const subtile = coords(cute::_, cute::_, cute::_, epi_m, epi_n);
#pragma unroll
      for (int first = 0; first < kSize; first += 2) {
        float values[2], extras[kExtraSlots<Spec>][2];
        int2 places[2];
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          int const index = fragment * kSize + first + i;
          int const row = origin.x + cute::get<0>(subtile(index)), col = origin.y + cute::get<1>(subtile(index));
          float inputs[kInputSlots<Spec>];
          read_inputs(inputs, row, col, index);
          int2 const at = places[i] = {tile.x + row, tile.y + col};
          int const m = kSwap ? at.y : at.x, n = kSwap ? at.x : at.y;
          float const sum = as_float(Accumulator(acc[first + i]));
          values[i] = evaluate_at<Spec>(m, n, inputs, sum);
          static_for<kExtraCount<Spec>>([&](auto E) { extras[E][i] = evaluate_at<Spec>(m, n, inputs, E, sum); });
          if constexpr (!Steps::kIsEmpty) steps.template apply<-1>(params.steps, ElementFragment{values[i], has(at)});
        }
        static_for<kExtraCount<Spec>>([&](auto E) { store<kExtraType<Spec, E>>(params.extras[E], places, extras[E]); });
        reinterpret_cast<Pair<Result::kType>*>(&results)[first / 2] = to_pair<Result::kType>(values[0], values[1]);
      }
      return results;
    }

    CUTGEN_DEVICE bool has(int2 at) const { return at.x < problem.x && at.y < problem.y; }

    template <class Accumulator> CUTGEN_DEVICE static float as_float(Accumulator sum) {
      if constexpr (std::is_integral_v<Accumulator>) return value_of<Spec::kTypeOut>(uint32_t(sum));
      else return float(sum);
    }

    // `row` and `col` count from the tile's corner, and `index` is the element's in this thread's subtile.
    CUTGEN_DEVICE void read_inputs(float* inputs, int row, int col, int index) const {
      static_for<kInputCount<Spec>>([&](auto I) {
        if constexpr (kAxesOf<Spec, I> == Axes::scalar) inputs[I] = scalars[I];
        else if constexpr (kAxesOf<Spec, I> == kRowAxis) inputs[I] = vectors[kVectorStart<I> + row];
        else if constexpr (kAxesOf<Spec, I> == kColAxis) inputs[I] = vectors[kVectorStart<I> + col];
        else if constexpr (I == kSource) inputs[I] = float(source(index));
        else if (!has({tile.x + row, tile.y + col})) inputs[I] = 0;
        else inputs[I] = load<kTypeOf<Spec, I>>(params.inputs[I], tile.x + row, tile.y + col, batch);
      });
    }

    // A row-major output is whole vectors, so a pair never straddles its edge.
    template <Type T> CUTGEN_DEVICE void store(cutgen_tensor const& to, int2 const* at, float const* values) const {
      Pair<T> const pair = to_pair<T>(values[0], values[1]);
      Stored<T>* const first = address<T>(to, at[0].x, at[0].y, batch);
      if constexpr (kIsRowMajor) {
        if (has(at[0])) *reinterpret_cast<Pair<T>*>(first) = pair;
      } else {
        if (has(at[0])) *first = pair.x;
        if (has(at[1])) first[to.col_stride] = pair.y;
      }
    }
  };

  template <bool, class Args> CUTGEN_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    using cute::get;
    using Source = std::remove_reference_t<decltype(args.tCrC)>;
    constexpr int kThreads = decltype(cute::size(args.tiled_mma))::value;
    return Callbacks<decltype(args.tCcD), Source, kThreads>{
        {},
        params,
        vectors,
        args.tCcD,
        args.tCrC,
        args.thread_idx,
        int(get<3>(args.tile_coord_mnkl)),
        {get<0>(args.problem_shape_mnkl), get<1>(args.problem_shape_mnkl)},
        {int(get<0>(args.tile_coord_mnkl)) * kTileRows, int(get<1>(args.tile_coord_mnkl)) * kTileCols},
        {get<0>(args.residue_cD) - get<0>(args.residue_tCcD), get<1>(args.residue_cD) - get<1>(args.residue_tCcD)}};
  }
};

}  // namespace cutgen::gemm

// Unless told otherwise, CUTLASS would hold the results in the accumulators' type, which can be fp16.
template <class Spec, class TileShape, bool kSwap, bool kOverlaysStages>
struct cutlass::epilogue::fusion::FusionCallbacksTraits<
    cutgen::gemm::EpilogueVisitor<Spec, TileShape, kSwap, kOverlaysStages>> : FusionCallbacksTraits<void> {
  using ElementCompute = float;
};
