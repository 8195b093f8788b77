// Gives an operand that TMA cannot address an aligned copy in the workspace. Plain C++; copy.cuh holds the kernel.
#pragma once

#include <cutgen/core/planner.hpp>
#include <cutgen/core/view.hpp>

namespace cutgen {

// `to` always has contiguous rows. With int32 `ids`, so has `from`, and each id picks one of its rows, or else zeros.
struct CopyParams {
  View from, to;
  cutgen_tensor ids;
};

constexpr int kCopyThreads = 256;
constexpr int kCopyTile = 32;
constexpr int kCopyVectorsPerThread = 4;

inline void plan_copy(Planner& planner, View const& from, View const& to, Layout to_layout, cutgen_tensor ids = {}) {
  CopyParams const params{from.oriented(to_layout), to.oriented(to_layout), ids};
  View const& v = params.to;
  Geometry geometry;
  int64_t down, across;
  if (params.from.cols == 1 || params.from.col_stride == 1) {
    int64_t const vectors = ceil_div(v.cols * size_of(v.type), kTmaAlignment) + 1;
    while (geometry.block.x < kCopyThreads && geometry.block.x * kCopyVectorsPerThread < vectors) geometry.block.x *= 2;
    geometry.block.y = kCopyThreads / geometry.block.x;
    down = ceil_div(v.rows, geometry.block.y);
    across = ceil_div(vectors, geometry.block.x * kCopyVectorsPerThread);
  } else {
    geometry.block = {kCopyTile, kCopyThreads / kCopyTile};
    down = ceil_div(v.rows, kCopyTile);
    across = ceil_div(v.cols, kCopyTile);
  }
  geometry.grid = {uint32_t(down), uint32_t(min(across, kGridLimit)), uint32_t(min(v.batch, kGridLimit))};
  planner.run("cutgen_copy", geometry, params, false);
}

// Reserves uninitialised workspace with the shape of `like`. A matrix that the whole batch shares stays shared.
inline View reserve_like(Planner& planner, View const& like, Layout layout) {
  constexpr int kLine = 128;  // rows that start on a cache line cost TMA the fewest requests
  View v = like.oriented(layout);
  int64_t const row_bytes = v.cols * size_of(v.type);
  int64_t const pitch = round_up(row_bytes, row_bytes < kLine ? kTmaAlignment : kLine) / size_of(v.type);
  v.row_stride = pitch;
  v.col_stride = 1;
  v.batch_stride = like.batch_stride ? v.rows * pitch : 0;
  v.data = planner.reserve(v.rows * pitch * (like.batch_stride ? v.batch : 1) * size_of(v.type));
  return v.oriented(layout);
}

// Reserves a row-major matrix for each of a batch.
inline View reserve_rows(Planner& planner, Type type, int64_t rows, int64_t cols, int64_t batch = 1) {
  return reserve_like(planner, View::of({nullptr, cols, 1, rows * cols}, type, rows, cols, batch), Layout::row_major);
}

inline View stage(Planner& planner, View const& operand, Layout layout) {
  View const staged = reserve_like(planner, operand, layout);
  View distinct = staged;
  if (!staged.batch_stride) distinct.batch = 1;
  plan_copy(planner, operand, distinct, layout);
  return staged;
}

}  // namespace cutgen
