// An RMSNorm over each head of Q and of K. In a latent row, one covers all of Q, and another the latent values.
#pragma once

#include <cutgen/epilogue/steps/heads.hpp>

namespace cutgen::step {

// With `kOffset` it multiplies by 1 + weight.
template <int HeadDim, Type Weight, bool kOffset, bool kLatent = false> struct QkNorm : OnHeads<HeadDim, kLatent> {
  static constexpr bool kNeedsWholeRows = kLatent;

  struct Params {
    cutgen_tensor q_weight, k_weight, eps;
    typename QkNorm::Starts starts;
  };

  template <class Arguments> static Params bind(RowBinder& binder, Arguments const& args) {
    auto const weight = [&](char const* name, cutgen_tensor const& tensor, int length) {
      return binder.input(name, binder.in_vectors(name, View::of(tensor, Weight, 1, length, binder.batch), 8));
    };
    auto const starts = QkNorm::starts(binder, args);
    binder.planner.require(!kLatent || binder.n <= kWidestWholeRow,
                           "N is %lld, but --qk-norm takes a latent row of at most %d columns", (long long)binder.n,
                           kWidestWholeRow);
    return {weight("q_norm_weight", args.in_q_norm_weight, kLatent ? starts.k : HeadDim),
            weight("k_norm_weight", args.in_k_norm_weight, kLatent ? kLatentDim : HeadDim),
            binder.scalar("eps", args.in_eps, args.in_eps.value >= 0, "not be negative"), starts};
  }

#ifdef __CUDACC__
  template <class Fragment> struct State : RowStep::Stateless {
    using Piece = Packed<Weight, Fragment::kWidth>;
    Piece weights[Fragment::kPieces];
    float eps;

    CUTGEN_DEVICE static bool covers(Params const& params, Fragment const& head) {
      return head.first < params.starts.v - (kLatent ? HeadDim : 0);
    }

    CUTGEN_DEVICE void read_span(Params const& params, RowPlace const& place, Fragment const& head) {
      eps = load<Type::fp32>(params.eps, 0, 0, 0);
      bool const is_q = head.first < params.starts.k;
      Stored<Weight> const* weight = is_q ? address<Weight>(params.q_weight, 0, 0, place.batch)
                                          : address<Weight>(params.k_weight, 0, 0, place.batch);
      if constexpr (kLatent) weight += is_q ? head.first : head.first - params.starts.k;
#pragma unroll
      for (int i = 0; i < Fragment::kSize; i += Fragment::kWidth) {
        bool const is_wanted = covers(params, head) && head.template is_before<HeadDim>(i);
        weights[i / Fragment::kWidth] = is_wanted ? *reinterpret_cast<Piece const*>(weight + head.offset(i)) : Piece{};
      }
    }

    // A span that is wider than a head has zeros after it.
    CUTGEN_DEVICE void apply(Params const& params, RowPlace const&, Fragment& head) const {
      if (!kLatent && !covers(params, head)) return;
      float sums[2]{};
#pragma unroll
      for (int i = 0; i < Fragment::kSize; ++i) sums[i % 2] = fmaf(head.values[i], head.values[i], sums[i % 2]);
      float inverse_rms;
      if constexpr (kLatent) {  // every thread of the block joins both sums
        using Row = BlockFragment<Fragment::kWidth>;
        bool const is_q = head.first < params.starts.k, is_latent = !is_q && covers(params, head);
        float const of_q = Row::sum(is_q ? sums[0] + sums[1] : 0), of_k = Row::sum(is_latent ? sums[0] + sums[1] : 0);
        if (!is_q && !is_latent) return;
        inverse_rms = op::rsqrt((is_q ? of_q / params.starts.k : of_k * (1.0f / kLatentDim)) + eps);
      } else {
        inverse_rms = op::rsqrt(Fragment::sum(sums[0] + sums[1]) * (1.0f / HeadDim) + eps);
      }
#pragma unroll
      for (int i = 0; i < Fragment::kSize; ++i) {
        float const weight = weights[i / Fragment::kWidth][i % Fragment::kWidth];
        head.values[i] = head.values[i] * inverse_rms * (kOffset ? 1.0f + weight : weight);
      }
    }
  };
#endif
};

}  // namespace cutgen::step
