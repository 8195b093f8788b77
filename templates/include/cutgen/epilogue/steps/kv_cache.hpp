// Writes the heads of K and of V into a paged cache, [page][token][head][HeadDim], and leaves only Q for `out`.
// A latent row has only K, as one head.
#pragma once

#include <cutgen/epilogue/steps/heads.hpp>

namespace cutgen::step {

template <int HeadDim, Type Cache, Type Id, bool kLatent = false> struct KvCache : OnHeads<HeadDim, kLatent> {
  static constexpr bool kIsScaled = size_of(Cache) == 1;

  struct Params {
    cutgen_tensor caches[2], scales[2], slots;
    Divisor page;
    int capacity;
    typename KvCache::Starts starts;
  };

  template <class Arguments> static Params bind(RowBinder& binder, Arguments const& args) {
    Planner& planner = binder.planner;
    Params params{};
    params.starts = KvCache::starts(binder, args);
    planner.require_sizes(kMaxSize, args.pages, args.page);
    planner.require(double(args.pages) * args.page <= kMaxSize, "a cache holds at most %lld tokens",
                    (long long)kMaxSize);
    if (!planner.ok()) return params;
    auto const cache = [&](char const* name, cutgen_tensor const& tensor) {
      View view = View::of(tensor, Cache, args.page, KvCache::kv_heads(args), args.pages);
      view.inner = KvCache::kKeyDim;
      return binder.output(name, binder.in_vectors(name, view, 8));
    };
    params.caches[0] = cache("k_cache", args.k_cache);
    if constexpr (!kLatent) params.caches[1] = cache("v_cache", args.v_cache);
    if constexpr (kIsScaled) {
      params.scales[0] = binder.scalar("k_scale", args.in_k_scale, args.in_k_scale.value > 0, "be positive");
      if constexpr (!kLatent)
        params.scales[1] = binder.scalar("v_scale", args.in_v_scale, args.in_v_scale.value > 0, "be positive");
    }
    params.slots = binder.input("slots", binder.for_each_row(args.slots, Id));
    params.page = uint32_t(args.page), params.capacity = int(args.pages * args.page);
    binder.unstored = binder.n - params.starts.k;
    return params;
  }

#ifdef __CUDACC__
  template <class Fragment> struct State : RowStep::Stateless {
    Stored<Id> slot;
    float scale;

    CUTGEN_DEVICE void begin(Params const& params, RowPlace const& place) { slot = *row_of<Id>(params.slots, place); }

    CUTGEN_DEVICE void read_span(Params const& params, RowPlace const&, Fragment const& head) {
      if constexpr (kIsScaled) scale = load<Type::fp32>(params.scales[head.first >= params.starts.v], 0, 0, 0);
    }

    // Any slot outside the cache skips its token.
    CUTGEN_DEVICE void apply(Params const& params, RowPlace const& place, Fragment& head) const {
      if (head.first < params.starts.k || (kLatent && head.first >= params.starts.v)) return;
      if constexpr (kIsScaled) {
        float const inverse = 1 / scale;
#pragma unroll
        for (float& value : head.values) value *= inverse;
      }
      bool const is_v = head.first >= params.starts.v;
      uint32_t const column = head.first - (is_v ? params.starts.v : params.starts.k);
      uint32_t const index = kLatent ? 0 : column / HeadDim, within = kLatent ? column : 0;
      head.template store<Cache, HeadDim>(
          address<Cache>(params.caches[is_v], uint32_t(slot) % params.page, index, uint32_t(slot) / params.page) +
              within,
          place.exists && slot >= 0 && slot < params.capacity);
    }
  };
#endif
};

}  // namespace cutgen::step
