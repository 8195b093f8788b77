// A generated epilogue as the single node of a CUTLASS epilogue visitor tree.
//
// CUTLASS's own leaf nodes read scalars before the wait on the previous kernel, and load C even when beta is 0.
// Here vectors go through shared memory, the first M x N input arrives by TMA as C, and any others are read directly.
#pragma once

#include <cutgen/core/convert.cuh>
#include <cutgen/core/pdl.cuh>
#include <cutgen/epilogue/inputs.hpp>
#include <cutlass/epilogue/collective/collective_builder.hpp>

namespace cutgen::gemm {

// Returns the index of the input that CUTLASS loads as C, or -1.
template <class Spec> constexpr int source_input() {
  for (int i = 0; i < kInputCount<Spec>; ++i) {
    if (Spec::kInputs[i].axes == Axes::mn) return i;
  }
  return -1;
}

// Rows and columns here are the kernel's: a swapped kernel's rows run along N.
template <class Spec, class TileShape, bool kSwap> struct EpilogueVisitor {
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

    CUTGEN_DEVICE void begin() {
      if constexpr (kInputCount<Spec> > 0) wait_for_previous_kernel();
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

    template <class Accumulator, int kSize>
    CUTGEN_DEVICE cutlass::Array<float, kSize> visit(cutlass::Array<Accumulator, kSize> const& acc, int fragment,
                                                     int epi_m, int epi_n) {
      cutlass::Array<float, kSize> results;
      auto const subtile = coords(cute::_, cute::_, cute::_, epi_m, epi_n);
#pragma unroll
      for (int e = 0; e < kSize; ++e) {
        auto const at = subtile(fragment * kSize + e);
        int const row = origin.x + cute::get<0>(at), col = origin.y + cute::get<1>(at);
        float inputs[kInputSlots<Spec>];
        static_for<kInputCount<Spec>>([&](auto I) {
          if constexpr (kAxesOf<Spec, I> == Axes::scalar) inputs[I] = scalars[I];
          else if constexpr (kAxesOf<Spec, I> == kRowAxis) inputs[I] = vectors[kVectorStart<I> + row];
          else if constexpr (kAxesOf<Spec, I> == kColAxis) inputs[I] = vectors[kVectorStart<I> + col];
          else if constexpr (I == kSource) inputs[I] = float(source(fragment * kSize + e));
          else if (tile.x + row >= problem.x || tile.y + col >= problem.y) inputs[I] = 0;
          else inputs[I] = load<kTypeOf<Spec, I>>(params.inputs[I], tile.x + row, tile.y + col, batch);
        });
        int const down = tile.x + row, across = tile.y + col;
        results[e] = evaluate_at<Spec>(kSwap ? across : down, kSwap ? down : across, inputs, float(acc[e]));
      }
      return results;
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
template <class Spec, class TileShape, bool kSwap>
struct cutlass::epilogue::fusion::FusionCallbacksTraits<cutgen::gemm::EpilogueVisitor<Spec, TileShape, kSwap>>
    : FusionCallbacksTraits<void> {
  using ElementCompute = float;
};
