// The warps that compute a tile of 16 rows, for decode. With so few rows wgmma would mostly multiply padding, and one
// warp would do the whole softmax. Here each warp takes its own keys of every KV tile with mma.sync, and keeps its own
// softmax. The warps' results are combined once, at the end of a piece of work.
#pragma once

#include <cutgen/attention/results.cuh>

namespace cutgen::attention {

template <class Kernel> class MmaSyncConsumer {
  using Spec = typename Kernel::Spec;
  // One instruction widens FP8 to fp16, and it takes four to reach bf16. So an FP8 cache is multiplied in fp16.
  static constexpr Type kType = Kernel::kFp8 ? Type::fp16 : Spec::kType;
  using Product = sm80::Product<kType, kType, Type::fp32>;
  static constexpr int kDim = Kernel::Keys::kPadded, kDimV = Kernel::Values::kPadded;
  static constexpr int kTileKeys = Kernel::kTileKeys, kWarps = Kernel::kConsumerWarps;
  static constexpr int kKeysEach = Kernel::kWarpKeys, kSixteens = kKeysEach / 16;

 public:
  CUTGEN_DEVICE MmaSyncConsumer(typename Kernel::Params const& params, Shared<Kernel> shared, int warp)
      : params_(params), shared_(shared), warp_(warp), softmax_(params) {}

  CUTGEN_DEVICE void run() {
    shared_.for_each_work([&](Work const& work) {
      softmax_.start(work, lane_ / 4);
      for (Product& acc : acc_) acc = {};
      read_q();
      int const begin = Spec::kWindow ? uniform(work.live_begin) : 0, end = uniform(work.length);
      int key = uniform(work.first_key) + kKeysEach * warp_;
#pragma unroll 1
      for (int kv_tile = uniform(work.kv_tiles); kv_tile; --kv_tile, key += kTileKeys, state_.advance()) {
        float scores[kKeysEach / 2];
        multiply_keys(scores);
        softmax_.update(scores, key);
        if (softmax_.needs_rescale()) {
#pragma unroll
          for (int i = 0; i < kDimV / 2; ++i) acc_[i / 4].c[i % 4] *= softmax_.rescale[i / 2 % 2];
        }
        if (key < begin || key + kKeysEach > end) multiply_values<true>(scores, begin - key, end - key);
        else multiply_values<false>(scores, 0, kKeysEach);
      }
      join(work);
    });
  }

 private:
  typename Kernel::Params const& params_;
  Shared<Kernel> shared_;
  int warp_, lane_ = threadIdx.x % 32;
  Softmax<Kernel, kKeysEach> softmax_;
  Product acc_[kDimV / 8];
  uint32_t q_[kDim / 16][4];
  float q_units_[2];  // what a 1 stands for in each of this thread's rows of Q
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
    if constexpr (kType != Spec::kType) narrow_q<0>(), narrow_q<1>();
  }

  // Converts a row from bf16 to fp16, times the power of two that brings its largest element just under 2^15. Only an
  // element below 2^-31 of that one loses bits.
  template <int H> CUTGEN_DEVICE void narrow_q() {
    uint32_t largest = 0;
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) largest = __vmaxu2(largest, q_[i / 2][H + i % 2 * 2] & 0x7fff7fff);
    uint32_t const exponent = reduce_lanes<4, true>(max(largest & 0xffff, largest >> 16), max<uint32_t>) >> 7;
    uint32_t const unit = max(exponent, 16u) - 14;
    float const factor = __uint_as_float(254 - unit << 23);
    q_units_[H] = __uint_as_float(unit << 23);
#pragma unroll
    for (int i = 0; i < kDim / 8; ++i) {
      uint32_t& two = q_[i / 2][H + i % 2 * 2];
      two = packed<kType>(__uint_as_float(two << 16) * factor, __uint_as_float(two & 0xffff0000) * factor);
    }
  }

  // Calls `use(s, i, words, chunks)` for the one or two 16-byte chunks of the head from `i` on. Word 2 * j + h is of
  // chunk i + j, and of the keys from 16 * s + 8 * h on among the warp's.
  template <Side S, class Use> CUTGEN_DEVICE void read(Use use) const {
    using Head = typename Kernel::template HeadOf<S>;
    constexpr int kChunks = Head::kPadded * size_of(Spec::kTypeCache) / 16;
    shared_.template stages<S>().wait(state_);
    char const* const stage = shared_.template cache<S>(state_.stage);
#pragma unroll
    for (int i = 0; i < kChunks; i += 2) {
#pragma unroll
      for (int s = 0; s < kSixteens; ++s) {
        uint32_t words[4];
        int const row = kKeysEach * warp_ + 16 * s + lane_ % 16;
        sm80::load_matrices<S == kValues>(stage + chunk_at<kTileKeys, Head::kLoadBytes>(row, i + lane_ / 16), words);
        use(s, i, words, min(kChunks - i, 2));
      }
    }
    sm90::finish_reading_stage();
    shared_.template stages<S>().release(state_.stage, {});
  }

  CUTGEN_DEVICE static uint32_t wide(uint16_t two) { return widened<Spec, kType>(two); }

  CUTGEN_DEVICE void multiply_keys(float (&scores)[kKeysEach / 2]) const {
    constexpr int kChains = 2 / kSixteens;  // of additions for each 8 keys, so that four can overlap
    Product parts[2 * kSixteens][kChains];
    read<kKeys>([&](int s, int i, uint32_t const(&words)[4], int chunks) {
#pragma unroll
      for (int h = 0; h < 2; ++h) {
        if constexpr (Kernel::kFp8) {
#pragma unroll
          for (int j = 0; j < chunks; ++j) {
            parts[2 * s + h][j % kChains].add(q_[i + j], wide(words[2 * j + h]), wide(words[2 * j + h] >> 16));
          }
        } else {
          parts[2 * s + h][i / 2 % kChains].add(q_[i / 2], words[h], words[h + 2]);
        }
      }
    });
#pragma unroll
    for (int i = 0; i < kKeysEach / 2; ++i) {
      scores[i] = kChains > 1 ? parts[i / 4][0][i % 4] + parts[i / 4][kChains - 1][i % 4] : parts[i / 4][0][i % 4];
      if constexpr (kType != Spec::kType) scores[i] *= q_units_[i / 2 % 2];
    }
  }

  // A zero probability would not stop a NaN, so where the keys are `kCut`, values outside `begin` to `end` are zeroed.
  // In FP8, a chunk's even elements go to one product and its odd ones to the next.
  template <bool kCut> CUTGEN_DEVICE void multiply_values(float const (&scores)[kKeysEach / 2], int begin, int end) {
    uint32_t probs[kSixteens][4], live[2 * kSixteens]{};
#pragma unroll
    for (int i = 0; i < 4 * kSixteens; ++i) {
      int const key = i / 2 * 8 + lane_ % 4 * 2 + i % 2;
      probs[i / 4][i % 4] = packed<kType>(scores[2 * i], scores[2 * i + 1]);
      if (!kCut || (key >= begin && key < end)) live[i / 2] |= 0xffffu << i % 2 * 16;
    }
    read<kValues>([&](int s, int i, uint32_t const(&words)[4], int chunks) {
#pragma unroll
      for (int j = 0; j < chunks; ++j) {
        uint32_t const low = words[2 * j] & live[2 * s], high = words[2 * j + 1] & live[2 * s + 1];
        if constexpr (Kernel::kFp8) {
          uint32_t const first = __byte_perm(low, 0, 0x3120), second = __byte_perm(high, 0, 0x3120);
          acc_[2 * (i + j)].add(probs[s], wide(first), wide(second));
          acc_[2 * (i + j) + 1].add(probs[s], wide(first >> 16), wide(second >> 16));
        } else {
          acc_[i + j].add(probs[s], low, high);
        }
      }
    });
  }

  // Adds the warps' accumulators in their order, through shared memory, and stores the rows.
  CUTGEN_DEVICE void join(Work const& work) const {
    using Barrier = cutlass::arch::NamedBarrier;
    constexpr int kRows = Kernel::kJoinedRows;
    int const rows = uniform(work.tokens) * params_.batch.pack;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      RowStats const row_stats = softmax_.row_stats(h);
#pragma unroll 1
      for (int first = 8 * h; first < min(8 * h + 8, rows); first += kRows) {
        Barrier::sync(32 * kWarps, 0);  // the previous rows have been read
        if (lane_ / 4 / kRows == first % 8 / kRows) put(shared_.acc(warp_, lane_ / 4 % kRows), h, row_stats);
        Barrier::sync(32 * kWarps, 0);  // these rows have been written
        add_and_store(work, first, min(rows - first, kRows));
      }
    }
  }

  // Writes this thread's part of its row `h`.
  CUTGEN_DEVICE void put(float* to, int h, RowStats row_stats) const {
    if (lane_ % 4 == 0) *reinterpret_cast<RowStats*>(to + kDimV) = row_stats;
#pragma unroll
    for (int i = 0; i < kDimV / 8; ++i) {
      if constexpr (Kernel::kFp8) {
        int const own = 2 * h + i % 2;
        *reinterpret_cast<float2*>(to + i / 2 * 16 + lane_ % 4 * 4 + i % 2 * 2) = {acc_[i & ~1][own], acc_[i | 1][own]};
      } else {
        *reinterpret_cast<float2*>(to + i * 8 + lane_ % 4 * 2) = {acc_[i][2 * h], acc_[i][2 * h + 1]};
      }
    }
  }

  CUTGEN_DEVICE void add_and_store(Work const& work, int first, int rows) const {
    constexpr int kRowTasks = Kernel::kDimV / 4;
    for (int task = threadIdx.x; task < rows * kRowTasks; task += 32 * kWarps) {
      int const row = task / kRowTasks, col = task % kRowTasks * 4;
      auto const part = [&](int warp) { return *reinterpret_cast<RowStats const*>(shared_.acc(warp, row) + kDimV); };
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
      RowOutput<Kernel> const end(params_, work, first + row, row_stats, col == 0);
      if (!end.is_real) continue;
      int const element = Kernel::Values::element_in(col);
      if (end.is_partial) *reinterpret_cast<float4*>(end.partial + element) = times(acc, end.factor);
      else HeadOutput<Spec>(params_.output, end.token, end.head).store(element, times(acc, end.factor));
    }
  }
};

}  // namespace cutgen::attention
