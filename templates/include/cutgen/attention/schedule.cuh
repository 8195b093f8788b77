// The kernel that runs first and writes the list of work. The host never learns the lengths, so a captured graph
// stays right as they change.
#pragma once

#include <cutgen/attention/kernel.hpp>
#include <cutgen/core/pdl.cuh>

namespace cutgen::attention {

template <class T> CUTGEN_DEVICE T warp_sum(T value) {
#pragma unroll
  for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

CUTGEN_DEVICE Load warp_sum(Load load) { return {warp_sum(load.tiles), warp_sum(load.cost), warp_sum(load.squares)}; }

// Every thread gets the sum, and every block adds in the same order.
template <class T> CUTGEN_DEVICE T block_sum(T value) {
  __shared__ T sums[kScheduleThreads / 32];
  value = warp_sum(value);
  if (threadIdx.x % 32 == 0) sums[threadIdx.x / 32] = value;
  __syncthreads();  // each type is summed once in a kernel, so nothing reuses `sums`
  T total{};
  for (T sum : sums) total += sum;
  return total;
}

// A block writes one sequence's pieces, after those of all the sequences that outrank it.
template <class Kernel> CUTGEN_DEVICE void schedule(Batch const& batch) {
  Partitioner<typename Kernel::Spec, Kernel::kTileKeys> const partitioner{batch};
  allow_next_kernel();
  wait_for_previous_kernel();
  Sequence const own = partitioner.sequence(blockIdx.x);
  Load load{};
  if (batch.blocks) {
    for (int i = threadIdx.x; i < batch.sequences; i += kScheduleThreads)
      load += partitioner.load(partitioner.sequence(i));
    load = block_sum(load);
  }
  SplitBudget const budget = partitioner.budget(load);
  int const splits = partitioner.splits(own, blockIdx.x, budget);
  int64_t const rank = partitioner.rank(own, splits, blockIdx.x);
  int64_t first = 0;
  bool is_last = true;
  for (int i = threadIdx.x; i < batch.sequences; i += kScheduleThreads) {
    Sequence const other = partitioner.sequence(i);
    int const other_splits = partitioner.splits(other, i, budget);
    int64_t const other_rank = partitioner.rank(other, other_splits, i);
    if (other_rank > rank) first += partitioner.pieces(other, other_splits);
    is_last &= other_rank >= rank;
  }
  first = block_sum(first);
  // Only offsets that go backwards can ask for more than the capacity.
  int const end = int(min<int64_t>(first + partitioner.pieces(own, splits), batch.capacity));
  for (int64_t index = first + threadIdx.x; index < end; index += kScheduleThreads) {
    batch.list[index] = partitioner.piece(own, splits, int(index - first), int(index));
  }
  if (__syncthreads_and(is_last) && threadIdx.x == 0) *batch.counters = {0, end};
}

}  // namespace cutgen::attention
