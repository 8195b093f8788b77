// What the steps on a merged QKV share. A row is the heads of Q, then `kv_heads` of K, then as many of V.
#pragma once

#include <cutgen/epilogue/row_steps.hpp>
#ifdef __CUDACC__
#include <cutgen/epilogue/row_fragment.cuh>
#endif

namespace cutgen::step {

template <int HeadDim> struct OnHeads : RowStep {
  static constexpr int kHeadDim = HeadDim;

  struct Starts {
    int k, v;  // the first column of each
  };

  static Starts starts(RowBinder& binder, int64_t kv_heads) {
    long long const n = binder.n;
    binder.planner.require(n % HeadDim == 0, "N is %lld, which is not a whole number of heads of %d; check --head-dim",
                           n, HeadDim);
    bool const fits = binder.planner.require(kv_heads >= 0 && kv_heads <= n / HeadDim / 2,
                                             "kv_heads is %lld, but N is %lld: only %lld heads of %d for Q, K and V",
                                             (long long)kv_heads, n, n / HeadDim, HeadDim);
    int64_t const width = fits ? kv_heads * HeadDim : 0;
    return {int(n - 2 * width), int(n - width)};
  }
};

}  // namespace cutgen::step
