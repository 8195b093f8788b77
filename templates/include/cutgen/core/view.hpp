// A batch of strided matrices, and the questions that a planner asks about one. Plain C++.
#pragma once

#include <cutgen/core/abi.h>

#include <cutgen/core/types.hpp>

namespace cutgen {

constexpr int kTmaAlignment = 16;
constexpr int64_t kTmaStrideLimit = int64_t(1) << 40;

struct View {
  char* data;
  Type type;
  int64_t rows, cols, batch;
  int64_t row_stride, col_stride, batch_stride;
  int64_t inner = 1;  // the neighbouring elements at each index, such as a head in a cache

  // The stride of an axis of length 1 means nothing, and frameworks leave any value there.
  static View of(cutgen_tensor const& tensor, Type type, int64_t rows, int64_t cols, int64_t batch) {
    return {static_cast<char*>(tensor.data),
            type,
            rows,
            cols,
            batch,
            rows > 1 ? tensor.row_stride : 0,
            cols > 1 ? tensor.col_stride : 0,
            batch > 1 ? tensor.batch_stride : 0};
  }

  // One row, whose elements are all the one at `data`.
  static View repeating(void* data, Type type, int64_t cols = 1) { return of({data, 0, 0, 0, 0}, type, 1, cols, 1); }

  CUTGEN_FN cutgen_tensor tensor(float value = 0) const { return {data, row_stride, col_stride, batch_stride, value}; }

  View transposed() const { return {data, type, cols, rows, batch, col_stride, row_stride, batch_stride}; }

  // Returns the view with the axis that `layout` keeps contiguous as its columns. Applying it twice changes nothing.
  View oriented(Layout layout) const { return layout == Layout::row_major ? *this : transposed(); }

  // Returns `count` columns that lie `spacing` apart.
  View columns(int64_t first, int64_t spacing, int64_t count) const {
    char* const start = data + first * col_stride * size_of(type);
    return of({start, row_stride, col_stride * spacing, batch_stride, 0}, type, rows, count, batch);
  }

  bool has_layout(Layout layout) const { return oriented(layout).cols <= 1 || oriented(layout).col_stride == 1; }

  // Whether every row starts on a multiple of `elements`, or of 16 bytes if that is less.
  bool is_aligned_to(int elements) const {
    int const unit = min(elements, 16 / size_of(type));
    return uintptr_t(data) % (unit * size_of(type)) == 0 && row_stride % unit == 0 && batch_stride % unit == 0 &&
           (inner == 1 || col_stride % unit == 0);
  }

  bool tma_can_read(Layout layout) const {
    View const v = oriented(layout);
    auto const fits = [&](int64_t stride) {
      return stride * size_of(type) % kTmaAlignment == 0 && stride * size_of(type) < kTmaStrideLimit;
    };
    return has_layout(layout) && uintptr_t(data) % kTmaAlignment == 0 && fits(v.row_stride) && fits(v.batch_stride) &&
           (v.rows == 1 || v.row_stride >= v.cols);
  }

  // Whether each line also ends on a 16-byte boundary, so that a wide access never touches a neighbour's bytes.
  bool is_whole_vectors(Layout layout) const {
    return tma_can_read(layout) && oriented(layout).cols * size_of(type) % kTmaAlignment == 0;
  }

  // Returns the elements from one line to the next. A tensor map needs a valid stride even for a single line.
  int64_t pitch(Layout layout) const {
    View const v = oriented(layout);
    return v.rows > 1 ? v.row_stride : round_up(v.cols, kTmaAlignment / size_of(type));
  }

  // Bytes from the first element to the end of the last.
  int64_t span() const {
    return ((rows - 1) * row_stride + (cols - 1) * col_stride + (batch - 1) * batch_stride + inner) * size_of(type);
  }

  // Whether no two indices name one element: each axis must step over the whole of every finer one.
  bool is_injective() const {
    int64_t const sizes[]{rows, cols, batch}, strides[]{row_stride, col_stride, batch_stride};
    for (int i = 0; i < 3; ++i) {
      int64_t finer = inner - 1;
      for (int j = 0; j < 3; ++j) {
        if (j != i && strides[j] <= strides[i]) finer += (sizes[j] - 1) * strides[j];
      }
      if (sizes[i] > 1 && strides[i] <= finer) return false;
    }
    return true;
  }

  bool same_elements(View const& other) const {
    return data == other.data && size_of(type) == size_of(other.type) && row_stride == other.row_stride &&
           col_stride == other.col_stride && batch_stride == other.batch_stride;
  }

  // Returns false only if the views surely share no byte: they are disjoint, or interleaved slices of one buffer.
  bool may_overlap(View const& other) const {
    if (data + span() <= other.data || other.data + other.span() <= data) return false;
    int64_t const strides[]{row_stride, col_stride, batch_stride};
    for (int64_t stride : strides) {
      int64_t const period = stride * size_of(type);
      if (period == 0) continue;
      int64_t const gap = ((other.data - data) % period + period) % period;
      if (span_within(period) <= gap && gap + other.span_within(period) <= period) return false;
    }
    return true;
  }

 private:
  // The span of the axes whose strides are not whole periods.
  int64_t span_within(int64_t period) const {
    auto const rest = [&](int64_t stride) { return stride * size_of(type) % period ? stride : 0; };
    return View{data, type, rows, cols, batch, rest(row_stride), rest(col_stride), rest(batch_stride), inner}.span();
  }
};

}  // namespace cutgen
