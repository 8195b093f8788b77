// How a block learns of its next piece of work. One whole warp does this.
//
// A large batch is listed by the schedule kernel, and blocks claim its pieces with an atomic. A small batch would wait
// longer for the list than it gains, so there each block computes the order itself, with a sequence in each lane.
#pragma once

#include <cutgen/attention/schedule.cuh>

namespace cutgen::attention {

// Only `kSpeculative` claims may be made while the previous kernel could still write the offsets.
template <class Kernel, bool kSpeculative = false> class Claims {
 public:
  CUTGEN_DEVICE explicit Claims(Batch const& batch) : partitioner_{batch} {
    if (is_listed()) {
      count_ = batch.counters->count;
      return;
    }
    own_ = partitioner_.sequence(min(lane_, batch.sequences - 1));
    if (lane_ >= batch.sequences) own_.tiles = 0;
    splits_ = partitioner_.splits(own_, lane_, partitioner_.budget(warp_sum(partitioner_.load(own_))));
    // Only offsets that go backwards can ask for more than the capacity.
    pieces_ = int(min<int64_t>(partitioner_.pieces(own_, splits_), batch.capacity));
    int64_t const rank = partitioner_.rank(own_, splits_, lane_);
#pragma unroll 1
    for (int done = 0; done < batch.sequences; done += kTogether) {
#pragma unroll
      for (int other = done; other < done + kTogether; ++other) {
        int const pieces = __shfl_sync(kAllLanes, pieces_, other);
        if (__shfl_sync(kAllLanes, rank, other) > rank) first_ += pieces;
        count_ += pieces;
      }
    }
    count_ = min(count_, batch.capacity);
  }

  // One lane writes the next piece, which has no KV tiles if no work is left. Returns true in that lane.
  CUTGEN_DEVICE bool fetch(Work& work) const {
    Batch const& batch = partitioner_.batch;
    if (is_listed() || index_ >= count_) {
      if (lane_ != 0) return false;
      if (is_listed()) work = batch.list[min(index_, batch.capacity - 1)];  // without waiting for the count
      if (index_ >= count_) work.kv_tiles = 0;
      return true;
    }
    if (index_ < first_ || index_ - first_ >= pieces_) return false;
    work = partitioner_.piece(own_, splits_, index_ - first_, index_);
    return true;
  }

  // The merge reads the list and its count. These two write the workspace, so they must follow the dependency wait.
  CUTGEN_DEVICE void list(Work const& work) const {
    if (!is_listed() && lane_ == 0) partitioner_.batch.list[work.index] = work;
  }

  CUTGEN_DEVICE void list_count() const {
    if (!is_listed() && lane_ == 0) partitioner_.batch.counters->count = count_;
  }

  // Without a list, pieces go to the blocks forwards and then backwards, because the pieces get shorter.
  CUTGEN_DEVICE void advance() {
    if (!is_listed()) index_ = (index_ / gridDim.x + 1) * 2 * gridDim.x - 1 - index_;
    else if (lane_ == 0) index_ = gridDim.x + atomicAdd(&partitioner_.batch.counters->claimed, 1);
  }

 private:
  static constexpr int kTogether = 8;  // sequences whose shuffles overlap; a lane with no sequence has no pieces

  Partitioner<typename Kernel::Spec, Kernel::kTileKeys, kSpeculative> partitioner_;
  int lane_ = threadIdx.x % 32, index_ = blockIdx.x, count_ = 0;
  Sequence own_;
  int splits_, first_ = 0, pieces_;

  CUTGEN_DEVICE bool is_listed() const {
    return !kSpeculative && (!Kernel::kMayGoUnlisted || partitioner_.batch.is_listed);
  }
};

}  // namespace cutgen::attention
