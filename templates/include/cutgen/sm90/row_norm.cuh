// Normalises rows that are spread over the accumulators of one row of a cluster's blocks.
//
// Each warp sums the squares of its own columns about their own mean, so a mean far larger than the deviation costs no
// accuracy. It sends both to the same warp of every block in the row, and all of them combine the parts in one order.
#pragma once

#include <cutgen/epilogue/reductions.cuh>
#include <cutgen/sm90/pipeline.cuh>

namespace cutgen::sm90 {

template <bool kCentres, int Blocks, int Cols, class Cluster> class RowNorm {
  static constexpr int kRows = 16 * Blocks, kPeers = Cluster::kCols;

 public:
  // Each warp has one. A peer can be one tile ahead but not two, so successive tiles alternate between two buffers.
  struct Mailbox {
    cutlass::arch::ClusterTransactionBarrier filled[2];  // orders the peers' stores before this warp's reads
    float2 parts[2][kPeers][kRows];                      // the mean, and the sum of squares about it

    CUTGEN_DEVICE void init() {
      filled[0].init(1), filled[1].init(1);
      cutlass::arch::fence_barrier_init();
    }
  };

  CUTGEN_DEVICE RowNorm(Mailbox& mailbox, Cluster const& cluster) : mailbox_(mailbox), cluster_(cluster) {}

  // Divides each row by its standard deviation, or its root mean square. `width` is that of the whole row.
  template <class Values> CUTGEN_DEVICE void apply(Values& values, int width, float eps) {
    int const lane = threadIdx.x % 32, half = tiles_ % 2;
    float2 own[2 * Blocks];
#pragma unroll
    for (int r = 0; r < 2 * Blocks; ++r)
      own[r] = measure(values.block[r / 2] + r % 2 * 2, columns_of(cluster_.col, width));
    if constexpr (kPeers > 1) {
      if (lane == 0) mailbox_.filled[half].arrive_and_expect_tx(sizeof mailbox_.parts[0]);
      for (int peer = lane % 4; peer < kPeers; peer += 4) {
#pragma unroll
        for (int r = 0; r < 2 * Blocks; ++r)
          send(own[r], mailbox_.parts[half][cluster_.col][8 * r + lane / 4], half, peer);
      }
      mailbox_.filled[half].wait(tiles_++ / 2 % 2);
    }
#pragma unroll
    for (int r = 0; r < 2 * Blocks; ++r) {
      float2 const whole = kPeers > 1 ? join(half, 8 * r + lane / 4, width) : own[r];
      float const factor = rsqrtf(whole.y / width + eps);
#pragma unroll
      for (int i = 0; i < Cols / 4; ++i) {
        float& value = values.block[r / 2][r % 2 * 2 + i / 2 * 4 + i % 2];
        value = (kCentres ? value - whole.x : value) * factor;
      }
    }
    __syncwarp();  // every lane has read this buffer before any lane lets a peer go on
  }

 private:
  Mailbox& mailbox_;
  Cluster const& cluster_;
  uint32_t tiles_ = 0;

  CUTGEN_DEVICE static int columns_of(int peer, int width) { return min(max(width - peer * Cols, 0), Cols); }

  // This thread has two of every eight columns of `row`.
  CUTGEN_DEVICE static float2 measure(float const* row, int columns) {
    int const end = columns - threadIdx.x % 4 * 2;
    auto const total = [&](auto term) {
      float sums[2]{};
#pragma unroll
      for (int i = 0; i < Cols / 4; ++i) {
        if (i / 2 * 8 + i % 2 < end) sums[i % 2] += term(row[i / 2 * 4 + i % 2]);
      }
      return sum_lanes<4>(sums[0] + sums[1]);
    };
    float const mean = kCentres ? total([](float value) { return value; }) / max(columns, 1) : 0;
    return {mean, total([&](float value) { return (value - mean) * (value - mean); })};
  }

  CUTGEN_DEVICE void send(float2 part, float2& slot, int half, int peer) {
    auto const there = [&](void* own) {
      return cute::set_block_rank(cute::cast_smem_ptr_to_uint(own), cluster_.row + peer * Cluster::kRows);
    };
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32 [%0], {%1, %2}, [%3];" ::"r"(there(&slot)),
        "f"(part.x), "f"(part.y), "r"(there(&mailbox_.filled[half]))
        : "memory");
  }

  CUTGEN_DEVICE float2 join(int half, int row, int width) const {
    float2 parts[kPeers];
    float shift = 0, squares = 0;
#pragma unroll
    for (int peer = 0; peer < kPeers; ++peer) {
      parts[peer] = mailbox_.parts[half][peer][row];
      if (kCentres) shift += (parts[peer].x - parts[0].x) * columns_of(peer, width);
    }
    float const mean = parts[0].x + shift / width;
#pragma unroll
    for (int peer = 0; peer < kPeers; ++peer) {
      float const gap = kCentres ? parts[peer].x - mean : 0;
      squares += parts[peer].y + gap * columns_of(peer, width) * gap;
    }
    return {mean, squares};
  }
};

}  // namespace cutgen::sm90
