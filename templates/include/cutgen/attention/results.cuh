// Finishing rows: storing a tile's results, and the kernel that merges those of a split sequence.
#pragma once

#include <cutgen/attention/shared.cuh>
#include <cutgen/attention/softmax.cuh>
#include <cutgen/core/pdl.cuh>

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

template <Type T> CUTGEN_DEVICE void store_four(Output const& output, int token, int head, int col, float4 values) {
  *reinterpret_cast<uint2*>(address<T>(output.out, token, head, 0) + col) = {packed<T>(values.x, values.y),
                                                                             packed<T>(values.z, values.w)};
}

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
    if constexpr (Kernel::kFp8) factor *= load<Type::fp32>(params.cache_scales[1], 0, 0, 0);
    int64_t const at = int64_t(work.index) * output.slot_rows + row;
    partial = output.partials + at * Kernel::kDim;
    if (!is_real || !leads) return;
    if (is_partial) output.stats[at] = row_stats;
    else store_lse<Spec>(output, token, head, row_stats);
  }
};

// Stores row `row` of the wgmma kernel's tile, which is this thread's row `H`. The whole warp calls it.
template <class Kernel, int H>
CUTGEN_DEVICE void store_row(typename Kernel::Params const& params, Work const& work, uint32_t row, RowStats row_stats,
                             float const (&acc)[Kernel::kDim / 2]) {
  constexpr Type kType = Kernel::Spec::kType;
  uint32_t const lane = threadIdx.x % 4;
  RowOutput<Kernel> const end(params, work, row, row_stats, lane == 0);
  if (end.is_partial) {
    float2* const to = reinterpret_cast<float2*>(end.partial) + lane;
#pragma unroll
    for (int i = 2 * H; i < Kernel::kDim / 2; i += 4) {
      if (end.is_real) to[Kernel::element_in(i / 4 * 8) / 2] = {acc[i] * end.factor, acc[i + 1] * end.factor};
    }
    return;
  }
  // Neighbours trade pairs, so that a quad writes a whole 32-byte sector.
  auto* const to = reinterpret_cast<uint2*>(address<kType>(params.output.out, end.token, end.head, 0));
#pragma unroll
  for (int i = 2 * H; i < Kernel::kDim / 2; i += 8) {
    uint32_t const left = packed<kType>(acc[i] * end.factor, acc[i + 1] * end.factor);
    uint32_t const right = packed<kType>(acc[i + 4] * end.factor, acc[i + 5] * end.factor);
    uint32_t const got = __shfl_xor_sync(kAllLanes, lane % 2 ? left : right, 1);
    if (end.is_real)
      to[Kernel::element_in(i / 8 * 16) / 4 + lane % 2 * 2 + lane / 2] =
          lane % 2 ? uint2{got, right} : uint2{left, got};
  }
}

// Merges split sequences, with a block for each slot. The blocks of one tile divide its rows, in tasks of four columns.
// With more splits, more lanes share a task. The order of the additions depends only on the number of splits.
template <class Kernel> CUTGEN_DEVICE void merge(MergeParams const& params) {
  using Spec = typename Kernel::Spec;
  constexpr int kWarps = kMergeThreads / 32, kRowTasks = Kernel::kDim / 4, kTogether = 4;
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
  while (task_lanes < 32 && task_lanes * kTogether < work.splits) task_lanes *= 2;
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
        values[i] = *reinterpret_cast<float4 const*>(output.partials + at * Kernel::kDim + col);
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
    store_four<Spec::kType>(output, token, head, col, times(acc, divide_or_zero(1.0f, row_stats.sum)));
  }
}

}  // namespace cutgen::attention
