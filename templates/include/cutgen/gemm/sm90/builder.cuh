// Plans the launch of a GEMM made by CUTLASS's CollectiveBuilder. Include it before any CUTLASS header.
#pragma once

#include <cuda.h>

#include <cutgen/gemm/plan.hpp>

// CuTe encodes tensor maps through cudart, prints when that fails, and goes on with a bad map. This sends the call
// to the caller's driver instead, and turns a failure into a refusal.
namespace cutgen::gemm {

static thread_local Planner* encoding_for;

template <class... Args> CUresult encode_for_cute(Args... args) {
  auto const encode = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(encoding_for->device.encode_tensor_map);
  CUresult const result = encode(args...);
  encoding_for->require(result == CUDA_SUCCESS, "the driver refused a tensor map (CUDA error %d)", int(result));
  return CUDA_SUCCESS;
}

}  // namespace cutgen::gemm

#define CUTLASS_ENABLE_DIRECT_CUDA_DRIVER_CALL
#include <cutlass/cuda_host_adapter.hpp>
#undef CUTLASS_CUDA_DRIVER_WRAPPER_CALL
#define CUTLASS_CUDA_DRIVER_WRAPPER_CALL(name) CUTGEN_DRIVER_##name
#define CUTGEN_DRIVER_cuTensorMapEncodeTiled cutgen::gemm::encode_for_cute
#define CUTGEN_DRIVER_cuTensorMapEncodeIm2col cutlass::call_cuTensorMapEncodeIm2col

#include <cutgen/gemm/builder_epilogue.cuh>
#include <cutlass/gemm/collective/collective_builder.hpp>
#include <cutlass/gemm/kernel/gemm_universal.hpp>

namespace cutgen::gemm {

// Without this macro, CUTLASS's kernels would race with their predecessor under a dependent launch.
#ifdef CUTLASS_ENABLE_GDC_FOR_SM90
constexpr bool kWaitsForPreviousKernel = true;
#else
constexpr bool kWaitsForPreviousKernel = false;
#endif

// The builder picks the shared-memory swizzle itself. This rebuilds its mainloop with other layout atoms.
template <class Mainloop, class AtomA, class AtomB>
using WithSmemAtoms = cutlass::gemm::collective::CollectiveMma<
    typename Mainloop::DispatchPolicy, typename Mainloop::TileShape, typename Mainloop::ElementA,
    typename Mainloop::StrideA, typename Mainloop::ElementB, typename Mainloop::StrideB, typename Mainloop::TiledMma,
    typename Mainloop::GmemTiledCopyA, AtomA, void, cute::identity, typename Mainloop::GmemTiledCopyB, AtomB, void,
    cute::identity>;

// A swapped kernel computes the transpose: CUTLASS's A is then our B, and its rows run along N.
template <class Spec, class Gemm, bool kSwap> struct Builder {
  using Mainloop = typename Gemm::CollectiveMainloop;
  using Epilogue = typename Gemm::CollectiveEpilogue;
  using Scheduler = typename Gemm::TileScheduler;
  using Params = typename Gemm::Params;

  // Every CUTLASS operand is (rows, columns, batch), with B as N x K.
  template <class Stride>
  static constexpr Layout kLayoutOf =
      cute::is_constant<1, decltype(cute::get<1>(Stride{}))>::value ? Layout::row_major : Layout::col_major;

  static constexpr Layout kLayoutA =
      kLayoutOf<std::conditional_t<kSwap, typename Gemm::StrideB, typename Gemm::StrideA>>;
  static constexpr Layout kLayoutB =
      transposed(kLayoutOf<std::conditional_t<kSwap, typename Gemm::StrideA, typename Gemm::StrideB>>);
  static constexpr Layout kLayoutOut = Spec::kLayoutOut;
  static constexpr bool kAlignedOutput = true;
  static constexpr int kTileRows = cute::size<kSwap ? 1 : 0>(typename Gemm::TileShape{});
  static constexpr int kTileCols = cute::size<kSwap ? 0 : 1>(typename Gemm::TileShape{});
  static constexpr int kClusterM = cute::size<0>(typename Gemm::ClusterShape{});
  static constexpr int kClusterN = cute::size<1>(typename Gemm::ClusterShape{});
  static constexpr int kThreads = Gemm::MaxThreadsPerBlock, kMinBlocks = 1;
  static constexpr int kSmemBytes = Gemm::SharedStorageSize;
  static constexpr int kStages = Mainloop::DispatchPolicy::Stages;
  static constexpr bool kPersistent =
      !std::is_base_of_v<cutlass::gemm::KernelTmaWarpSpecialized, typename Mainloop::DispatchPolicy::Schedule>;
  static constexpr bool kStreamK = std::is_same_v<typename Gemm::TileSchedulerTag, cutlass::gemm::StreamKScheduler>;

  static_assert(kSmemBytes <= cutlass::gemm::collective::detail::sm90_smem_capacity_bytes,
                "the stages do not fit in shared memory");
  static_assert(kClusterM * kClusterN <= CUTGEN_MAX_CLUSTER, "a cluster this large does not launch");

  static View as_kernel_sees(View const& view) { return kSwap ? view.transposed() : view; }

  template <class Element, class Stride> static void bind(View const& view, Element*& pointer, Stride& stride) {
    pointer = reinterpret_cast<Element*>(view.data);
    cute::get<kLayoutOf<Stride> == Layout::row_major ? 0 : 1>(stride) = view.pitch(kLayoutOf<Stride>);
    cute::get<2>(stride) = view.batch_stride;
  }

  // Returns the problem's size, the operands, the epilogue's inputs and the raster order, as CUTLASS takes them.
  static typename Gemm::Arguments arguments(cutgen_launch const& launch, Operands<Spec> const& operands) {
    View const first = kSwap ? operands.b[0].transposed() : operands.a;
    View const second = kSwap ? operands.a : operands.b[0].transposed();
    typename Gemm::Arguments args{};
    args.problem_shape = {int(first.rows), int(second.rows), int(first.cols), int(first.batch)};
    bind(first, args.mainloop.ptr_A, args.mainloop.dA);
    bind(second, args.mainloop.ptr_B, args.mainloop.dB);
    if constexpr (Spec::Format::kBlockScalesA || Spec::Format::kBlockScalesB) {
      View const of_a = Spec::Format::kBlockScalesA ? operands.a_scale : View{};
      View const of_b = Spec::Format::kBlockScalesB ? operands.b_scale.transposed() : View{};
      Mainloop::bind(kSwap ? of_b : of_a, first, args.mainloop.ptr_SFA, args.mainloop.layout_SFA);
      Mainloop::bind(kSwap ? of_a : of_b, second, args.mainloop.ptr_SFB, args.mainloop.layout_SFB);
    }
    bind_epilogue(operands, args.epilogue);

    using Raster = decltype(args.scheduler.raster_order);
    bool const along_rows = (launch.raster == CUTGEN_RASTER_M) != kSwap;
    if (launch.raster != CUTGEN_RASTER_AUTO) args.scheduler.raster_order = along_rows ? Raster::AlongM : Raster::AlongN;
    return args;
  }

  static void bind_epilogue(Operands<Spec> const& operands, typename Epilogue::Arguments& args) {
    View const out = as_kernel_sees(operands.out);
    bind(out, args.ptr_D, args.dD);
    for (int i = 0; i < kInputCount<Spec>; ++i) {
      args.thread.inputs[i] = as_kernel_sees(operands.inputs[i]).tensor(operands.values[i]);
    }
    static_for<kExtraCount<Spec>>([&](auto i) { args.thread.extras[i] = as_kernel_sees(operands.extras[i]).tensor(); });
    bind_steps(operands, args.thread.steps);
    if constexpr (constexpr int kSource = source_input<Spec>(); kSource >= 0) {
      View source = as_kernel_sees(operands.inputs[kSource]);
      if (!source.data) {
        // C is never loaded, but its tensor map must still be valid.
        source.data = out.data;
        source.row_stride = source.col_stride = round_up(out.pitch(kLayoutOf<typename Gemm::StrideD>), kTmaAlignment);
        source.batch_stride = 0;
      }
      bind(source, args.ptr_C, args.dC);
    }
  }

  // The scheduler's workspace has partial accumulators for each split tile, then barriers that must start at zero.
  template <class Schedule> static void reserve_for_stream_k(Planner& planner, Schedule& schedule) {
    uint64_t const tiles = schedule.divmod_splits_.divisor > 1 ? schedule.units_per_problem_ : schedule.sk_tiles_;
    if (!tiles) return;
    size_t const acc = Schedule::get_reduction_workspace_size(tiles, {kTileRows, kTileCols, 1},
                                                              cute::sizeof_bits_v<typename Gemm::ElementAccumulator>);
    size_t const barriers = Schedule::get_barrier_workspace_size(tiles, Gemm::NumFixupBarriers,
                                                                 cute::sizeof_bits_v<typename Scheduler::BarrierType>);
    char* const workspace = planner.reserve(acc + barriers);
    planner.clear(workspace + acc, barriers);
    schedule.reduction_workspace_ = workspace;
  }

  static void plan(Planner& planner, Operands<Spec> const& operands) {
    cutgen_launch const& launch = planner.launch;
    planner.require(kStreamK || launch.split_k <= 1, "this kernel cannot split K; build it with --schedule stream-k");
    planner.require(!launch.pdl || kWaitsForPreviousKernel, "this kernel cannot be launched with PDL");
    auto args = arguments(launch, operands);

    // Stream-K blocks wait for one another, so the grid must never exceed what is resident.
    int const clusters =
        min(planner.resident_clusters(kClusterM * kClusterN), planner.device.sm_count / (kClusterM * kClusterN));
    args.hw_info.max_active_clusters = clusters;
    args.hw_info.sm_count = planner.device.sm_count;

    View const out = as_kernel_sees(operands.out);
    int64_t const down = ceil_div(out.rows, kSwap ? kTileCols : kTileRows);
    int64_t const across = ceil_div(out.cols, kSwap ? kTileRows : kTileCols);
    args.scheduler.max_swizzle_size = launch.swizzle ? launch.swizzle : widest_free_swizzle(down, across);

    if constexpr (kStreamK) {
      using Mode = decltype(args.scheduler.decomposition_mode);
      int const splits = args.scheduler.splits = max(launch.split_k, 1);
      args.scheduler.decomposition_mode = !launch.split_k ? Mode::StreamK
                                          : splits > 1    ? Mode::SplitK
                                                          : Mode::DataParallel;
    }
    encoding_for = &planner;
    Params params = Gemm::to_underlying_arguments(args, nullptr);
    if constexpr (kStreamK) reserve_for_stream_k(planner, params.scheduler);
    dim3 const grid = Gemm::get_grid_shape(params);
    planner.require(max(grid.y, grid.z) <= kGridLimit,
                    "this schedule takes at most %d tiles across, or matrices in a batch; use --schedule pingpong",
                    int(kGridLimit));
    planner.run("cutgen_main", {{grid.x, grid.y, grid.z}, {kThreads}, {kClusterM, kClusterN}, kSmemBytes}, params,
                launch.pdl);
    int64_t const tiles = down * across * out.batch, blocks = int64_t(grid.x) * grid.y * grid.z;
    int64_t const resident = planner.resident_clusters(kClusterM * kClusterN) * kClusterM * kClusterN;
    planner.report_work(kStreamK && !launch.split_k ? round_up(tiles, blocks) : tiles * max(launch.split_k, 1),
                        kPersistent ? blocks : min(blocks, resident));
  }

  // CUTLASS pads the grid of tiles to a multiple of the swizzle and computes the padding too.
  static int widest_free_swizzle(int64_t down, int64_t across) {
    auto const padded = [&](int width) {
      return round_up(down, width * kClusterM) * round_up(across, width * kClusterN);
    };
    int width = 8;
    while (width > 1 && padded(width) > padded(1) * 1.02) width /= 2;
    return width;
  }

  CUTGEN_DEVICE static void run(Params const& params, char* smem) { Gemm{}(params, smem); }
};

}  // namespace cutgen::gemm
