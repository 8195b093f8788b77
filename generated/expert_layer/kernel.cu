// An expert layer for sm_90a with bf16 weights, stored as bf16:
//
//   out = the sum over a token's experts of topk_weights * (hidden @ b_down), with hidden = silu(gate) * up, where gate and up are the two halves of a @ b
//
// Made by: cutgen gen --family grouped --arch sm_90a --dtype bf16 --out-dtype bf16 --accumulate fp32 --layout rcr
//            --epilogue 'silu(gate) * up' --mainloop cute --tile 256x64x64 --stages 5 --cluster 1x1
//            --schedule cooperative --swap on --routing layer
// Compile: nvcc -std=c++17 -O3 -DNDEBUG --expt-relaxed-constexpr -fmad=false -prec-div=false -prec-sqrt=false
//            -gencode=arch=compute_90a,code=sm_90a
//          with cutgen's and CUTLASS's headers on the include path; `cutgen doctor` prints both.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cutgen/grouped/layer.hpp>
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
  static constexpr auto kGating = cutgen::gemm::Gating::halves;
  static constexpr bool kBatchInvariant = false;
  using Format = cutgen::format::Dense;

  static constexpr std::array<cutgen::Input, 0> kInputs{};

  CUTGEN_FN static float apply(float gate, float up) {
    return op::silu(gate) * up;
  }
};

// How it is computed.
struct Config {
  static constexpr int kTileM = 256, kTileN = 64, kTileK = 64, kStages = 5;
  static constexpr int kClusterN = 1, kBlocksPerSm = 1, kSmemBudget = 232448;
  static constexpr Layout kLayoutB = Layout::col_major;
  static constexpr auto kScaleA = cutgen::Scaling::none;
  static constexpr bool kScalesApart = false;
};

// The second product's epilogue.
struct DownSpec : Spec {
  static constexpr auto kGating = cutgen::gemm::Gating::none;
  static constexpr bool kReadsCol = false;

  static constexpr std::array<cutgen::Input, 0> kInputs{};

  CUTGEN_FN static float apply(float acc) {
    return acc;
  }
};

using Layer = cutgen::grouped::Layer<Spec, DownSpec, Config, /*Given=*/Type::bf16, /*Hidden=*/Type::bf16,
                                     /*Id=*/Type::int32, /*Maps=*/false>;
using Kernel = Layer::Up;

}  // namespace

#ifdef __CUDACC__
#include <cutgen/grouped/product.cuh>
#include <cutgen/grouped/routing.cuh>

namespace gmma = cute::SM90::GMMA;
using Instructions = cutgen::sm90::Widths<
    gmma::MMA_64x8x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>,
    gmma::MMA_64x16x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>,
    gmma::MMA_64x32x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>,
    gmma::MMA_64x48x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>,
    gmma::MMA_64x64x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>>;

#include <cutgen/core/copy.cuh>

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)
    cutgen_main(__grid_constant__ Kernel::Params const params) {
  extern __shared__ __align__(1024) char smem[];
  cutgen::grouped::ProductBlock<Kernel, Instructions>::run(params, smem);
}

// Stages the operands that TMA cannot address.
extern "C" __global__ void __launch_bounds__(cutgen::kCopyThreads) cutgen_copy(cutgen::CopyParams const params) {
  cutgen::copy_view(params);
}

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)
    cutgen_down(__grid_constant__ Layer::Down::Params const params) {
  extern __shared__ __align__(1024) char smem[];
  cutgen::grouped::ProductBlock<Layer::Down, Instructions>::run(params, smem);
}

extern "C" __global__ void __launch_bounds__(cutgen::grouped::kSortThreads)
    cutgen_sort(__grid_constant__ cutgen::grouped::SortParams const params) {
  cutgen::grouped::sort_choices<int32_t>(params);
}

extern "C" __global__ void __launch_bounds__(cutgen::grouped::kRowThreads)
    cutgen_combine(__grid_constant__ cutgen::grouped::CombineParams const params) {
  cutgen::grouped::combine_rows<Type::bf16>(params);
}
#endif

struct cutgen_arguments {
  int64_t m, n, k, experts, top_k;
  cutgen_tensor a;             // bf16, M x K, row-major
  cutgen_tensor b;             // bf16, EXPERTS x K x N, column-major
  cutgen_tensor b_down;        // bf16, EXPERTS x N/2 x K, column-major
  cutgen_tensor topk_ids;      // int32, M x TOP_K, row-major
  cutgen_tensor topk_weights;  // fp32, M x TOP_K, row-major
  cutgen_tensor out;           // bf16, M x K, row-major
};

CUTGEN_EXPORT void cutgen_describe(cutgen_info* info) {
  *info = {CUTGEN_ABI_VERSION, Kernel::kThreads, Kernel::kSmemBytes, Kernel::kStages};
}

CUTGEN_EXPORT int cutgen_make_plan(cutgen_arguments const* args, cutgen_launch const* launch,
                                   cutgen_device const* device, cutgen_plan* plan) {
  cutgen::Planner planner(*launch, *device, *plan);
  cutgen::grouped::Call<Spec> call{};
  call.m = args->m;
  call.n = args->n;
  call.k = args->k;
  call.experts = args->experts;
  call.top_k = args->top_k;
  call.a = args->a;
  call.topk_ids = args->topk_ids;
  call.topk_weights = args->topk_weights;
  call.out = args->out;
  call.first.arrays[0] = args->b;
  call.down.arrays[0] = args->b_down;
  Layer::plan(planner, call);
  return planner.finish();
}

// Checksum of the text above: 2ed1809aaa955a05
