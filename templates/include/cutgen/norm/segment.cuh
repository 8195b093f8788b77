// One thread's share of a row, or of a part of a wide row, from its loads to its stores.
#pragma once

#include <cutgen/epilogue/row_fragment.cuh>
#include <cutgen/norm/lanes.cuh>

namespace cutgen::norm {

template <Type T> using Chunk = Packed<T, kChunk>;

template <class Kernel>
using Span = std::conditional_t<Kernel::RowSteps::kSpansWholeRows, BlockFragment<kChunk>,
                                RowFragment<Kernel::kSpan / kChunk, kChunk, 1>>;
template <class Kernel> using RowState = typename Kernel::RowSteps::template State<Span<Kernel>>;

// The row that a thread works on. A row past the last has no columns, but still takes part in its block's reductions.
template <class Kernel> struct Row {
  using Spec = typename Kernel::Spec;

  char *x, *residual, *weight, *bias, *eps, *out, *residual_out, *out_scale, *a_scale;
  char const* id;
  uint32_t line;
  int cols;
  bool exists, has_x = true;

  CUTGEN_DEVICE explicit Row(typename Kernel::Params const& params) {
    line = blockIdx.x * blockDim.y + threadIdx.y;
    uint32_t const batch = line < params.rows ? 0 : line / params.rows;
    auto const start = [&](cutgen_tensor const& tensor, Type type, bool has_rows = true) {
      int64_t const down = has_rows ? (line - batch * params.rows) * tensor.row_stride : 0;
      return static_cast<char*>(tensor.data) + (batch * tensor.batch_stride + down) * size_of(type);
    };
    exists = line < params.batch_rows;
    cols = exists ? params.cols : 0;
    x = start(params.x, Spec::kTypeX, !Spec::kGathers);
    id = start(params.ids, Spec::kTypeId);
    residual = start(params.residual, Spec::kTypeResidual);
    weight = start(params.norm_weight, Spec::kTypeWeight, false);
    bias = start(params.norm_bias, Spec::kTypeBias, false);
    eps = start(params.eps, Type::fp32, false);
    out = start(params.out, Spec::kTypeOut);
    residual_out = start(params.residual_out, Spec::kTypeResidual);
    out_scale = start(params.out_scale, Type::fp32, Spec::kScaleOut != Scaling::tensor);
    a_scale = start(params.a_scale, Type::fp32, false);
  }

  CUTGEN_DEVICE float scalar(cutgen_tensor const& tensor, char const* at) const {
    return tensor.data && exists ? *reinterpret_cast<float const*>(at) : tensor.value;
  }

  // Moves x to the row that the id picks. One outside the table reads as zeros. The previous kernel must have ended.
  CUTGEN_DEVICE void gather(typename Kernel::Params const& params) {
    if constexpr (Spec::kGathers) {
      int64_t const picked = exists ? *reinterpret_cast<Stored<Spec::kTypeId> const*>(id) : -1;
      has_x = picked >= 0 && picked < params.table_rows;
      if (has_x) x += picked * params.x.row_stride * size_of(Spec::kTypeX);
    }
  }
};

// Sixteen neighbouring lanes hold each group of 128 columns. When `kAligned`, a chunk is 8 neighbouring elements.
// Otherwise each element is an access of its own, and the lanes' elements interleave, so that those accesses coalesce.
template <class Kernel, bool kAligned, int kChunks> struct Segment {
  using Spec = typename Kernel::Spec;
  using RowSteps = typename Kernel::RowSteps;
  static constexpr int kStride = kAligned || Spec::kBatchInvariant || !RowSteps::kIsEmpty ? 1 : kGroupLanes;

  template <Type T> using Chunks = Chunk<T>[kChunks];

  typename Kernel::Params const& params;
  Row<Kernel> const& row;
  int first;  // this thread's first column, counting any padding of heads
  float values[kChunks][kChunk];
  Chunks<Spec::kTypeWeight> weights;
  Chunks<Spec::kTypeBias> biases;

  CUTGEN_DEVICE static int span() { return blockDim.x * kChunks * kChunk; }

  CUTGEN_DEVICE Segment(typename Kernel::Params const& params, Row<Kernel> const& row, int start)
      : params(params), row(row), first(start + threadIdx.x / kStride * kStride * kChunk + threadIdx.x % kStride) {}

  CUTGEN_DEVICE int padded_col(int chunk) const { return first + chunk * int(blockDim.x) * kChunk; }

  // A head's padding counts as past the end of the row.
  CUTGEN_DEVICE int col(int chunk) const {
    if constexpr (!Kernel::kPadsHeads) return padded_col(chunk);
    uint32_t const head = uint32_t(padded_col(chunk)) / Kernel::kSpan, offset = uint32_t(first) % Kernel::kSpan;
    return offset < Kernel::kHeadDim ? head * Kernel::kHeadDim + offset : params.cols;
  }

  CUTGEN_DEVICE bool inside(int chunk, int i = 0) const { return (kAligned ? 0 : i * kStride) < row.cols - col(chunk); }

  template <class F> CUTGEN_DEVICE void each(F&& body) {
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) body(values[c][i], c, i);
    }
  }

  // Whatever is outside the row reads as zero.
  template <Type T> CUTGEN_DEVICE void load(Chunks<T>& chunks, char const* start, bool exists = true) const {
    auto const* const line = reinterpret_cast<typename Chunk<T>::Element const*>(start);
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      chunks[c] = {};
      if (!exists) continue;
      if constexpr (kAligned) {
        if (inside(c)) chunks[c] = *reinterpret_cast<Chunk<T> const*>(line + col(c));
      } else {
#pragma unroll
        for (int i = 0; i < kChunk; ++i) chunks[c].merge(i, inside(c, i) ? (line + col(c))[i * kStride] : 0);
      }
    }
  }

  template <Type T> CUTGEN_DEVICE void store(Chunk<T> const& chunk, int c, char* start) const {
    auto* const line = reinterpret_cast<typename Chunk<T>::Element*>(start);
    if constexpr (kAligned) {
      if (inside(c)) *reinterpret_cast<Chunk<T>*>(line + col(c)) = chunk;
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (inside(c, i)) (line + col(c))[i * kStride] = chunk.bits(i);
      }
    }
  }

  CUTGEN_DEVICE void load_weights() { load<Spec::kTypeWeight>(weights, row.weight); }

  CUTGEN_DEVICE void load_biases() {
    if constexpr (Spec::kNormBias) load<Spec::kTypeBias>(biases, row.bias);
  }

  // Adds the residual, stores the sum and keeps it as rounded. `overlapped` runs once the loads are issued.
  template <class F> CUTGEN_DEVICE void read(F&& overlapped) {
    Chunks<Spec::kTypeX> x;
    Chunks<Spec::kTypeResidual> residual;
    load<Spec::kTypeX>(x, row.x, row.has_x);
    if constexpr (Spec::kResidual) load<Spec::kTypeResidual>(residual, row.residual);
    overlapped();
    each([&](float& value, int c, int i) { value = x[c][i]; });
    scale_x();
    if constexpr (Spec::kResidual) {
      each([&](float& value, int c, int i) { value += residual[c][i]; });
#pragma unroll
      for (int c = 0; c < kChunks; ++c) {
        residual[c] = Chunk<Spec::kTypeResidual>::of(values[c]);
        store(residual[c], c, row.residual_out);
      }
      each([&](float& value, int c, int i) { value = residual[c][i]; });
    }
  }

  // Loads the values that `read` gave, which this thread must have called before.
  CUTGEN_DEVICE void read_again() {
    constexpr Type T = Spec::kResidual ? Spec::kTypeResidual : Spec::kTypeX;
    Chunks<T> chunks;
    load<T>(chunks, Spec::kResidual ? row.residual_out : row.x, Spec::kResidual || row.has_x);
    each([&](float& value, int c, int i) { value = chunks[c][i]; });
    if constexpr (!Spec::kResidual) scale_x();
  }

  CUTGEN_DEVICE void scale_x() {
    if constexpr (Spec::kScalesX) {
      float const scale = row.scalar(params.a_scale, row.a_scale);
      each([&](float& value, int, int) { value *= scale; });
    }
  }

  // Returns the sum of the values, or of their squares.
  template <bool kSquares> CUTGEN_DEVICE float sum() {
    float sums[2]{};
    each([&](float value, int, int i) {
      sums[i % 2] = kSquares ? fmaf(value, value, sums[i % 2]) : sums[i % 2] + value;
    });
    return sums[0] + sums[1];
  }

  CUTGEN_DEVICE void subtract(float mean) {
    each([&](float& value, int c, int i) { value = inside(c, i) ? value - mean : 0.0f; });
  }

  CUTGEN_DEVICE void apply_weights() {
    each([&](float& value, int c, int i) { value *= Spec::kNormOffset ? 1.0f + weights[c][i] : weights[c][i]; });
  }

  CUTGEN_DEVICE void finish(float rstd) {
    each([&](float& value, int c, int i) { value = Spec::kNormBias ? fmaf(value, rstd, biases[c][i]) : value * rstd; });
  }

  // Returns the largest magnitude in a chunk, ignoring NaNs.
  CUTGEN_DEVICE float amax(int c) const {
    float maxima[2]{};
#pragma unroll
    for (int i = 0; i < kChunk; ++i) maxima[i % 2] = fmaxf(maxima[i % 2], fabsf(values[c][i]));
    return fmaxf(maxima[0], maxima[1]);
  }

  CUTGEN_DEVICE float amax() const {
    float most = amax(0);
#pragma unroll
    for (int c = 1; c < kChunks; ++c) most = fmaxf(most, amax(c));
    return most;
  }

  // The chunks as epilogue/steps.hpp describes them, for a step that only takes magnitudes: outside the row they are 0.
  struct Fragment {
    static constexpr int kRuns = kChunks, kSize = kChunk;
    Segment& own;

    CUTGEN_DEVICE float& operator()(int r, int i) const { return own.values[r][i]; }
    CUTGEN_DEVICE int col(int r, int i) const { return own.col(r) + i * kStride; }
    CUTGEN_DEVICE bool valid(int r, int i) const { return own.inside(r, i); }
    CUTGEN_DEVICE static constexpr bool is_whole() { return true; }

    template <int Span, class Join> CUTGEN_DEVICE float reduce(float value, Join join) const {
      return reduce_lanes<Span / kChunk, true>(value, join);
    }

    template <int Span> CUTGEN_DEVICE void store_for_span(cutgen_tensor const& tensor, int r, int, float value) const {
      if (threadIdx.x % (Span / kChunk) == 0 && valid(r, 0))
        reinterpret_cast<float*>(own.row.out_scale)[uint32_t(col(r, 0)) / Span * tensor.col_stride] = value;
    }
  };

  // A chunk as the row steps see it.
  CUTGEN_DEVICE Span<Kernel> span_of(int c) const {
    if constexpr (RowSteps::kSpansWholeRows) return {{0, params.cols, first}};
    else {
      int const start = uint32_t(padded_col(c)) / Kernel::kSpan * (Kernel::kHeadDim ? Kernel::kHeadDim : Kernel::kSpan);
      return {start, params.cols - start};
    }
  }

  CUTGEN_DEVICE void write(typename Kernel::ScaleOut const& scale_out, RowState<Kernel>& steps) {
    Fragment fragment{*this};
    if constexpr (Spec::kScaleOut != Scaling::none) scale_out.apply(&params.out_scale, fragment);
#pragma unroll
    for (int c = 0; c < kChunks; ++c) {
      if constexpr (RowSteps::kIsEmpty) {
        store(Chunk<Spec::kTypeOut>::of(values[c]), c, row.out);
      } else {
        Span<Kernel> span = span_of(c);
        if (c == 0) steps.read_row(params.steps, span);
        steps.read_span(params.steps, span);
        memcpy(span.values, values[c], sizeof span.values);
        steps.apply(params.steps, span);
        if (RowSteps::kKeepsOut && col(c) < params.steps.stored_cols)
          store(Chunk<Spec::kTypeOut>::of(span.values), c, row.out);
      }
    }
  }
};

}  // namespace cutgen::norm
