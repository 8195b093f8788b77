// The block scales that travel with one pipeline stage of an FP8 product. Plain C++; promoted.cuh loads and uses them.
#pragma once

#include <cutgen/core/view.hpp>
#include <cutgen/epilogue/steps.hpp>
#include <numeric>

namespace cutgen::sm90 {

// For each 128 of K, it holds a scale for every token if `OfTokens`, and one for each group of the weights' rows if
// `OfWeights`. A group is as many rows as are sure to lie within one scale block, wherever the tile starts.
template <bool OfTokens, bool OfWeights, int Tokens, int Weights, int Halves, int Depth> struct ScaleTile {
  static constexpr bool kOfTokens = OfTokens, kOfWeights = OfWeights, kAny = OfTokens || OfWeights;
  static constexpr int kTokens = OfTokens ? Tokens : 0, kSlabs = ceil_div(Depth, kScaleBlock);
  static constexpr int kHalfRows = Weights / Halves, kGroupRows = std::gcd(kHalfRows, kScaleBlock);
  static constexpr int kGroups = OfWeights ? Weights / kGroupRows : 0;
  static constexpr int kSlabFloats = kTokens + round_up(kGroups, 4), kBytes = 4 * kSlabs * kSlabFloats;
  static_assert(!OfWeights || kGroupRows >= 32, "a tile's weights must be whole groups of 32 rows");

  struct Tensors {
    cutgen_tensor tokens, weights;  // M x blocks of K; and blocks of K x blocks of N
    int rows, half_blocks, depth;   // the tokens, the blocks in each half of N, and the blocks of K
  };
  using Sources = std::conditional_t<kAny, Tensors, Empty>;

  static Sources bind(View const& tokens, View const& weights) {
    if constexpr (!kAny) return {};
    else
      return {tokens.tensor(), weights.tensor(), int(tokens.rows), int(weights.cols / Halves),
              int(OfTokens ? tokens.cols : weights.rows)};
  }
};

}  // namespace cutgen::sm90
