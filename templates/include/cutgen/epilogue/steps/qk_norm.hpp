// An RMSNorm over each head of Q and of K.
#pragma once

#include <cutgen/epilogue/steps/heads.hpp>

namespace cutgen::step {

// With `kOffset` it multiplies by 1 + weight.
template <int HeadDim, Type Weight, bool kOffset> struct QkNorm : OnHeads<HeadDim> {
  struct Params {
    cutgen_tensor q_weight, k_weight, eps;
    typename QkNorm::Starts starts;
  };

  template <class Arguments> static Params bind(RowBinder& binder, Arguments const& args) {
    auto const weight = [&](char const* name, cutgen_tensor const& tensor) {
      return binder.input(name, binder.in_vectors(name, View::of(tensor, Weight, 1, HeadDim, binder.batch), 8));
    };
    return {weight("q_norm_weight", args.in_q_norm_weight), weight("k_norm_weight", args.in_k_norm_weight),
            binder.scalar("eps", args.in_eps, args.in_eps.value >= 0, "not be negative"),
            QkNorm::starts(binder, args.kv_heads)};
  }

#ifdef __CUDACC__
  template <class Fragment> struct State : RowStep::Stateless {
    using Piece = Packed<Weight, Fragment::kWidth>;
    Piece weights[Fragment::kPieces];
    float eps;

    CUTGEN_DEVICE void read_span(Params const& params, RowPlace const& place, Fragment const& head) {
      eps = load<Type::fp32>(params.eps, 0, 0, 0);
      Stored<Weight> const* const weight = head.first < params.starts.k
                                               ? address<Weight>(params.q_weight, 0, 0, place.batch)
                                               : address<Weight>(params.k_weight, 0, 0, place.batch);
#pragma unroll
      for (int i = 0; i < Fragment::kSize; i += Fragment::kWidth) {
        bool const is_wanted = head.first < params.starts.v && head.template is_before<HeadDim>(i);
        weights[i / Fragment::kWidth] = is_wanted ? *reinterpret_cast<Piece const*>(weight + head.offset(i)) : Piece{};
      }
    }

    // A span that is wider than a head has zeros after it.
    CUTGEN_DEVICE void apply(Params const& params, RowPlace const&, Fragment& head) const {
      if (head.first >= params.starts.v) return;
      float sums[2]{};
#pragma unroll
      for (int i = 0; i < Fragment::kSize; ++i) sums[i % 2] = fmaf(head.values[i], head.values[i], sums[i % 2]);
      float const inverse_rms = op::rsqrt(Fragment::sum(sums[0] + sums[1]) * (1.0f / HeadDim) + eps);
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
