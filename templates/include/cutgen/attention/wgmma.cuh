// The warps that compute a tile of 64 rows or more. Each warpgroup takes 64 rows, with wgmma.
//
// An iteration issues Q K^T for its own KV tile and P V for the previous one, and starts its softmax while P V is in
// flight, even between pieces of work. The warpgroups issue in ping-pong order, so that one's softmax also overlaps the
// others' products. Both overlaps are FlashAttention-3's ideas.
//
// A head of more than 256 values has one warpgroup that scores, and a second that only multiplies half of the values.
// Stages are then scarce, so P V goes first and frees its stage sooner.
#pragma once

#include <cutgen/attention/results.cuh>

namespace cutgen::attention {

// `Scores` is the wgmma instruction for Q K^T, and `Values` that for P V.
template <class Kernel, class Scores, class Values> class WgmmaConsumer {
  using Spec = typename Kernel::Spec;
  using OrderBarrier = cutlass::arch::NamedBarrier;
  static constexpr int kDim = Kernel::Keys::kPadded, kTileKeys = Kernel::kTileKeys, kGroups = Kernel::kTileRows / 64;
  static constexpr int kColumns = Kernel::kDimV / Kernel::kColumnParts;
  using TileQ = sm90::OperandTile<Spec::kType, Kernel::kTileRows, Kernel::Keys::kSlabs * 64, true>;
  using TileK = sm90::OperandTile<Spec::kType, kTileKeys, Kernel::Keys::kSlabs * 64, true>;
  using TileV = sm90::OperandTile<Spec::kType, Kernel::Values::kSlabs * 64, kTileKeys, false>;
  static constexpr bool kHandsOver = Kernel::kColumnParts > 1;
  static constexpr bool kHoldsQ = Kernel::Config::kHoldsQ;  // in registers, which frees its tile for the next one

 public:
  CUTGEN_DEVICE WgmmaConsumer(typename Kernel::Params const& params, Shared<Kernel> shared, int warp)
      : params_(params), shared_(shared), warp_(warp), softmax_(params) {}

  CUTGEN_DEVICE void run() {
    if constexpr (kHandsOver) {
      if (group() > 0) return multiply_handed();
    }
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
        iterate<false, true>(stats);
        return store(done, stats);
      }
      begin(shared_->work[at.stage]);
      iterate<true, true>(stats);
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
  sm90::Accumulators<1, kColumns> acc_;
  uint32_t q_[kDim / 16][4], probs_[kTileKeys / 4];  // as wgmma takes its A operand
  sm90::PipelineState<1> q_state_, handed_state_;
  sm90::PipelineState<Kernel::kCacheStages> k_state_, v_state_;
  int key_, kv_tiles_left_;  // the next KV tile's first key
  int live_begin_, live_end_;
  bool q_is_new_, has_acc_ = false;

  CUTGEN_DEVICE int group() const { return warp_ / 4; }
  CUTGEN_DEVICE int row() const { return (kHandsOver ? warp_ % 4 : warp_) * 16 + threadIdx.x % 32 / 4; }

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

  template <Side S> CUTGEN_DEVICE void await_stage(sm90::PipelineState<Kernel::kCacheStages> state) const {
    shared_.template stages<S>().wait(state);
    if constexpr (Spec::kPaged && !Kernel::kWidens) {
      if (params_.gathers) cutlass::arch::fence_view_async_shared();  // cp.async's writes, for wgmma
    }
  }

  // Waits for the previous KV tile's V. A zero probability would not stop a NaN, so rows that are not live are zeroed.
  CUTGEN_DEVICE void await_values() {
    if constexpr (!Spec::kIsLatent) await_stage<kValues>(v_state_);
    int const begin = Spec::kWindow ? live_begin_ - (key_ - kTileKeys) : 0, end = live_end_ - (key_ - kTileKeys);
    if (group() != 0 || (begin <= 0 && end >= kTileKeys)) return;
    auto* const chunks = reinterpret_cast<uint4*>(shared_.template cache<kValues>(v_state_.stage));
#pragma unroll 1
    for (int first = 0; first < kTileKeys; first += 16) {
      int const key = first + threadIdx.x / 8;
#pragma unroll
      for (int slab = 0; slab < ceil_div(Kernel::kDimV, 64); ++slab) {
        if (key < begin || key >= end) chunks[(slab * kTileKeys + first) * 8 + threadIdx.x] = {};
      }
    }
    cute::tma_store_fence();
  }

  // `stats` are those of a piece of work whose last P V this is.
  template <bool kIssuesQk, bool kIssuesPv> CUTGEN_DEVICE void iterate(RowStats const* stats = nullptr) {
    constexpr bool kPvFirst = kIssuesPv && kHandsOver, kPvLast = kIssuesPv && !kHandsOver;
    sm90::Accumulators<1, kTileKeys> scores;
    if constexpr (kIssuesQk && !kPvFirst) await_stage<kKeys>(k_state_);
    wait_order();
    if constexpr (kPvFirst) {
      hand_over(stats);
      rescale(), issue_pv();
      if constexpr (kIssuesQk) await_stage<kKeys>(k_state_);
    }
    if constexpr (kIssuesQk) issue_qk(scores);
    if constexpr (kPvLast) rescale(), issue_pv();
    if (kIssuesQk || group() != kGroups - 1) arrive_order();
    if constexpr (kPvFirst) finish_pv<kIssuesQk>();
    if constexpr (kIssuesQk) {
      cute::warpgroup_wait<kPvLast>();
      scores.fence();
      if constexpr (!Spec::kIsLatent) shared_.template stages<kKeys>().release(k_state_.stage, {});
      k_state_.advance();
      // Q's tile is free once wgmma has used it: after a piece's first KV tile if Q is in registers, or else its last.
      if (kHoldsQ ? q_is_new_ : kv_tiles_left_ == 1) shared_->q.release(0, {});
      q_is_new_ = false;
      softmax_.update(scores.block[0], key_);
      key_ += kTileKeys, --kv_tiles_left_;
    }
    if constexpr (kPvLast) finish_pv<0>();
    if constexpr (kIssuesQk) {
#pragma unroll
      for (int i = 0; i < kTileKeys / 4; ++i) {
        probs_[i] = packed<Spec::kType>(scores.block[0][2 * i], scores.block[0][2 * i + 1]);
      }
    }
  }

  // `Later` batches of wgmmas were issued after P V.
  template <int Later> CUTGEN_DEVICE void finish_pv() {
    cute::warpgroup_wait<Later>();
    acc_.fence();
    shared_.template stages<kValues>().release(v_state_.stage, {});
    v_state_.advance();
    has_acc_ = true;
  }

  // What a warp hands its partner, whose threads hold the same rows and keys.
  struct Handed {
    uint4 probs[kTileKeys / 16][32];
    float2 rescale[8];
    RowStats stats[8][2];
  };

  CUTGEN_DEVICE Handed& handed() const {
    static_assert(4 * sizeof(Handed) == Kernel::kHandedBytes);
    return reinterpret_cast<Handed*>(shared_.base + Kernel::kHandedOffset)[warp_ % 4];
  }

  CUTGEN_DEVICE void hand_over(RowStats const* stats) {
    int const lane = threadIdx.x % 32;
    auto& pipeline = shared_->handed[warp_];
    pipeline.wait_until_empty(handed_state_);
    handed_state_.advance();
    __syncwarp();  // as in Shared::await_work
    Handed& to = handed();
#pragma unroll
    for (int i = 0; i < kTileKeys / 16; ++i) {
      to.probs[i][lane] = {probs_[4 * i], probs_[4 * i + 1], probs_[4 * i + 2], probs_[4 * i + 3]};
    }
    if (lane % 4 == 0) {
      to.rescale[lane / 4] = {softmax_.rescale[0], softmax_.rescale[1]};
      if (stats) to.stats[lane / 4][0] = stats[0], to.stats[lane / 4][1] = stats[1];
    }
    __syncwarp();  // every lane has written
    if (lane == 0) pipeline.full[0].arrive();
  }

  // The second warpgroup's whole work.
  CUTGEN_DEVICE void multiply_handed() {
    int const lane = threadIdx.x % 32;
    auto& pipeline = shared_->handed[warp_ % 4];
    Handed const& from = handed();
    shared_.for_each_work([&](Work const& work) {
      RowStats stats[2];
      has_acc_ = false;
#pragma unroll 1
      for (int left = uniform(work.kv_tiles); left; --left, handed_state_.advance()) {
        await_stage<kValues>(v_state_);
        pipeline.wait(handed_state_);
        __syncwarp();  // as in Shared::await_work
#pragma unroll
        for (int i = 0; i < kTileKeys / 16; ++i) {
          uint4 const four = from.probs[i][lane];
          probs_[4 * i] = four.x, probs_[4 * i + 1] = four.y, probs_[4 * i + 2] = four.z, probs_[4 * i + 3] = four.w;
        }
        softmax_.rescale[0] = from.rescale[lane / 4].x, softmax_.rescale[1] = from.rescale[lane / 4].y;
        stats[0] = from.stats[lane / 4][0], stats[1] = from.stats[lane / 4][1];
        __syncwarp();  // every lane has read
        pipeline.release(0, {});
        rescale(), issue_pv();
        finish_pv<0>();
      }
      store(work, stats);
    });
  }

  CUTGEN_DEVICE int first_column() const { return kHandsOver ? group() * kColumns : 0; }

  CUTGEN_DEVICE void issue_qk(sm90::Accumulators<1, kTileKeys>& scores) {
    sm90::Descriptor<TileQ> const q(shared_.q(), group() * 64);
    sm90::Descriptor<TileK> const k(shared_.template cache<kKeys>(0), 0);
    uint32_t const offset = k_state_.stage * Kernel::Keys::kStageBytes;
    // This is 0. If ptxas knew, it would keep a long head's descriptors of Q in registers, and spill them.
    uint32_t const none = kDim > 256 ? offset & params_.heads >> 31 : 0;
    cute::warpgroup_arrive();
#pragma unroll
    for (int d = 0; d < kDim; d += 16) {
      uint32_t const* const a = q_[d / 16];
      if constexpr (kHoldsQ) sm90::issue<Scores>(scores.block[0], d > 0, a[0], a[1], a[2], a[3], k.at(offset, 0, d));
      else sm90::issue<Scores>(scores.block[0], d > 0, q.at(none, 0, d), k.at(offset, 0, d));
    }
    cute::warpgroup_commit_batch();
  }

  CUTGEN_DEVICE void issue_pv() {
    sm90::Descriptor<TileV> const v(shared_.template cache<kValues>(0), first_column());
    uint32_t const offset = v_state_.stage * Kernel::Values::kStageBytes;
    acc_.fence();
    cute::warpgroup_arrive();
#pragma unroll
    for (int key = 0; key < kTileKeys; key += 16) {
      uint32_t const* const a = probs_ + key / 4;
#pragma unroll
      for (int i = 0; i < kColumns / 2; i += sm90::kAccCount<Values>) {
        sm90::issue<Values>(acc_.block[0] + i, has_acc_ || key > 0, a[0], a[1], a[2], a[3], v.at(offset, 2 * i, key));
      }
    }
    cute::warpgroup_commit_batch();
  }

  // Rescales for the previous softmax. Here it hides behind Q K^T, and its branch does not split that softmax.
  CUTGEN_DEVICE void rescale() {
    if (!has_acc_ || !softmax_.needs_rescale()) return;
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) acc_.block[0][i] *= softmax_.rescale[i / 2 % 2];
  }

  CUTGEN_DEVICE void store(Work const& work, RowStats const (&stats)[2]) const {
    store_row<Kernel, 0>(params_, work, row(), first_column(), stats[0], acc_.block[0]);
    store_row<Kernel, 1>(params_, work, row() + 8, first_column(), stats[1], acc_.block[0]);
  }
};

}  // namespace cutgen::attention
