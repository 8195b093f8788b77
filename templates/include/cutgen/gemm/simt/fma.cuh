// The fp32 kernel on CUDA cores. Both levels are pipelined: later K tiles are copied to shared memory while this one is
// multiplied, and the next k's fragments are read into registers while this k's are multiplied.
#pragma once

#include <cutgen/gemm/simt/epilogue.cuh>
#include <cutgen/gemm/simt/operand.cuh>

namespace cutgen::gemm {

template <class Kernel> class SimtBlock {
  using Params = typename Kernel::Params;
  using Epilogue = SimtEpilogue<Kernel>;

  static constexpr int kParts = Kernel::kParts, kDepth = Kernel::kTileK, kStages = Kernel::kStages;
  static constexpr int kDown = Kernel::kWarpRows / Kernel::kPatchRows,
                       kAcross = Kernel::kWarpOutCols / Kernel::kPatchCols;
  static constexpr int kRows = 4 * kDown, kCols = 4 * kAcross * kParts;  // of one thread's accumulators

  using OperandA = SimtOperand<Kernel::kTileRows, kDepth, Kernel::kThreads, Kernel::kLayoutA == Layout::row_major>;
  using OperandB = SimtOperand<Kernel::kOutCols, kDepth, Kernel::kThreads, Kernel::kLayoutB == Layout::col_major>;
  static constexpr int kCopies = OperandA::kCopies + kParts * OperandB::kCopies;

  // Copies are spread over a K tile, because a burst of them holds up the reads of every warp. With two stages they are
  // for the very next K tile, so they all go out in the first half.
  static constexpr int kShares = kStages == 2 ? kDepth / 2 : kDepth - 1;

  struct Fragments {
    float a[kRows], b[kCols];
  };

  OperandA a_;
  OperandB b_[kParts];
  int left_;  // of K, still to be requested
  int warp_row_, warp_col_, lane_row_, lane_col_;
  float acc_[kRows][kCols]{};

  CUTGEN_DEVICE static int offset_of_b(int part) { return kDepth * (Kernel::kPitchA + part * Kernel::kPitchB); }

  // Issues one of `shares` equal parts of the next K tile's copies. The last part commits the group.
  CUTGEN_DEVICE void request(float* stage, int share, int shares) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i * shares / kCopies != share) continue;
      int const in_b = i - OperandA::kCopies, part = in_b / OperandB::kCopies;
      if (in_b < 0) a_.copy(i, stage, left_);
      else b_[part].copy(in_b % OperandB::kCopies, stage + offset_of_b(part), left_);
    }
    if (share != shares - 1) return;
    sm80::commit_copies();
    left_ -= kDepth;
    a_.advance();
#pragma unroll
    for (int part = 0; part < kParts; ++part) b_[part].advance();
  }

  CUTGEN_DEVICE static void read_four(uint32_t from, float* into) {
    float4 const four = simt::read_four(from);
    into[0] = four.x, into[1] = four.y, into[2] = four.z, into[3] = four.w;
  }

  CUTGEN_DEVICE static void read(uint32_t a, uint32_t b, int k, Fragments& into) {
    a += 4 * k * Kernel::kPitchA, b += 4 * k * Kernel::kPitchB;
#pragma unroll
    for (int i = 0; i < kDown; ++i) read_four(a + 4 * i * Kernel::kPatchRows, into.a + 4 * i);
#pragma unroll
    for (int j = 0; j < kAcross * kParts; ++j) {
      read_four(b + 4 * (offset_of_b(j % kParts) + j / kParts * Kernel::kPatchCols), into.b + 4 * j);
    }
  }

  // The order is serpentine, so that each FMA shares an operand with the one before and reads only two registers.
  CUTGEN_DEVICE void multiply(Fragments const& fragments) {
#pragma unroll
    for (int n = 0; n < kRows * kCols; ++n) {
      int const i = n / kCols, j = i % 2 ? kCols - 1 - n % kCols : n % kCols;
      acc_[i][j] = fmaf(fragments.a[i], fragments.b[j], acc_[i][j]);
    }
  }

  CUTGEN_DEVICE void mainloop(float* smem, int k_tiles) {
#pragma unroll
    for (int stage = 0; stage < kStages - 1; ++stage) request(smem + stage * Kernel::kStageFloats, 0, 1);
    sm80::wait_for_copies<kStages - 2>();
    __syncthreads();  // every thread's part of the first K tile has landed

    int reading = 0, filling = (kStages - 1) * Kernel::kStageFloats;
    Fragments fragments[2];
    uint32_t a = simt::shared_address(smem + warp_row_ + lane_row_),
             b = simt::shared_address(smem + warp_col_ + lane_col_);
    read(a, b, 0, fragments[0]);
#pragma unroll 1
    for (; k_tiles > 0; --k_tiles) {
#pragma unroll
      for (int k = 0; k < kDepth; ++k) {
        if (k == kDepth - 1) {
          sm80::wait_for_copies<kStages - 2>();
          __syncthreads();  // the next K tile has landed, and this one's last values are in registers
          filling = reading;
          reading = reading == (kStages - 1) * Kernel::kStageFloats ? 0 : reading + Kernel::kStageFloats;
          a += 4 * (reading - filling), b += 4 * (reading - filling);
        }
        read(a, b, (k + 1) % kDepth, fragments[(k + 1) % 2]);
        if (k < kShares) request(smem + filling, k, kShares);
        multiply(fragments[k % 2]);
      }
    }
    sm80::wait_for_copies<0>();
    __syncthreads();  // no copy or read of a stage is left when the epilogue takes their place
  }

  // The loop stays rolled, so that the epilogue's code is there once however many accumulators a thread holds.
  CUTGEN_DEVICE void finish(Params const& params, float* patch, int top, int left, int batch) const {
#pragma unroll 1
    for (int index = 0; index < kDown * kAcross; ++index) {
      float* const own = patch + Epilogue::slot(0, lane_row_, lane_col_);
      static_for<kDown * kAcross>([&](auto which) {
        constexpr int kIndex = decltype(which)::value;
        if (index != kIndex) return;
#pragma unroll
        for (int n = 0; n < 4 * kParts; ++n) {
          int const part = n / 4, i = n % 4;
          float const* const four = acc_[kIndex / kAcross * 4 + i] + (kIndex % kAcross * kParts + part) * 4;
          // Stored in this order, an accumulator gets a register in the other bank from its element of B.
          *reinterpret_cast<float4*>(own + Epilogue::slot(part, i, 0)) = {four[1], four[0], four[3], four[2]};
        }
      });
      __syncwarp();  // the patch is whole before it is read
      int const row = top + warp_row_ + index / kAcross * Kernel::kPatchRows;
      Epilogue::finish(params, patch, row, left + warp_col_ + index % kAcross * Kernel::kPatchCols, batch);
      __syncwarp();  // the patch has been read before the next replaces it
    }
  }

 public:
  CUTGEN_DEVICE static void run(Params const& params, char* shared) {
    float* const smem = reinterpret_cast<float*>(shared);
    int const warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    TileCoord const tile = params.scheduler[blockIdx.x];
    int const top = tile.row * Kernel::kTileRows, left = tile.col * Kernel::kOutCols;
    int const k = blockIdx.y * params.split_depth;

    SimtBlock block;
    block.warp_row_ = warp / Kernel::kWarpsAcross * Kernel::kWarpRows;
    block.warp_col_ = warp % Kernel::kWarpsAcross * Kernel::kWarpOutCols;
    // Lanes pair up along both axes. A 16-byte read takes half the cycles when neighbouring lanes share its address.
    block.lane_row_ = 4 * (lane / 16 * 2 + lane % 2);
    block.lane_col_ = 4 * (lane / 2 % 8);
    block.left_ = min(params.split_depth, params.depth - k);
    block.a_.start(params.a, top, params.rows, k, tile.batch);
#pragma unroll
    for (int part = 0; part < kParts; ++part) block.b_[part].start(params.b[part], left, params.cols, k, tile.batch);

    wait_for_previous_kernel();
    block.mainloop(smem, ceil_div(block.left_, kDepth));
    // Only the kernel that adds the splits comes in early. Another GEMM's blocks would crowd onto the SMs with room.
    if (params.splits > 1) allow_next_kernel();
    block.finish(params, smem + warp * kParts * Kernel::kPatchFloats, top, left, tile.batch);
  }
};

}  // namespace cutgen::gemm
