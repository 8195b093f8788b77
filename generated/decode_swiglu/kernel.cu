// A bf16 GEMM for sm_90a, accumulated in fp32 and stored as bf16:
//
//   out = silu(gate) * up, where gate and up are the two halves of a @ b
//
// Made by: cutgen gen --arch sm_90a --dtype bf16 --out-dtype bf16 --accumulate fp32 --layout rcr
//            --epilogue 'silu(gate) * up' --mainloop cute --tile 64x16x128 --stages 5 --cluster 1x1
//            --schedule cooperative --swap on
// Compile: nvcc -std=c++17 -O3 -DNDEBUG --expt-relaxed-constexpr -fmad=false -prec-div=false -prec-sqrt=false
//            -gencode=arch=compute_90a,code=sm_90a
//          with cutgen's and CUTLASS's headers on the include path; `cutgen doctor` prints both.
#include <cutgen/gemm/sm90/split.hpp>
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
  static constexpr int kTileM = 64, kTileN = 16, kTileK = 128, kStages = 5;
  static constexpr int kBlocksPerSm = 2;
  static constexpr Layout kLayoutA = Layout::row_major, kLayoutB = Layout::col_major;
};

using Kernel = cutgen::gemm::Split<Spec, Config>;

}  // namespace

#ifdef __CUDACC__
#include <cutgen/gemm/sm90/split.cuh>
#include <cutgen/core/copy.cuh>

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)
    cutgen_main(__grid_constant__ Kernel::Params const params) {
  extern __shared__ __align__(1024) char smem[];
  namespace gmma = cute::SM90::GMMA;
  using Instruction = gmma::MMA_64x16x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>;
  cutgen::gemm::SplitBlock<Kernel, Instruction>::run(params, smem);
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
  cutgen_tensor out;  // bf16, M x N/2, row-major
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

// Checksum of the text above: 28bdbf176fceb0f7
