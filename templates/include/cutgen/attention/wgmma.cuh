// The warps that compute a tile of 64 rows or more. Each warpgroup takes 64 rows, with wgmma.
//
// An iteration issues Q K^T for its own KV tile and P V for the previous one, and starts its softmax while P V is in
// flight, even between pieces of work. The warpgroups issue in ping-pong order, so that one's softmax also overlaps the
// others' products. Both overlaps are FlashAttention-3's ideas.
#pragma once

#include <cutgen/attention/results.cuh>

namespace cutgen::attention {

// `Scores` is the wgmma instruction for Q K^T, and `Values` that for P V.
template <class Kernel, class Scores, class Values> class WgmmaConsumer {
  using Spec = typename Kernel::Spec;
  using OrderBarrier = cutlass::arch::NamedBarrier;
  static constexpr int kDim = Kernel::kDim, kTileKeys = Kernel::kTileKeys, kGroups = Kernel::kTileRows / 64;
  using TileQ = sm90::OperandTile<Spec::kType, Kernel::kTileRows, Kernel::kSlabs * 64, true>;
  using TileK = sm90::OperandTile<Spec::kType, kTileKeys, Kernel::kSlabs * 64, true>;
  using TileV = sm90::OperandTile<Spec::kType, Kernel::kSlabs * 64, kTileKeys, false>;
  static constexpr bool kHoldsQ = Kernel::Config::kHoldsQ;  // in registers, which frees its tile for the next one

 public:
  CUTGEN_DEVICE WgmmaConsumer(typename Kernel::Params const& params, Shared<Kernel> shared, int warp)
      : params_(params), shared_(shared), warp_(warp), softmax_(params) {}

  CUTGEN_DEVICE void run() {
    sm90::PipelineState<kQueueDepth> at;
    if (!uniform(shared_.await_work(at).kv_tiles)) return;
    if (group() == kGroups - 1) arrive_order();
    begin(shared_->work[0]);
    iterate<true, false>();
    for (;;) {
#pragma unroll 1
      while (kv_tiles_left_) {
        await_values();
        iterate<true, true>();
      }
      int const stage = at.stage;
      Work const& done = shared_->work[stage];
      RowStats const stats[]{softmax_.row_stats(0), softmax_.row_stats(1)};
      await_values();
      at.advance();
      if (!uniform(shared_.await_work(at).kv_tiles)) {
        iterate<false, true>();
        return store(done, stats);
      }
      begin(shared_->work[at.stage]);
      iterate<true, true>();
      store(done, stats);
      has_acc_ = false;
      shared_.release_work(stage);
    }
  }

 private:
  typename Kernel::Params const& params_;
  Shared<Kernel> shared_;
  int warp_;
  Softmax<Kernel, kTileKeys> softmax_;
  sm90::Accumulators<1, kDim> acc_;
  uint32_t q_[kDim / 16][4], probs_[kTileKeys / 4];  // as wgmma takes its A operand
  sm90::PipelineState<1> q_state_;
  sm90::PipelineState<Kernel::kCacheStages> k_state_, v_state_;
  int key_, kv_tiles_left_;  // the next KV tile's first key
  int live_begin_, live_end_;
  bool q_is_new_, has_acc_ = false;

  CUTGEN_DEVICE int group() const { return warp_ / 4; }
  CUTGEN_DEVICE int row() const { return warp_ * 16 + threadIdx.x % 32 / 4; }

  // Waits for this warpgroup's place in the ping-pong order. It also orders the zeros in V before everyone's wgmma.
  CUTGEN_DEVICE void wait_order() const { OrderBarrier::sync(kGroups > 1 ? 256 : 128, group()); }
  CUTGEN_DEVICE void arrive_order() const {
    if constexpr (kGroups > 1) OrderBarrier::arrive(256, group() + 1 == kGroups ? 0 : group() + 1);
  }

  CUTGEN_DEVICE void begin(Work const& work) {
    key_ = uniform(work.first_key), kv_tiles_left_ = uniform(work.kv_tiles);
    live_begin_ = uniform(work.live_begin), live_end_ = uniform(work.length);
    softmax_.start(work, row());
    shared_->q.wait(q_state_);
    q_state_.advance();
    q_is_new_ = true;
    if constexpr (kHoldsQ) {
      shared_.read_q(warp_ * 16, q_);
      sm90::finish_reading_stage();
    }
  }

  // Waits for the previous KV tile's V. A zero probability would not stop a NaN, so rows that are not live are zeroed.
  CUTGEN_DEVICE void await_values() {
    shared_->cache[kValues].wait(v_state_);
    int const begin = Spec::kWindow ? live_begin_ - (key_ - kTileKeys) : 0, end = live_end_ - (key_ - kTileKeys);
    if (group() != 0 || (begin <= 0 && end >= kTileKeys)) return;
    auto* const chunks = reinterpret_cast<uint4*>(shared_.cache(kValues, v_state_.stage));
#pragma unroll 1
    for (int first = 0; first < kTileKeys; first += 16) {
      int const key = first + threadIdx.x / 8;
#pragma unroll
      for (int slab = 0; slab < Kernel::kSlabs; ++slab) {
        if (key < begin || key >= end) chunks[(slab * kTileKeys + first) * 8 + threadIdx.x] = {};
      }
    }
    cute::tma_store_fence();
  }

  template <bool kIssuesQk, bool kIssuesPv> CUTGEN_DEVICE void iterate() {
    sm90::Accumulators<1, kTileKeys> scores;
    if constexpr (kIssuesQk) shared_->cache[kKeys].wait(k_state_);
    wait_order();
    if constexpr (kIssuesQk) issue_qk(scores);
    if constexpr (kIssuesPv) rescale(), issue_pv();
    if (kIssuesQk || group() != kGroups - 1) arrive_order();
    if constexpr (kIssuesQk) {
      cute::warpgroup_wait<kIssuesPv ? 1 : 0>();
      scores.fence();
      shared_->cache[kKeys].release(k_state_.stage, {});
      k_state_.advance();
      // Q's tile is free once wgmma has used it: after a piece's first KV tile if Q is in registers, or else its last.
      if (kHoldsQ ? q_is_new_ : kv_tiles_left_ == 1) shared_->q.release(0, {});
      q_is_new_ = false;
      softmax_.update(scores.block[0], key_);
      key_ += kTileKeys, --kv_tiles_left_;
    }
    if constexpr (kIssuesPv) {
      cute::warpgroup_wait<0>();
      acc_.fence();
      shared_->cache[kValues].release(v_state_.stage, {});
      v_state_.advance();
      has_acc_ = true;
    }
    if constexpr (kIssuesQk) {
#pragma unroll
      for (int i = 0; i < kTileKeys / 4; ++i) {
        probs_[i] = packed<Spec::kType>(scores.block[0][2 * i], scores.block[0][2 * i + 1]);
      }
    }
  }

  CUTGEN_DEVICE void issue_qk(sm90::Accumulators<1, kTileKeys>& scores) {
    sm90::Descriptor<TileQ> const q(shared_.q(), group() * 64);
    sm90::Descriptor<TileK> const k(shared_.cache(kKeys, 0), 0);
    uint32_t const offset = k_state_.stage * Kernel::kStageBytes;
    cute::warpgroup_arrive();
#pragma unroll
    for (int d = 0; d < kDim; d += 16) {
      uint32_t const* const a = q_[d / 16];
      if constexpr (kHoldsQ) sm90::issue<Scores>(scores.block[0], d > 0, a[0], a[1], a[2], a[3], k.at(offset, 0, d));
      else sm90::issue<Scores>(scores.block[0], d > 0, q.at(0, 0, d), k.at(offset, 0, d));
    }
    cute::warpgroup_commit_batch();
  }

  CUTGEN_DEVICE void issue_pv() {
    sm90::Descriptor<TileV> const v(shared_.cache(kValues, 0), 0);
    uint32_t const offset = v_state_.stage * Kernel::kStageBytes;
    acc_.fence();
    cute::warpgroup_arrive();
#pragma unroll
    for (int key = 0; key < kTileKeys; key += 16) {
      uint32_t const* const a = probs_ + key / 4;
      sm90::issue<Values>(acc_.block[0], has_acc_ || key > 0, a[0], a[1], a[2], a[3], v.at(offset, 0, key));
    }
    cute::warpgroup_commit_batch();
  }

  // Rescales for the previous softmax. Here it hides behind Q K^T, and its branch does not split that softmax.
  CUTGEN_DEVICE void rescale() {
    if (!has_acc_ || !softmax_.needs_rescale()) return;
#pragma unroll
    for (int i = 0; i < kDim / 2; ++i) acc_.block[0][i] *= softmax_.rescale[i / 2 % 2];
  }

  CUTGEN_DEVICE void store(Work const& work, RowStats const (&stats)[2]) const {
    store_row<Kernel, 0>(params_, work, row(), stats[0], acc_.block[0]);
    store_row<Kernel, 1>(params_, work, row() + 8, stats[1], acc_.block[0]);
  }
};

}  // namespace cutgen::attention
