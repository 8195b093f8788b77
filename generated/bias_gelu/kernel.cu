// A bf16 GEMM for sm_90a, accumulated in fp32 and stored as bf16:
//
//   out = gelu(acc + bias), where acc is a @ b
//
// Made by: cutgen gen --arch sm_90a --dtype bf16 --out-dtype bf16 --accumulate fp32 --layout rcr
//            --epilogue 'gelu(acc + bias)' --input bias:n:bf16 --mainloop cute --tile 128x128x64 --stages 6
//            --cluster 2x1 --schedule pingpong --swap off
// Compile: nvcc -std=c++17 -O3 -DNDEBUG --expt-relaxed-constexpr -fmad=false -prec-div=false -prec-sqrt=false
//            -gencode=arch=compute_90a,code=sm_90a
//          with cutgen's and CUTLASS's headers on the include path; `cutgen doctor` prints both.
#include <cutgen/gemm/sm90/persistent.hpp>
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

  static constexpr std::array<cutgen::Input, 1> kInputs{{
      {"bias", Axes::n, Type::bf16},
  }};

  CUTGEN_FN static float apply(float acc, float in_bias) {
    return op::gelu_16bit(acc + in_bias);
  }
};

// How it is computed.
struct Config {
  static constexpr int kTileM = 128, kTileN = 128, kTileK = 64, kStages = 6;
  static constexpr int kClusterM = 2, kClusterN = 1, kStoreBuffers = 2;
  static constexpr bool kPingpong = true, kSwap = false;
  static constexpr int kNarrowestN = 128, kStagedInput = -1;
  static constexpr Layout kLayoutA = Layout::row_major, kLayoutB = Layout::col_major;
};

using Kernel = cutgen::gemm::Persistent<Spec, Config>;

}  // namespace

#ifdef __CUDACC__
#include <cutgen/gemm/sm90/persistent.cuh>
#include <cutgen/core/copy.cuh>

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)
    cutgen_main(__grid_constant__ Kernel::Params const params) {
  extern __shared__ __align__(1024) char smem[];
  namespace gmma = cute::SM90::GMMA;
  using Instruction = gmma::MMA_64x128x16_F32BF16BF16_SS<gmma::Major::K, gmma::Major::K>;
  cutgen::gemm::PersistentBlock<Kernel, Instruction>::run(params, smem);
}

// Stages the operands that TMA cannot address.
extern "C" __global__ void __launch_bounds__(cutgen::kCopyThreads) cutgen_copy(cutgen::CopyParams const params) {
  cutgen::copy_view(params);
}
#endif

struct cutgen_arguments {
  int64_t m, n, k, batch;
  cutgen_tensor a;        // bf16, M x K, row-major
  cutgen_tensor b;        // bf16, K x N, column-major
  cutgen_tensor out;      // bf16, M x N, row-major
  cutgen_tensor in_bias;  // bf16, N
};

CUTGEN_EXPORT void cutgen_describe(cutgen_info* info) {
  *info = {CUTGEN_ABI_VERSION, Kernel::kThreads, Kernel::kSmemBytes, Kernel::kStages};
}

CUTGEN_EXPORT int cutgen_make_plan(cutgen_arguments const* args, cutgen_launch const* launch,
                                   cutgen_device const* device, cutgen_plan* plan) {
  cutgen::Planner planner(*launch, *device, *plan);
  cutgen::gemm::Call<Spec> call{args->m, args->n, args->k, args->batch, args->a, args->b, args->out, {}};
  call.inputs[0] = args->in_bias;
  cutgen::gemm::plan<Spec, Kernel>(planner, call);
  return planner.finish();
}

// Checksum of the text above: af083580c8a482f4
