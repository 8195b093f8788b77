// The warps that compute a tile of 16 rows, for decode. With so few rows wgmma would mostly multiply padding, and one
// warp would do the whole softmax. Here each warp takes 16 keys of every KV tile with mma.sync, and keeps its own
// softmax. The warps' results are combined once, at the end of a piece of work.
#pragma once

#include <cutgen/attention/results.cuh>

namespace cutgen::attention {

template <class Kernel> class MmaSyncConsumer {
  using Spec = typename Kernel::Spec;
  using Product = sm80::Product<Spec::kType, Spec::kType, Type::fp32>;
  static constexpr int kDim = Kernel::kDim, kTileKeys = Kernel::kTileKeys, kWarps = Kernel::kConsumerWarps;
  static constexpr int kLoads = kDim * size_of(Spec::kTypeCache) / 32;  // each of 16 keys by 32 bytes

 public:
  CUTGEN_DEVICE MmaSyncConsumer(typename Kernel::Params const& params, Shared<Kernel> shared, int warp)
      : params_(params), shared_(shared), warp_(warp), softmax_(params) {}

  CUTGEN_DEVICE void run() {
    shared_.for_each_work([&](Work const& work) {
      softmax_.start(work, lane_ / 4);
      for (Product& acc : acc_) acc = {};
      read_q();
      int const begin = work.live_begin, end = work.length;
      int key = work.first_key + 16 * warp_;
#pragma unroll 1
      for (int kv_tile = uniform(work.kv_tiles); kv_tile; --kv_tile, key += kTileKeys, state_.advance()) {
        float scores[8];
        multiply_keys(scores);
        softmax_.update(scores, key);
        if (softmax_.needs_rescale()) {
#pragma unroll
          for (int i = 0; i < kDim / 2; ++i) acc_[i / 4].c[i % 4] *= softmax_.rescale[i / 2 % 2];
        }
        multiply_values(scores, begin - key, end - key);
      }
      join(work);
    });
  }

 private:
  typename Kernel::Params const& params_;
  Shared<Kernel> shared_;
  int warp_, lane_ = threadIdx.x % 32;
  Softmax<Kernel, 16> softmax_;
  Product acc_[kDim / 8];
  uint32_t q_[kDim / 16][4];
  sm90::PipelineState<1> q_state_;
  sm90::PipelineState<Kernel::kStages> state_;

  // Of each 16 FP8 elements of a key, ldmatrix gives a thread four neighbours. Q is then read in the same order.
  CUTGEN_DEVICE void read_q() {
    shared_->q.wait(q_state_);
    q_state_.advance();
    __syncwarp();  // as in Shared::await_work
    if constexpr (Kernel::kFp8) {
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) {
        char const* const chunk = shared_.q() + chunk_at<16>(lane_ / 4 + i % 2 * 8, i / 2 * 2 + lane_ / 2 % 2);
        // One wider load would tie together registers that mma wants apart, and every KV tile would move them.
        auto const* const four = reinterpret_cast<uint32_t const volatile*>(chunk) + lane_ % 2 * 2;
        q_[i / 2][i % 2] = four[0], q_[i / 2][i % 2 + 2] = four[1];
      }
    } else {
      shared_.read_q(0, q_);
    }
    sm90::finish_reading_stage();
    shared_->q.release(0, {});
  }

  // Calls `use(i, words)` for each 32 bytes of the head. Word 2 * j + h is of its chunk j, and of keys 8 * h onwards.
  template <Side kSide, class Use> CUTGEN_DEVICE void read(Use use) const {
    shared_->cache[kSide].wait(state_);
    char const* const stage = shared_.cache(kSide, state_.stage);
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      uint32_t words[4];
      sm80::load_matrices<kSide == kValues>(
          stage + chunk_at<kTileKeys, Kernel::kLoadBytes>(16 * warp_ + lane_ % 16, 2 * i + lane_ / 16), words);
      use(i, words);
    }
    sm90::finish_reading_stage();
    shared_->cache[kSide].release(state_.stage, {});
  }

  CUTGEN_DEVICE void multiply_keys(float (&scores)[8]) const {
    Product parts[2][2];  // of each 8 keys; two chains of additions are shorter than one
    read<kKeys>([&](int i, uint32_t const(&words)[4]) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if constexpr (Kernel::kFp8) {
#pragma unroll
          for (int j = 0; j < 2; ++j) {
            parts[h][j].add(q_[2 * i + j], widened<Spec>(words[2 * j + h]), widened<Spec>(words[2 * j + h] >> 16));
          }
        } else {
          parts[h][i % 2].add(q_[i], words[h], words[h + 2]);
        }
      }
    });
#pragma unroll
    for (int i = 0; i < 8; ++i) scores[i] = parts[i / 4][0][i % 4] + parts[i / 4][1][i % 4];
  }

  // A zero probability would not stop a NaN, so the values outside `begin` to `end` are zeroed.
  // In FP8, a chunk's even elements go to one product and its odd ones to the next.
  CUTGEN_DEVICE void multiply_values(float const (&scores)[8], int begin, int end) {
    uint32_t probs[4], live[2]{};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      int const key = i / 2 * 8 + lane_ % 4 * 2 + i % 2;
      probs[i] = packed<Spec::kType>(scores[2 * i], scores[2 * i + 1]);
      if ((!Spec::kWindow || key >= begin) && key < end) live[i / 2] |= 0xffffu << i % 2 * 16;
    }
    read<kValues>([&](int i, uint32_t const(&words)[4]) {
#pragma unroll
      for (int j = 0; j < 2; ++j) {
        uint32_t const low = words[2 * j] & live[0], high = words[2 * j + 1] & live[1];
        if constexpr (Kernel::kFp8) {
          uint32_t const first = __byte_perm(low, 0, 0x3120), second = __byte_perm(high, 0, 0x3120);
          acc_[4 * i + 2 * j].add(probs, widened<Spec>(first), widened<Spec>(second));
          acc_[4 * i + 2 * j + 1].add(probs, widened<Spec>(first >> 16), widened<Spec>(second >> 16));
        } else {
          acc_[2 * i + j].add(probs, low, high);
        }
      }
    });
  }

  // Adds the warps' accumulators in their order, through shared memory, and stores the rows.
  CUTGEN_DEVICE void join(Work const& work) const {
    using Barrier = cutlass::arch::NamedBarrier;
    int const rows = work.tokens * params_.batch.pack;
    Barrier::sync(32 * kWarps, 0);  // the previous piece's accumulators have been read
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      RowStats const row_stats = softmax_.row_stats(h);
      if (lane_ / 4 + 8 * h >= rows) continue;
      float* const to = shared_.acc(warp_, lane_ / 4 + 8 * h);
      if (lane_ % 4 == 0) *reinterpret_cast<RowStats*>(to + kDim) = row_stats;
#pragma unroll
      for (int i = 0; i < kDim / 8; ++i) {
        if constexpr (Kernel::kFp8) {
          int const own = 2 * h + i % 2;
          *reinterpret_cast<float2*>(to + i / 2 * 16 + lane_ % 4 * 4 + i % 2 * 2) = {acc_[i & ~1][own],
                                                                                     acc_[i | 1][own]};
        } else {
          *reinterpret_cast<float2*>(to + i * 8 + lane_ % 4 * 2) = {acc_[i][2 * h], acc_[i][2 * h + 1]};
        }
      }
    }
    Barrier::sync(32 * kWarps, 0);  // this piece's accumulators have been written
    for (int task = threadIdx.x; task < rows * kDim / 4; task += 32 * kWarps) {
      int const row = task / (kDim / 4), col = task % (kDim / 4) * 4;
      auto const part = [&](int warp) { return *reinterpret_cast<RowStats const*>(shared_.acc(warp, row) + kDim); };
      RowStats row_stats{-INFINITY, 0.0f};
      float4 acc{};
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) row_stats.row_max = fmaxf(row_stats.row_max, part(warp).row_max);
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        float const weight = decay(part(warp).row_max, row_stats.row_max);
        row_stats.sum = fmaf(weight, part(warp).sum, row_stats.sum);
        acc = added(acc, weight, *reinterpret_cast<float4 const*>(shared_.acc(warp, row) + col));
      }
      RowOutput<Kernel> const end(params_, work, row, row_stats, col == 0);
      if (!end.is_real) continue;
      if (end.is_partial) *reinterpret_cast<float4*>(end.partial + Kernel::element_in(col)) = times(acc, end.factor);
      else
        store_four<Spec::kType>(params_.output, end.token, end.head, Kernel::element_in(col), times(acc, end.factor));
    }
  }
};

}  // namespace cutgen::attention
