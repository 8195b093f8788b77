// RMSNorm for sm_90a, from bf16 to e4m3, with row scales:
//
//   out = rms_norm(residual_out, eps) * norm_weight / out_scale, where residual_out = x + residual
//
// Made by: cutgen gen --family norm --arch sm_90a --dtype bf16 --out-dtype e4m3 --scale-out row --norm rms --stages 2
//            --residual
// Compile: nvcc -std=c++17 -O3 -DNDEBUG --expt-relaxed-constexpr -fmad=false -prec-div=false -prec-sqrt=false
//            -gencode=arch=compute_90a,code=sm_90a
//          with cutgen's and CUTLASS's headers on the include path; `cutgen doctor` prints both.
#include <cutgen/norm/plan.hpp>
#include <cutgen/epilogue/ops.hpp>

namespace {

using cutgen::Type, cutgen::norm::Kind, cutgen::Scaling;
namespace op = cutgen::op;

// What is computed.
struct Spec : cutgen::norm::PlainSpec {
  static constexpr bool kResidual = true;
  static constexpr Kind kNorm = Kind::rms;
  static constexpr bool kNormBias = false, kNormOffset = false;
  static constexpr Scaling kScaleOut = Scaling::row;
  static constexpr Type kTypeX = Type::bf16, kTypeResidual = Type::bf16, kTypeOut = Type::e4m3;
  static constexpr Type kTypeWeight = Type::bf16, kTypeBias = Type::bf16;
  static constexpr bool kBatchInvariant = false;
};

// How it is computed.
constexpr int kChunksPerThread = 2;
constexpr bool kHasPdl = true;

using Kernel = cutgen::norm::Kernel<Spec, kChunksPerThread>;

}  // namespace

#ifdef __CUDACC__
#include <cutgen/norm/kernel.cuh>

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)
    cutgen_main(__grid_constant__ Kernel::Params const params) {
  extern __shared__ __align__(1024) char smem[];
  cutgen::norm::Block<Kernel>::run_aligned(params, smem);
}

// Handles rows that are unaligned, or too wide for registers.
extern "C" __global__ void __launch_bounds__(Kernel::kThreads)
    cutgen_norm(__grid_constant__ Kernel::Params const params) {
  cutgen::norm::Block<Kernel>::run(params);
}
#endif

struct cutgen_arguments {
  int64_t m, n, batch;
  cutgen_tensor x;               // bf16, M x N, row-major
  cutgen_tensor out;             // e4m3, M x N, row-major
  cutgen_tensor out_scale;       // fp32, M
  cutgen_tensor residual_out;    // bf16, M x N, row-major
  cutgen_tensor in_residual;     // bf16, M x N
  cutgen_tensor in_norm_weight;  // bf16, N
  cutgen_tensor in_eps;          // fp32, scalar
};

CUTGEN_EXPORT void cutgen_describe(cutgen_info* info) {
  *info = {CUTGEN_ABI_VERSION, Kernel::kThreads, Kernel::kSmemBytes, Kernel::kStages};
}

CUTGEN_EXPORT int cutgen_make_plan(cutgen_arguments const* args, cutgen_launch const* launch,
                                   cutgen_device const* device, cutgen_plan* plan) {
  cutgen::Planner planner(*launch, *device, *plan);
  cutgen::norm::Call call{args->m, args->n, args->batch};
  call.x = args->x;
  call.out = args->out;
  call.out_scale = args->out_scale;
  call.residual_out = args->residual_out;
  call.residual = args->in_residual;
  call.norm_weight = args->in_norm_weight;
  call.eps = args->in_eps;
  Kernel::plan(planner, call, *args, kHasPdl);
  return planner.finish();
}

// Checksum of the text above: 959240cd2c233c19
