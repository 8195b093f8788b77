// The small launches around the products of an expert layer. Plain C++; routing.cuh has the kernels.
#pragma once

#include <cutgen/grouped/product.hpp>

namespace cutgen::grouped {

constexpr int kSortThreads = 1024, kMostSortedExperts = 4096;
constexpr int kRowThreads = 256;

// A choice is one of a token's top-k experts. Each choice of an expert on this GPU gets a row.
struct SortParams {
  View ids, expert_map;
  int experts;
  int* offsets;    // where each expert's rows end
  int* token_ids;  // of each row
  int* positions;  // the row of each choice, or -1
};

inline void plan_sort(Planner& planner, SortParams const& params) {
  uint32_t const blocks = params.ids.rows * params.ids.cols > 2 * kSortThreads ? CUTGEN_MAX_CLUSTER : 1;
  planner.run("cutgen_sort", {{blocks}, {kSortThreads}, {blocks}}, params, planner.launch.pdl);
}

// `rows` is whole 16-byte vectors, with padding.
struct CombineParams {
  View rows, positions, weights, offsets, out;
  bool vector_stores;
  bool choices_are_final;  // the launch before this one lets it start only once the positions and weights are written
};

inline void plan_combine(Planner& planner, CombineParams params) {
  View const& out = params.out;
  params.vector_stores = out.is_whole_vectors(Layout::row_major);
  int64_t const across = min(ceil_div(out.cols * size_of(out.type), 16 * kRowThreads), kGridLimit);
  planner.run("cutgen_combine", {{uint32_t(out.rows), uint32_t(across)}, {kRowThreads}}, params, planner.launch.pdl);
}

// Quantises rows to e4m3. Rows past the last offset are left alone.
struct QuantiseParams {
  View from, to, scales, offsets;
  cutgen_tensor static_scale;
  bool vector_stores;
};

// Sixteen threads take each 128 columns that have a scale of their own. Otherwise a block takes a row.
inline void plan_quantise(Planner& planner, QuantiseParams params, Scaling how) {
  int64_t const groups = params.from.rows * ceil_div(params.from.cols, kScaleBlock);
  planner.require(groups < (1 << 30), "%lld rows are too many for one call; split it", (long long)params.from.rows);
  params.vector_stores = params.to.is_whole_vectors(Layout::row_major);
  int64_t const blocks = how == Scaling::block ? ceil_div(groups, kRowThreads / 16) : params.from.rows;
  planner.run("cutgen_quantise", {{uint32_t(blocks)}, {kRowThreads}}, params, planner.launch.pdl);
}

}  // namespace cutgen::grouped
