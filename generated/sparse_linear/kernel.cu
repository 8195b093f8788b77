// A GEMM of bf16 by a 2:4 sparse bf16 weight for sm_90a, stored as bf16:
//
//   out = acc, where acc is a @ b
//
// Made by: cutgen gen --family sparse --arch sm_90a --dtype bf16 --out-dtype bf16 --accumulate fp32 --layout rcr
//            --epilogue acc --tile 256x176x64 --stages 5 --cluster 2x1
// Compile: nvcc -std=c++17 -O3 -DNDEBUG --expt-relaxed-constexpr -fmad=false -prec-div=false -prec-sqrt=false
//            -gencode=arch=compute_90a,code=sm_90a
//          with cutgen's and CUTLASS's headers on the include path; `cutgen doctor` prints both.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cutgen/gemm/sm90/persistent.hpp>
#include <cutgen/formats/sparse.hpp>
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
  using Format = cutgen::format::Sparse;

  static constexpr std::array<cutgen::Input, 0> kInputs{};

  CUTGEN_FN static float apply(float acc) {
    return acc;
  }
};

// How it is computed.
struct Config {
  static constexpr int kTileM = 256, kTileN = 176, kTileK = 64, kStages = 5;
  static constexpr int kClusterM = 2, kClusterN = 1, kStoreBuffers = 1;
  static constexpr bool kPingpong = false, kSwap = true;
  static constexpr int kNarrowestN = 176, kStagedInput = -1;
  static constexpr Layout kLayoutA = Layout::row_major, kLayoutB = Layout::col_major;
};

using Kernel = cutgen::gemm::Persistent<Spec, Config>;

}  // namespace

#ifdef __CUDACC__
#include <cutgen/gemm/sm90/persistent.cuh>
#include <cutgen/formats/sparse/mainloop.cuh>
#include <cutgen/core/copy.cuh>

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)
    cutgen_main(__grid_constant__ Kernel::Params const params) {
  extern __shared__ __align__(1024) char smem[];
  namespace gmma = cute::SM90::GMMA;
  constexpr auto kK = gmma::Major::K;
  constexpr auto kPlus = gmma::ScaleIn::One;
  using First = gmma::SPARSE::GMMA_64x176x32_F32BF16BF16_SS<kK, kK, kPlus, kPlus, gmma::SparseSel::Zero>;
  using Second = gmma::SPARSE::GMMA_64x176x32_F32BF16BF16_SS<kK, kK, kPlus, kPlus, gmma::SparseSel::One>;
  using Instructions = cutgen::sparse::Instructions<First, Second>;
  cutgen::gemm::PersistentBlock<Kernel, Instructions, cutgen::sparse::Mainloop>::run(params, smem);
}

// Stages the operands that TMA cannot address.
extern "C" __global__ void __launch_bounds__(cutgen::kCopyThreads) cutgen_copy(cutgen::CopyParams const params) {
  cutgen::copy_view(params);
}
#endif

struct cutgen_arguments {
  int64_t m, n, k, batch, b_format;
  cutgen_tensor a;           // bf16, M x K, row-major
  cutgen_tensor b;           // bf16, 1 x ceil(N/64) x ceil(K/256) x 8192, row-major
  cutgen_tensor b_metadata;  // int32, 1 x ceil(N/64) x ceil(K/256) x 512, row-major
  cutgen_tensor out;         // bf16, M x N, row-major
};

CUTGEN_EXPORT void cutgen_describe(cutgen_info* info) {
  *info = {CUTGEN_ABI_VERSION, Kernel::kThreads, Kernel::kSmemBytes, Kernel::kStages};
}

CUTGEN_EXPORT int cutgen_make_plan(cutgen_arguments const* args, cutgen_launch const* launch,
                                   cutgen_device const* device, cutgen_plan* plan) {
  cutgen::Planner planner(*launch, *device, *plan);
  cutgen::gemm::Call<Spec> call{args->m, args->n, args->k, args->batch, args->a, args->b, args->out, {}};
  call.format[0] = args->b_metadata;
  call.format_version = args->b_format;
  cutgen::gemm::plan<Spec, Kernel>(planner, call);
  return planner.finish();
}

// Checksum of the text above: 068cfe872bd1c1ce
