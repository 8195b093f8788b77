// Attention in bf16 for sm_90a, with heads of 128, over a paged bf16 cache:
//
//   out = softmax(score) @ v over the keys up to each query's own,
//         where score is scale * q @ k.T
//
// Made by: cutgen gen --family attention --arch sm_90a --dtype bf16 --tile 16x128x128 --stages 2 --head-dim 128
//            --mask causal --paged
// Compile: nvcc -std=c++17 -O3 -DNDEBUG --expt-relaxed-constexpr -fmad=false -prec-div=false -prec-sqrt=false
//            -gencode=arch=compute_90a,code=sm_90a
//          with cutgen's and CUTLASS's headers on the include path; `cutgen doctor` prints both.
#include <cutgen/attention/plan.hpp>
#include <cutgen/epilogue/ops.hpp>

namespace {

using cutgen::Axes, cutgen::Type;
namespace op = cutgen::op;

// What is computed.
struct Spec {
  static constexpr Type kType = Type::bf16, kTypeCache = Type::bf16, kTypeOut = Type::bf16;
  static constexpr auto kScaling = cutgen::Scaling::none;
  static constexpr int kHeadDim = 128, kHeadDimV = 128, kWindow = 0;  // a window of 0 is none
  static constexpr bool kCausal = true, kIsLatent = false, kPaged = true, kBatchInvariant = false;
  static constexpr bool kSinks = false, kLse = false, kModifiesScores = false;

  static constexpr std::array<cutgen::Input, 0> kInputs{};

  CUTGEN_FN static float apply(float score, float head, float heads, float q_pos, float k_pos) {
    return score;
  }
};

// How it is computed.
struct Config {
  static constexpr int kTileRows = 16, kTileKeys = 128, kStages = 2;
  static constexpr int kConsumerRegisters = 168, kLoaderRegisters = 168;
  static constexpr bool kHoldsQ = true;
};

using Kernel = cutgen::attention::Attention<Spec, Config>;

}  // namespace

#ifdef __CUDACC__
#include <cutgen/attention/block.cuh>
#include <cutgen/attention/schedule.cuh>
#include <cutgen/attention/mma_sync.cuh>

extern "C" __global__ void __launch_bounds__(Kernel::kThreads, Kernel::kMinBlocks)
    cutgen_main(__grid_constant__ Kernel::Params const params) {
  extern __shared__ __align__(1024) char smem[];
  using Consumer = cutgen::attention::MmaSyncConsumer<Kernel>;
  cutgen::attention::attend<Kernel, Consumer>(params, smem);
}

// Runs first, and lists the work, unless there is little of it.
extern "C" __global__ void __launch_bounds__(cutgen::attention::kScheduleThreads)
    cutgen_schedule(__grid_constant__ cutgen::attention::Batch const params) {
  cutgen::attention::schedule<Kernel>(params);
}

// Runs last, and joins the parts of the sequences that were split.
extern "C" __global__ void __launch_bounds__(cutgen::attention::kMergeThreads)
    cutgen_merge(__grid_constant__ cutgen::attention::MergeParams const params) {
  cutgen::attention::merge<Kernel>(params);
}
#endif

struct cutgen_arguments {
  int64_t tokens, heads, kv_heads, batch, pages, page, max_pages;
  cutgen_tensor q;          // bf16, TOKENS x HEADS x 128, row-major
  cutgen_tensor k;          // bf16, PAGES x PAGE x KV_HEADS x 128, row-major
  cutgen_tensor v;          // bf16, PAGES x PAGE x KV_HEADS x 128, row-major
  cutgen_tensor q_offsets;  // int32, BATCH+1
  cutgen_tensor lengths;    // int32, BATCH
  cutgen_tensor table;      // int32, BATCH x MAX_PAGES, row-major
  cutgen_tensor out;        // bf16, TOKENS x HEADS x 128, row-major
  cutgen_tensor in_scale;   // fp32, scalar
};

CUTGEN_EXPORT void cutgen_describe(cutgen_info* info) {
  *info = {CUTGEN_ABI_VERSION, Kernel::kThreads, Kernel::kSmemBytes, Kernel::kStages};
}

CUTGEN_EXPORT int cutgen_make_plan(cutgen_arguments const* args, cutgen_launch const* launch,
                                   cutgen_device const* device, cutgen_plan* plan) {
  cutgen::Planner planner(*launch, *device, *plan);
  cutgen::attention::Call<Spec> call{};
  call.tokens = args->tokens;
  call.heads = args->heads;
  call.kv_heads = args->kv_heads;
  call.batch = args->batch;
  call.pages = args->pages;
  call.page = args->page;
  call.max_pages = args->max_pages;
  call.q = args->q;
  call.k = args->k;
  call.v = args->v;
  call.q_offsets = args->q_offsets;
  call.keys = args->lengths;
  call.table = args->table;
  call.out = args->out;
  call.scale = args->in_scale;
  cutgen::attention::Plan<Kernel>(planner, call).make();
  return planner.finish();
}

// Checksum of the text above: 8e35f67006e4c03b
