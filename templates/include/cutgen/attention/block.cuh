// The attention kernel. Blocks stay resident and claim work from a list. Each warp has one role.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cutgen/attention/loads.cuh>

namespace cutgen::attention {

// `Consumer` is WgmmaConsumer or MmaSyncConsumer.
template <class Kernel, class Consumer> CUTGEN_DEVICE void attend(typename Kernel::Params const& params, char* smem) {
  constexpr int kOwn = Kernel::Config::kConsumerRegisters, kOthers = Kernel::Config::kLoaderRegisters;
  Shared<Kernel> const shared{smem};
  int const warp = sm90::warp_index();
  if (warp == 0) shared.init();
  if (threadIdx.x == 32) cute::prefetch_tma_descriptor(&params.q);
  if (threadIdx.x / 2 == 32 && params.batch.key_limit && !params.gathers) {
    cute::prefetch_tma_descriptor(&params.cache[threadIdx.x % Kernel::kSides]);
  }
  __syncthreads();  // the barriers are initialised
  bool const starts_early = Kernel::kMayGoUnlisted && params.starts_early;

  if (warp < Kernel::kConsumerWarps) {
    if constexpr (kOwn != kOthers) cutlass::arch::warpgroup_reg_alloc<kOwn>();
    if (starts_early && !shared.await_work({}).kv_tiles) return;  // an idle block leaves its SM to the next kernel
    wait_for_previous_kernel();
    Consumer(params, shared, warp).run();
  } else {
    if constexpr (kOwn != kOthers) cutlass::arch::warpgroup_reg_dealloc<kOthers>();
    Loads<Kernel> const loads{params, shared};
    int const role = warp - Kernel::kConsumerWarps;
    if constexpr (Kernel::kMayGoUnlisted) {
      if (role == 0 && params.prefetched_keys) loads.prefetch();
    }
    if (!starts_early || role == 0) wait_for_previous_kernel();
    // The next kernel's blocks then take each SM as it comes free. After a long launch that gains nothing.
    if (role == 0 && !params.batch.is_listed) allow_next_kernel();
    if (role == 1) loads.claim_and_load_keys();
    else if (role == 2 && Kernel::kSides == 2) loads.load_values();
    else if (role == 3) loads.load_queries();
    if constexpr (Kernel::kWidens) {
      if (role >= 4 && role % Kernel::kSides == 0) loads.template widen<kKeys>((role - 4) / Kernel::kSides);
      else if (role >= 4) loads.template widen<kValues>((role - 4) / Kernel::kSides);
    }
  }
}

}  // namespace cutgen::attention
