// Sorts a layer's choices by expert, quantises its hidden rows, and adds each token's weighted rows.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cutgen/core/convert.cuh>
#include <cutgen/core/pdl.cuh>
#include <cutgen/epilogue/lane_fragment.cuh>
#include <cutgen/grouped/routing.hpp>
#include <cutgen/scheduler/grouped.cuh>

namespace cutgen::grouped {

template <class T> CUTGEN_DEVICE T* element(View const& view, int64_t row, int64_t col) {
  return reinterpret_cast<T*>(view.data) + row * view.row_stride + col * view.col_stride;
}

// Returns where the last expert's rows end, as ExpertScheduler reads the offsets. The whole warp calls it.
CUTGEN_DEVICE int rows_in_use(View const& offsets, int rows) {
  int end = 0;
  for (int i = threadIdx.x % 32; i < offsets.rows; i += 32) end = max(end, *element<int>(offsets, i, 0));
  return min(__reduce_max_sync(kAllLanes, end), rows);
}

// The grid is one cluster. Each block counts its part of the choices, reads the others' counts, and places its part.
// Rows fall in any order within an expert. That changes no result, since no row's product depends on its place.
template <class Id> CUTGEN_DEVICE void sort_choices(SortParams const& params) {
  constexpr int kInFlight = 4;
  __shared__ int counts[kMostSortedExperts], next_row[kMostSortedExperts], warp_rows[kSortThreads / 32];
  View const &ids = params.ids, &map = params.expert_map;
  uint32_t const top_k = ids.cols, choices = ids.rows * top_k, lane = threadIdx.x % 32;
  auto const for_each_choice = [&](auto visit) {
    uint32_t const stride = gridDim.x * kSortThreads;
    for (uint32_t first = blockIdx.x * kSortThreads + threadIdx.x; first < choices; first += kInFlight * stride) {
      Id experts[kInFlight];
#pragma unroll
      for (uint32_t j = 0, i = first; j < kInFlight; ++j, i += stride) {
        experts[j] = i < choices ? *element<Id>(ids, i / top_k, i % top_k) : -1;
      }
#pragma unroll
      for (Id& id : experts) {
        if (map.data) id = id >= 0 && id < map.rows ? *element<int>(map, id, 0) : -1;
      }
#pragma unroll
      for (uint32_t j = 0, i = first; j < kInFlight; ++j, i += stride) {
        if (i < choices) visit(i, experts[j] >= 0 && experts[j] < params.experts ? int(experts[j]) : -1);
      }
    }
  };
  allow_next_kernel();
  for (int expert = threadIdx.x; expert < params.experts; expert += kSortThreads) counts[expert] = 0;
  __syncthreads();  // the counts are cleared
  wait_for_previous_kernel();
  for_each_choice([&](uint32_t, int expert) {
    if (expert >= 0) atomicAdd(counts + expert, 1);
  });
  if (gridDim.x > 1) cute::cluster_sync();  // every block's counts are whole
  else __syncthreads();

  for (int first = 0, rows_before = 0; first < params.experts; first += kSortThreads) {
    int const expert = first + threadIdx.x;
    int rows = 0, in_earlier_blocks = 0;
#pragma unroll
    for (uint32_t rank = 0; rank < CUTGEN_MAX_CLUSTER; ++rank) {
      if (rank >= gridDim.x || expert >= params.experts) continue;
      int const count =
          gridDim.x > 1 ? *static_cast<int*>(__cluster_map_shared_rank(counts + expert, rank)) : counts[expert];
      rows += count, in_earlier_blocks += rank < blockIdx.x ? count : 0;
    }
    int end = scan_warp(rows, [](int a, int b) { return a + b; });
    if (lane == 31) warp_rows[threadIdx.x / 32] = end;
    __syncthreads();  // the warps' totals are written
    end += rows_before + __reduce_add_sync(kAllLanes, lane < threadIdx.x / 32 ? warp_rows[lane] : 0);
    rows_before += __reduce_add_sync(kAllLanes, warp_rows[lane]);
    next_row[expert] = end - rows + in_earlier_blocks;
    if (blockIdx.x == 0 && expert < params.experts) params.offsets[expert] = end;
    __syncthreads();  // the totals have been read, and this block's first row of each expert is known
  }

  if (gridDim.x > 1) cute::cluster_arrive_relaxed();
  for_each_choice([&](uint32_t i, int expert) {
    int const position = params.positions[i] = expert < 0 ? -1 : atomicAdd(next_row + expert, 1);
    if (position >= 0) params.token_ids[position] = i / top_k;
  });
  if (gridDim.x > 1) cute::cluster_wait();  // no block leaves while another may still read its counts
}

// The sum is in fp32, in the order of the token's choices. A choice with no row adds nothing, whatever its weight.
template <Type T> CUTGEN_DEVICE void combine_rows(CombineParams const& params) {
  constexpr int kWidth = 16 / size_of(T), kInFlight = 8;
  struct alignas(16) Vector {
    Stored<T> elements[kWidth];
  };
  struct Choices {
    uint32_t positions[kInFlight];
    float weights[kInFlight];
  };
  int const token = blockIdx.x, top_k = params.positions.cols, cols = params.out.cols;
  auto const choices_from = [&](int first) {
    Choices choices;
#pragma unroll
    for (int j = 0; j < kInFlight; ++j) {
      choices.positions[j] = first + j < top_k ? *element<int>(params.positions, token, first + j) : -1;
      choices.weights[j] = first + j < top_k ? *element<float>(params.weights, token, first + j) : 0;
    }
    return choices;
  };
  allow_next_kernel();
  if (!params.choices_are_final) wait_for_previous_kernel();
  Choices const first_choices = choices_from(0);
  wait_for_previous_kernel();
  uint32_t const rows = params.offsets.data ? rows_in_use(params.offsets, params.rows.rows) : params.rows.rows;
  for (int64_t col = (blockIdx.y * kRowThreads + threadIdx.x) * kWidth; col < cols;
       col += gridDim.y * kRowThreads * kWidth) {
    float sums[kWidth]{};
    for (int first = 0; first < top_k; first += kInFlight) {
      auto const [positions, weights] = first ? choices_from(first) : first_choices;
      uint4 words[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        auto const* const from = reinterpret_cast<uint4 const*>(element<Stored<T>>(params.rows, positions[j], col));
        words[j] = positions[j] < rows ? __ldcs(from) : uint4{};
      }
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        Vector const vector = reinterpret_cast<Vector const&>(words[j]);
        float const weight = positions[j] < rows ? weights[j] : 0;
#pragma unroll
        for (int e = 0; e < kWidth; ++e) sums[e] = fmaf(weight, float(vector.elements[e]), sums[e]);
      }
    }
    Vector result;
#pragma unroll
    for (int e = 0; e < kWidth; ++e) result.elements[e] = Stored<T>(sums[e]);
    Stored<T>* const out = element<Stored<T>>(params.out, token, col);
    if (params.vector_stores) __stwb(reinterpret_cast<uint4*>(out), reinterpret_cast<uint4 const&>(result));
#pragma unroll
    for (int e = 0; e < kWidth; ++e) {
      if (!params.vector_stores && col + e < cols) out[e * params.out.col_stride] = result.elements[e];
    }
  }
}

using VectorFragment = LaneFragment<8>;  // neighbours, with zeros outside the matrix

template <Type T> CUTGEN_DEVICE VectorFragment load_vector(View const& from, int row, int col, bool present) {
  alignas(16) Stored<T> elements[8];
  reinterpret_cast<uint4&>(elements) =
      present ? *reinterpret_cast<uint4*>(element<Stored<T>>(from, row, col)) : uint4{};
  VectorFragment own{};
#pragma unroll
  for (int e = 0; e < 8; ++e) own.values[e] = col + e < from.cols ? float(elements[e]) : 0;
  return own;
}

CUTGEN_DEVICE void store_e4m3(QuantiseParams const& params, int row, int col, VectorFragment const& own) {
  alignas(8) uint16_t pairs[4];
#pragma unroll
  for (int e = 0; e < 8; e += 2) pairs[e / 2] = quantise<Type::e4m3>(own.values[e], own.values[e + 1]);
  if (params.vector_stores) {
    *reinterpret_cast<uint2*>(element<char>(params.to, row, col)) = reinterpret_cast<uint2&>(pairs);
  } else {
#pragma unroll
    for (int e = 0; e < 8; ++e) {
      if (col + e < params.to.cols) *element<uint8_t>(params.to, row, col + e) = uint8_t(pairs[e / 2] >> e % 2 * 8);
    }
  }
}

// Returns the largest magnitude in a row. The whole block calls it.
template <Type T> CUTGEN_DEVICE float row_amax(View const& from, int row) {
  __shared__ float of_warps[kRowThreads / 32];
  auto const larger = [](float a, float b) { return fmaxf(a, b); };
  float most = 0;
  for (int col = 8 * threadIdx.x; col < from.cols; col += 8 * kRowThreads) {
    VectorFragment own = load_vector<T>(from, row, col, true);
    float largest[1];
    amax_of_runs(own, largest);
    most = larger(most, largest[0]);
  }
  of_warps[threadIdx.x / 32] = reduce_lanes<32>(most, larger);
  __syncthreads();  // every warp has written its own
  return reduce_lanes<kRowThreads / 32, true>(of_warps[threadIdx.x % (kRowThreads / 32)], larger);
}

// Quantises to e4m3. A NaN stays a NaN, and does not disturb its neighbours' scale.
template <Type T, Scaling How> CUTGEN_DEVICE void quantise_rows(QuantiseParams const& params) {
  allow_next_kernel();
  wait_for_previous_kernel();
  View const& from = params.from;
  int const rows = params.offsets.data ? rows_in_use(params.offsets, from.rows) : from.rows;
  step::ScaleOut<How, Type::e4m3> scaling;
  scaling.begin(&params.static_scale);
  if constexpr (How == Scaling::block) {
    uint32_t const group = blockIdx.x * (kRowThreads / 16) + threadIdx.x / 16, across = params.scales.cols;
    int const row = group / across, col = group % across * kScaleBlock + threadIdx.x % 16 * 8;
    bool const present = row < rows && col < from.cols;
    VectorFragment own = load_vector<T>(from, row, col, present);
    if (present && threadIdx.x % 16 == 0) own.scale = element<float>(params.scales, row, group % across);
    scaling.apply(&params.static_scale, own);
    if (present) store_e4m3(params, row, col, own);
  } else if (int const row = blockIdx.x; row < rows) {
    if constexpr (How == Scaling::row) {
      scaling.scale = scaling.scale_for(row_amax<T>(from, row));
      if (threadIdx.x == 0) *element<float>(params.scales, row, 0) = scaling.scale;
    }
    for (int col = 8 * threadIdx.x; col < from.cols; col += 8 * kRowThreads) {
      VectorFragment own = load_vector<T>(from, row, col, true);
      scaling.apply(&params.static_scale, own);
      store_e4m3(params, row, col, own);
    }
  }
}

}  // namespace cutgen::grouped
