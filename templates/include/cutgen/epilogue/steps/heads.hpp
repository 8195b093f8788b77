// What the steps on a merged QKV share. A row is the heads of Q, then `kv_heads` of K, then as many of V.
//
// With `kLatent`, a row is any columns of Q, and then the one K of latent attention: its latent values and its rotary
// ones. The steps see that row as heads of the rotary part's size. It has no V.
#pragma once

#include <cutgen/epilogue/row_steps.hpp>
#ifdef __CUDACC__
#include <cutgen/epilogue/row_fragment.cuh>
#endif

namespace cutgen::step {

constexpr int kLatentDim = 512;

template <int HeadDim, bool kLatent> struct OnHeads : RowStep {
  static constexpr int kHeadDim = HeadDim;
  static constexpr int kKeyDim = kLatent ? kLatentDim + HeadDim : HeadDim;

  struct Starts {
    int k, v;  // the first column of each
  };

  template <class Arguments> static int64_t kv_heads(Arguments const& args) {
    if constexpr (kLatent) return 1;
    else return args.kv_heads;
  }

  template <class Arguments> static Starts starts(RowBinder& binder, Arguments const& args) {
    long long const n = binder.n, kv_heads = OnHeads::kv_heads(args);
    if constexpr (kLatent) {
      bool const fits = binder.planner.require(
          n % HeadDim == 0 && n >= kKeyDim, "N is %lld, but a latent row is a multiple of %d columns, and at least %d",
          n, HeadDim, kKeyDim);
      return {fits ? int(n - kKeyDim) : 0, int(n)};
    }
    binder.planner.require(n % HeadDim == 0, "N is %lld, which is not a whole number of heads of %d; check --head-dim",
                           n, HeadDim);
    bool const fits = binder.planner.require(kv_heads >= 0 && kv_heads <= n / HeadDim / 2,
                                             "kv_heads is %lld, but N is %lld: only %lld heads of %d for Q, K and V",
                                             kv_heads, n, n / HeadDim, HeadDim);
    int64_t const width = fits ? kv_heads * HeadDim : 0;
    return {int(n - 2 * width), int(n - width)};
  }
};

}  // namespace cutgen::step
