// What the ladder's teaching kernels share: their arguments, and a planner that launches one block for each tile.
#pragma once

#include <cutgen/core/arguments.hpp>

struct cutgen_arguments {
  int64_t m, n, k, batch;
  cutgen_tensor a, b, out;
};

namespace cutgen::ladder {

// A batch of row-major matrices. A block sees the one that blockIdx.z names.
template <class T> struct Matrix {
  T* data;
  int64_t rows, cols, pitch, batch_stride;

#ifdef __CUDACC__
  CUTGEN_DEVICE auto& operator()(int64_t row, int64_t col) const {
    return data[blockIdx.z * batch_stride + row * pitch + col];
  }
  CUTGEN_DEVICE bool has(int64_t row, int64_t col) const { return row < rows && col < cols; }
#endif
};

template <class T> struct Gemm {
  Matrix<T const> a, b;
  Matrix<T> c;
};

template <class T> Matrix<T> bind(Planner& planner, char const* name, View const& view) {
  if (view.rows && view.cols) check_memory(planner, name, view);
  planner.require(view.has_layout(Layout::row_major), "%s must be row-major", name);
  return {view.data, view.rows, view.cols, view.row_stride, view.batch_stride};
}

// Nothing is staged, so what is timed is the kernel as written, at any size and alignment.
inline void plan(Planner& planner, cutgen_arguments const& args, Type type, int tile_m, int tile_n, Dim block) {
  planner.require(args.m >= 0 && args.n >= 0 && args.k >= 0 && args.batch >= 0, "sizes must not be negative");
  if (!planner.ok() || !args.m || !args.n || !args.batch) return;
  int64_t const down = ceil_div(args.m, tile_m), across = ceil_div(args.n, tile_n);
  planner.require(down <= kGridLimit && args.batch <= kGridLimit && double(down) * across * args.batch <= INT32_MAX,
                  "this rung's grid holds at most 65,535 tiles down and as many matrices; use a smaller shape");

  View const a = View::of(args.a, type, args.m, args.k, args.batch),
             b = View::of(args.b, type, args.k, args.n, args.batch);
  View const out = View::of(args.out, type, args.m, args.n, args.batch);
  Gemm<void> const params{bind<void const>(planner, "a", a), bind<void const>(planner, "b", b),
                          bind<void>(planner, "out", out)};
  Written written;
  written.add(planner, "out", out);
  if (args.k) written.check_apart(planner, "a", a), written.check_apart(planner, "b", b);
  if (!planner.ok()) return;

  planner.run("cutgen_main", {{uint32_t(across), uint32_t(down), uint32_t(args.batch)}, block, {}, 0}, params, false);
  int64_t const tiles = down * across * args.batch;
  planner.report_work(tiles, min<int64_t>(tiles, planner.device.sm_count));
}

}  // namespace cutgen::ladder
