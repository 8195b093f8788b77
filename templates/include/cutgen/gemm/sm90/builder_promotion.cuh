// Promotion for CollectiveBuilder's FP8 mainloops, where a K tile is 128 deep and so each one is promoted.
#pragma once

#include <cutgen/gemm/sm90/builder.cuh>

// CUTLASS's own class counts instructions at run time, with a shuffle and a branch that cost the plain mainloop 5%.
// Under -fmad=false it would also take two instructions to scale each value. This has the members that both mainloops
// use.
template <size_t N, class Layout>
struct cutlass::gemm::collective::GmmaFP8Accumulation<cute::ArrayEngine<float, N>, Layout> {
  using Sums = cute::Tensor<cute::ArrayEngine<float, N>, Layout>;
  Sums& total;
  Sums partial;

  CUTGEN_DEVICE GmmaFP8Accumulation(Sums& total, uint32_t, uint32_t) : total(total) {}
  CUTGEN_DEVICE Sums& operator()() { return partial; }
  CUTGEN_DEVICE static bool prepare_if_needed() { return true; }
  CUTGEN_DEVICE static void promote_residue_if_needed() {}

  CUTGEN_DEVICE void promote_if_needed() {
    cute::warpgroup_wait<0>();
    cute::warpgroup_fence_operand(partial);
#pragma unroll
    for (int i = 0; i < N; ++i) total(i) += partial(i);
  }

  // Each factor is one number, or has one for every accumulator.
  template <class... Factors> CUTGEN_DEVICE void scale(Factors const&... factors) {
#pragma unroll
    for (int i = 0; i < N; ++i) total(i) = fmaf(partial(i), (... * of(factors, i)), total(i));
  }

  CUTGEN_DEVICE static float of(float factor, int) { return factor; }
  template <class... Parts> CUTGEN_DEVICE static float of(cute::Tensor<Parts...> const& factors, int i) {
    return factors(i);
  }
};
