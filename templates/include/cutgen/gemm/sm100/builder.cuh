// What differs from sm90/builder.cuh when CUTLASS's CollectiveBuilder makes a GEMM for sm_100a.
#pragma once

#include <cutgen/gemm/sm90/builder.cuh>

namespace cutgen::gemm {

// Here 128 threads run the epilogue, whatever issues the MMA, and CUTLASS expects results in the output's type.
// `BlockShape` is one block's part of the tile.
template <class Spec, class BlockShape, bool kSwap, class ElementD>
struct BlackwellVisitor : EpilogueVisitor<Spec, BlockShape, kSwap> {
  using Base = EpilogueVisitor<Spec, BlockShape, kSwap>;
  using Base::Base;

  template <class Inner> struct Converting : Inner {
    template <int kSize>
    CUTGEN_DEVICE auto visit(cutlass::Array<float, kSize> const& acc, int fragment, int epi_m, int epi_n) {
      return cutlass::NumericArrayConverter<ElementD, float, kSize>{}(Inner::visit(acc, fragment, epi_m, epi_n));
    }
  };

  template <bool kReferenceSource, class Args> CUTGEN_DEVICE auto get_consumer_store_callbacks(Args const& args) {
    // The base takes the size of the tiled MMA for its count of threads, and reads nothing else of it.
    cute::Int<cutlass::NumThreadsPerWarpGroup> const threads;
    auto const inner = Base::template get_consumer_store_callbacks<kReferenceSource>(
        cutlass::epilogue::fusion::detail::ConsumerStoreArgs{
            args.problem_shape_mnkl, args.tile_shape_mnk, args.tile_coord_mnkl, threads, args.epi_tile, args.tiled_copy,
            args.cD, args.residue_cD, args.tCcD, args.residue_tCcD, args.tCrC, args.thread_idx});
    return Converting<std::remove_const_t<decltype(inner)>>{inner};
  }
};

// The builder's mainloop also carries tensor maps for a cluster shape chosen at run time. Without them, there is room
// in a launch's parameters for the epilogue's inputs.
template <class Mainloop> struct FixedCluster : Mainloop {
  using Whole = typename Mainloop::Params;
  static_assert(cute::is_static_v<typename Mainloop::DispatchPolicy::ClusterShape>);

  struct Params {
    typename Whole::TMA_A a;
    typename Whole::TMA_B b;
  };

  template <class... Args> static Params to_underlying_arguments(Args const&... args) {
    Whole const whole = Mainloop::to_underlying_arguments(args...);
    return {whole.tma_load_a, whole.tma_load_b};
  }

  template <class Cluster>
  CUTGEN_DEVICE FixedCluster(Params const& params, Cluster cluster, uint32_t rank) : Mainloop(Whole{}, cluster, rank) {
    this->observed_tma_load_a_ = &params.a;
    this->observed_tma_load_b_ = &params.b;
  }
};

// The grid has a block for every tile. Those that run take over the tiles of those that have not started.
template <class Spec, class Gemm, bool kSwap> struct Blackwell : Builder<Spec, Gemm, kSwap> {
  using Base = Builder<Spec, Gemm, kSwap>;
  using Base::kClusterM, Base::kClusterN, Base::kSmemBytes, Base::kThreads;

  static void plan(Planner& planner, Operands<Spec> const& operands) {
    cutgen_launch const& launch = planner.launch;
    planner.require(launch.split_k <= 1, "this kernel cannot split K; build it with --mainloop cute");
    auto args = Base::arguments(launch, operands);
    args.scheduler.max_swizzle_size = launch.swizzle;

    encoding_for = &planner;
    typename Gemm::Params const params = Gemm::to_underlying_arguments(args, nullptr);
    dim3 const grid = Gemm::get_grid_shape(params);
    planner.require(grid.y <= kGridLimit, "%u tiles across the raster are too many; use the other --raster", grid.y);
    planner.require(grid.z <= kGridLimit, "on this chip a batch is at most %d; split the call", int(kGridLimit));
    planner.run("cutgen_main", {{grid.x, grid.y, grid.z}, {kThreads}, {kClusterM, kClusterN}, kSmemBytes}, params,
                launch.pdl);
    int64_t const tiles = int64_t(grid.x) * grid.y * grid.z;
    int const resident = planner.resident_clusters(kClusterM * kClusterN) * kClusterM * kClusterN;
    planner.report_work(tiles, min(tiles, int64_t(min(resident, planner.device.sm_count))));
  }
};

}  // namespace cutgen::gemm

template <class Spec, class BlockShape, bool kSwap, class ElementD>
struct cutlass::epilogue::fusion::FusionCallbacksTraits<
    cutgen::gemm::BlackwellVisitor<Spec, BlockShape, kSwap, ElementD>>
    : FusionCallbacksTraits<cutgen::gemm::EpilogueVisitor<Spec, BlockShape, kSwap>> {
  using Operation = FusionOperation;
};
