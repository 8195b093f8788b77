// A bf16 GEMM for sm_90a, accumulated in fp32 and stored as bf16:
//
//   out = acc, where acc is a @ b
//
// Made by: cutgen gen --arch sm_90a --dtype bf16 --out-dtype bf16 --accumulate fp32 --layout rcr --epilogue acc
//            --mainloop builder --tile 128x256x64 --stages 4 --cluster 2x1 --schedule cooperative --swap off
// Compile: nvcc -std=c++17 -O3 -DNDEBUG --expt-relaxed-constexpr -fmad=false -prec-div=false -prec-sqrt=false
//            -gencode=arch=compute_90a,code=sm_90a
//          with cutgen's and CUTLASS's headers on the include path; `cutgen doctor` prints both.
#define CUTLASS_ENABLE_GDC_FOR_SM90
#include <cutgen/gemm/sm90/builder.cuh>
#include <cutgen/formats/dense.hpp>
#include <cutgen/epilogue/ops.hpp>

namespace {

using cutgen::Axes, cutgen::Half, cutgen::Layout, cutgen::Type;
namespace op = cutgen::op;

// What is computed.
struct Spec : cutgen::gemm::PlainSpec {
  static constexpr Type kTypeA = Type::bf16, kTypeB = Type::bf16, kTypeOut = Type::bf16;
  static constexpr Layout kLayoutA = Layout::row_major, kLayoutB = Layout::col_major;
  static constexpr Layout kLayoutOut = Layout::row_major;
  static constexpr auto kGating = cutgen::gemm::Gating::none;
  static constexpr bool kBatchInvariant = false;
  using Format = cutgen::format::Dense;

  static constexpr std::array<cutgen::Input, 0> kInputs{};

  CUTGEN_FN static float apply(float acc) {
    return acc;
  }
};

// How it is computed.
constexpr bool kSwap = false;
using TileShape = cute::Shape<cute::Int<128>, cute::Int<256>, cute::Int<64>>;
using ClusterShape = cute::Shape<cute::Int<2>, cute::Int<1>, cute::Int<1>>;
using ElementA = cutlass::bfloat16_t;
using ElementB = cutlass::bfloat16_t;
using ElementC = void;
using ElementD = cutlass::bfloat16_t;
using LayoutA = cutlass::layout::RowMajor;
using LayoutB = cutlass::layout::ColumnMajor;
using LayoutD = cutlass::layout::RowMajor;
using ElementAccumulator = float;
constexpr int kAlignment = 16;  // in elements; the planner stages anything that TMA cannot address
using EpilogueTile = cute::Shape<cute::Int<128>, cute::Int<64>>;

using Epilogue = cutlass::epilogue::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp, TileShape, ClusterShape,
    EpilogueTile, ElementAccumulator, float,
    ElementC, LayoutD, kAlignment, ElementD, LayoutD, kAlignment,
    cutlass::epilogue::TmaWarpSpecializedCooperative,
    cutgen::gemm::EpilogueVisitor<Spec, TileShape, kSwap>>::CollectiveOp;

using Mainloop = cutlass::gemm::collective::CollectiveBuilder<
    cutlass::arch::Sm90, cutlass::arch::OpClassTensorOp,
    ElementA, LayoutA, kAlignment, ElementB, LayoutB, kAlignment,
    ElementAccumulator, TileShape, ClusterShape,
    cutlass::gemm::collective::StageCount<4>,
    cutlass::gemm::KernelTmaWarpSpecializedCooperative>::CollectiveOp;

using Gemm = cutlass::gemm::kernel::GemmUniversal<cute::Shape<int, int, int, int>, Mainloop, Epilogue,
                                                  cutlass::gemm::PersistentScheduler>;
using Kernel = cutgen::gemm::Builder<Spec, Gemm, kSwap>;

}  // namespace

#ifdef __CUDACC__
#include <cutgen/core/copy.cuh>

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)
    cutgen_main(__grid_constant__ Kernel::Params const params) {
  extern __shared__ __align__(1024) char smem[];
  Kernel::run(params, smem);
}

// Stages the operands that TMA cannot address.
extern "C" __global__ void __launch_bounds__(cutgen::kCopyThreads) cutgen_copy(cutgen::CopyParams const params) {
  cutgen::copy_view(params);
}
#endif

struct cutgen_arguments {
  int64_t m, n, k, batch;
  cutgen_tensor a;    // bf16, M x K, row-major
  cutgen_tensor b;    // bf16, K x N, column-major
  cutgen_tensor out;  // bf16, M x N, row-major
};

CUTGEN_EXPORT void cutgen_describe(cutgen_info* info) {
  *info = {CUTGEN_ABI_VERSION, Kernel::kThreads, Kernel::kSmemBytes, Kernel::kStages};
}

CUTGEN_EXPORT int cutgen_make_plan(cutgen_arguments const* args, cutgen_launch const* launch,
                                   cutgen_device const* device, cutgen_plan* plan) {
  cutgen::Planner planner(*launch, *device, *plan);
  cutgen::gemm::Call<Spec> call{args->m, args->n, args->k, args->batch, args->a, args->b, args->out, {}};
  cutgen::gemm::plan<Spec, Kernel>(planner, call);
  return planner.finish();
}

// Checksum of the text above: ce5e0298d7c0d7d7
