// Finishing rows: storing a tile's results, and the kernel that merges those of a split sequence.
#pragma once

#include <cutgen/attention/shared.cuh>
#include <cutgen/attention/softmax.cuh>
#include <cutgen/core/pdl.cuh>
#include <cutgen/epilogue/lane_fragment.cuh>

namespace cutgen::attention {

// A row that saw no keys has a sum of 0, and its output is zeros.
CUTGEN_DEVICE float divide_or_zero(float x, float sum) { return sum == 0.0f ? 0.0f : x * op::rcp_approx(sum); }

CUTGEN_DEVICE float4 times(float4 x, float factor) { return {x.x * factor, x.y * factor, x.z * factor, x.w * factor}; }

CUTGEN_DEVICE float4 added(float4 acc, float weight, float4 x) {
  return {fmaf(weight, x.x, acc.x), fmaf(weight, x.y, acc.y), fmaf(weight, x.z, acc.z), fmaf(weight, x.w, acc.w)};
}

template <class Spec> CUTGEN_DEVICE void store_lse(Output const& output, int token, int head, RowStats row_stats) {
  if constexpr (Spec::kLse) *address<Type::fp32>(output.lse, token, head, 0) = row_stats.row_max + logf(row_stats.sum);
}

// One head of one token in the output. With block scales, the whole warp must call its members.
template <class Spec> class HeadOutput {
  static constexpr Type kOut = Spec::kTypeOut;
  static constexpr bool kInBlocks = Spec::kScaling == Scaling::block;

  Output const& output_;
  int token_, head_;
  step::ScaleOut<Spec::kScaling, kOut> scaling_;

 public:
  static constexpr int kSpan = kInBlocks ? kScaleBlock : 16;  // the columns that are scaled together
  using Two = std::conditional_t<size_of(kOut) == 2, uint32_t, uint16_t>;
  using Four = std::conditional_t<size_of(kOut) == 2, uint2, ushort2>;

  CUTGEN_DEVICE HeadOutput(Output const& output, int token, int head) : output_(output), token_(token), head_(head) {
    scaling_.begin(&output.out_scale);
  }

  // Scales this thread's part of the span that has `element`. The thread that `leads` stores a block's scale.
  template <int Size> CUTGEN_DEVICE void scale(LaneFragment<Size>& values, int element, bool leads) const {
    if (kInBlocks && leads) {
      values.scale = address<Type::fp32>(output_.out_scale, token_, (head_ * Spec::kHeadDimV + element) / kSpan, 0);
    }
    if constexpr (Spec::kScaling != Scaling::none) scaling_.apply(&output_.out_scale, values);
  }

  CUTGEN_DEVICE static Two rounded(float const* two) {
    auto const pair = to_pair<kOut>(two[0], two[1]);
    return reinterpret_cast<Two const&>(pair);
  }

  CUTGEN_DEVICE Four* fours() const { return reinterpret_cast<Four*>(address<kOut>(output_.out, token_, head_, 0)); }

  // Stores four neighbours. Neighbouring lanes have the neighbouring fours.
  CUTGEN_DEVICE void store(int element, float4 four) const {
    LaneFragment<4> own{{four.x, four.y, four.z, four.w}};
    scale(own, element, element % kSpan == 0);
    fours()[element / 4] = {rounded(own.values), rounded(own.values + 2)};
  }
};

// Where a row of a tile goes, and the factor for its accumulators. The thread that `leads` stores its statistics.
template <class Kernel> struct RowOutput {
  using Spec = typename Kernel::Spec;
  int token, head;
  float factor;
  bool is_real, is_partial;
  float* partial;

  CUTGEN_DEVICE RowOutput(typename Kernel::Params const& params, Work const& work, uint32_t row, RowStats row_stats,
                          bool leads) {
    Output const& output = params.output;
    uint32_t const pack = params.batch.pack;
    token = work.token + row / pack, head = work.head + row % pack;
    is_partial = Spec::kPaged && work.splits > 1;
    is_real = row < work.tokens * pack && (!is_partial || work.index < params.batch.slots);
    float weight = 1.0f;
    if (Spec::kSinks && work.split == 0) {
      float const sink = load<Type::fp32>(params.sinks, 0, head, 0), row_max = fmaxf(row_stats.row_max, sink);
      weight = decay(row_stats.row_max, row_max);
      row_stats = {row_max, row_stats.sum * weight + (sink == -INFINITY ? 0.0f : decay(sink, row_max))};
    }
    factor = divide_or_zero(weight, row_stats.sum);
    if constexpr (Kernel::kFp8) factor *= load<Type::fp32>(params.cache_scales[Kernel::kSides - 1], 0, 0, 0);
    int64_t const at = int64_t(work.index) * output.slot_rows + row;
    partial = output.partials + at * Kernel::kDimV;
    if (!is_real || !leads) return;
    if (is_partial) output.stats[at] = row_stats;
    else store_lse<Spec>(output, token, head, row_stats);
  }
};

// Stores `2 * Count` columns from `first` on, of row `row` of the wgmma kernel's tile, which is this thread's row `H`.
// The whole warp calls it.
template <class Kernel, int H, int Count>
CUTGEN_DEVICE void store_row(typename Kernel::Params const& params, Work const& work, uint32_t row, int first,
                             RowStats row_stats, float const (&acc)[Count]) {
  using Out = HeadOutput<typename Kernel::Spec>;
  uint32_t const lane = threadIdx.x % 4;
  RowOutput<Kernel> const end(params, work, row, row_stats, lane == 0 && first == 0);
  if (end.is_partial) {
    float2* const to = reinterpret_cast<float2*>(end.partial + first) + lane;
#pragma unroll
    for (int i = 2 * H; i < Count; i += 4) {
      if (end.is_real) to[Kernel::Values::element_in(i / 4 * 8) / 2] = {acc[i] * end.factor, acc[i + 1] * end.factor};
    }
    return;
  }
  Out const out(params.output, end.token, end.head);
  auto* const to = out.fours() + first / 4 + lane % 2 * 2 + lane / 2;
#pragma unroll
  for (int begin = 0; begin < 2 * Count; begin += Out::kSpan) {
    LaneFragment<Out::kSpan / 4> own{};
#pragma unroll
    for (int i = 0; i < own.kSize; ++i) {
      if (int const at = begin / 2 + i / 2 * 4 + 2 * H + i % 2; at < Count) own.values[i] = acc[at] * end.factor;
    }
    out.scale(own, first + begin, end.is_real && lane == 0);
    // Neighbours trade pairs, so that a quad writes 16 neighbouring columns.
#pragma unroll
    for (int i = 0; i < own.kSize; i += 4) {
      int const column = begin + 4 * i;
      typename Out::Two const left = Out::rounded(own.values + i), right = Out::rounded(own.values + i + 2);
      typename Out::Two const got = __shfl_xor_sync(kAllLanes, uint32_t(lane % 2 ? left : right), 1);
      if (!end.is_real || (column + 8 == 2 * Count && lane % 2)) continue;
      to[Kernel::Values::element_in(column) / 4] = {lane % 2 ? got : left, lane % 2 ? right : got};
    }
  }
}

// Merges split sequences, with a block for each slot. The blocks of one tile divide its rows, in tasks of four columns.
// With more splits, more lanes share a task. The order of the additions depends only on the number of splits.
template <class Kernel> CUTGEN_DEVICE void merge(MergeParams const& params) {
  using Spec = typename Kernel::Spec;
  constexpr int kWarps = kMergeThreads / 32, kRowTasks = Kernel::kDimV / 4;
  // A warp must hold a whole block of the output to scale it, and then has more splits in flight instead.
  constexpr bool kInBlocks = Spec::kScaling == Scaling::block;
  constexpr int kMostTaskLanes = kInBlocks ? 1 : 32, kTogether = kInBlocks ? 12 : 4;
  Batch const& batch = params.batch;
  Output const& output = params.output;
  allow_next_kernel();
  wait_for_previous_kernel();
  int const filled = min(batch.counters->count, batch.slots), lane = threadIdx.x % 32;
  Work const work = batch.list[blockIdx.x];
  if (int(blockIdx.x) >= filled || work.splits == 1) return;
  int const first = work.index - work.split * batch.groups;
  if (first + (work.splits - 1) * batch.groups >= filled) return;

  int task_lanes = 1;
  while (task_lanes < kMostTaskLanes && task_lanes * kTogether < work.splits) task_lanes *= 2;
  int const tasks = work.tokens * batch.pack * kRowTasks, width = 32 / task_lanes;  // a warp's tasks
  for (int start = (threadIdx.x / 32 * work.splits + work.split) * width; start < tasks;
       start += kWarps * work.splits * width) {
    int const task = min(start + lane % width, tasks - 1), row = task / kRowTasks, col = task % kRowTasks * 4;
    RowStats row_stats{-INFINITY, 0.0f};
    float4 acc{};
    for (int round = 0; round < work.splits; round += task_lanes * kTogether) {
      RowStats parts[kTogether];
      float4 values[kTogether];
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        int const split = round + task_lanes * i + lane / width;
        int64_t const at = int64_t(first + split * batch.groups) * output.slot_rows + row;
        parts[i] = {-INFINITY, 0.0f}, values[i] = {};
        if (split >= work.splits) continue;
        parts[i] = output.stats[at];
        values[i] = *reinterpret_cast<float4 const*>(output.partials + at * Kernel::kDimV + col);
      }
      float row_max = row_stats.row_max;
      for (RowStats const& part : parts) row_max = fmaxf(row_max, part.row_max);
      for (int distance = width; distance < 32; distance *= 2)
        row_max = fmaxf(row_max, __shfl_xor_sync(kAllLanes, row_max, distance));
      acc = times(acc, decay(row_stats.row_max, row_max));
      row_stats = {row_max, row_stats.sum * decay(row_stats.row_max, row_max)};
#pragma unroll
      for (int i = 0; i < kTogether; ++i) {
        float const weight = parts[i].sum * decay(parts[i].row_max, row_max);
        row_stats.sum += weight, acc = added(acc, weight, values[i]);
      }
    }
    for (float* each : {&acc.x, &acc.y, &acc.z, &acc.w, &row_stats.sum}) {
      for (int distance = width; distance < 32; distance *= 2) *each += __shfl_xor_sync(kAllLanes, *each, distance);
    }
    int const token = work.token + row / batch.pack, head = work.head + row % batch.pack;
    if (lane >= width || start + lane >= tasks) continue;
    if (col == 0) store_lse<Spec>(output, token, head, row_stats);
    HeadOutput<Spec>(output, token, head).store(col, times(acc, divide_or_zero(1.0f, row_stats.sum)));
  }
}

}  // namespace cutgen::attention
