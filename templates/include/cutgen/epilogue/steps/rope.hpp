// Rotary position embedding, on the first `Rotary` columns of each head of Q and of K.
#pragma once

#include <cutgen/epilogue/steps/heads.hpp>
#include <numeric>

namespace cutgen::step {

// Angle j turns columns j and j + Rotary / 2, or with `kInterleaved` columns 2j and 2j + 1.
// Of a latent row, only the last head is turned.
template <int HeadDim, int Rotary, bool kInterleaved, Type Table, Type Id, bool kLatent = false>
struct Rope : OnHeads<HeadDim, kLatent> {
  static constexpr int kAngles = Rotary / 2;

  struct Params {
    cutgen_tensor positions, cos_sin;
    int max_positions;
    typename Rope::Starts starts;
  };

  template <class Arguments> static Params bind(RowBinder& binder, Arguments const& args) {
    binder.planner.require_sizes(kMaxSize, args.max_positions);
    View const table = View::of(args.in_cos_sin, Table, args.max_positions, Rotary, binder.batch);
    return {binder.input("positions", binder.for_each_row(args.positions, Id)),
            binder.input("cos_sin", binder.in_vectors("cos_sin", table, std::gcd(kAngles, 8))), int(args.max_positions),
            Rope::starts(binder, args)};
  }

#ifdef __CUDACC__
  template <class Fragment> struct State : RowStep::Stateless {
    // A load brings `kRun` neighbouring angles. The pieces past the first `kLoaded` values need none, or the same
    // again.
    static constexpr int kShare = kInterleaved ? 2 : 1, kRun = std::gcd(Fragment::kWidth / kShare, kAngles);
    static constexpr int kLoaded = ceil_div(kAngles * kShare, Fragment::kPieceCols) * Fragment::kWidth;
    using Run = Packed<Table, kRun>;
    Run cosines[kLoaded / kShare / kRun], sines[kLoaded / kShare / kRun];
    Stored<Id> position;

    CUTGEN_DEVICE void begin(Params const& params, RowPlace const& place) {
      position = *row_of<Id>(params.positions, place);
    }

    // A position outside the table reads as a row of zeros.
    CUTGEN_DEVICE void read_row(Params const& params, RowPlace const& place, Fragment const& head) {
      bool const has_row = position >= 0 && position < params.max_positions && head.first < params.starts.v;
      Stored<Table> const* const row = address<Table>(params.cos_sin, int(position), 0, place.batch);
      if constexpr (!kInterleaved && Fragment::template kMovesPairs<kAngles>) {
        head.template load_in_pairs<Table, kAngles>(cosines, row, has_row);
        return head.template load_in_pairs<Table, kAngles>(sines, row + kAngles, has_row);
      }
#pragma unroll
      for (int i = 0; i < kLoaded; i += kShare * kRun) {
        bool const is_wanted = has_row && head.template is_before<Rotary>(i);
        int const angle =
            kInterleaved ? head.offset(i) / 2 : head.offset(i) - kAngles * !head.template is_before<kAngles>(i);
        cosines[i / kShare / kRun] = is_wanted ? *reinterpret_cast<Run const*>(row + angle) : Run{};
        sines[i / kShare / kRun] = is_wanted ? *reinterpret_cast<Run const*>(row + kAngles + angle) : Run{};
      }
    }

    CUTGEN_DEVICE void apply(Params const& params, RowPlace const&, Fragment& head) const {
      if (head.first >= params.starts.v || (kLatent && head.first + HeadDim < params.starts.v)) return;
      constexpr int kTurned = ceil_div(Rotary, Fragment::kPieceCols) * Fragment::kWidth;
      float turned[kTurned];
#pragma unroll
      for (int i = 0; i < kTurned; ++i) {
        int const angle = i % kLoaded / kShare;
        float other;
        if constexpr (kInterleaved) other = head.values[i ^ 1];
        else other = head.template partner<kAngles>(i);
        bool const is_first = kInterleaved ? i % 2 == 0 : head.template is_before<kAngles>(i);
        turned[i] = head.values[i] * cosines[angle / kRun][angle % kRun] +
                    (is_first ? -other : other) * sines[angle / kRun][angle % kRun];
      }
#pragma unroll
      for (int i = 0; i < kTurned; ++i)
        head.values[i] = head.template is_before<Rotary>(i) ? turned[i] : head.values[i];
    }
  };
#endif
};

}  // namespace cutgen::step
