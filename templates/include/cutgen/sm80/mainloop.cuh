// The multistage mainloop. While one stage is multiplied, cp.async fills the others, and each instruction's fragments
// are read during the one before. Each K tile needs one barrier. A K block is the K of one instruction.
#pragma once

#include <cutgen/sm80/block_scales.cuh>
#include <cutgen/sm80/group_scales.cuh>
#include <cutgen/sm80/operand.cuh>

namespace cutgen::sm80 {

// Every kind of scales has this interface. `fill` copies them into a stage, `read` loads them from it one K block
// ahead, and `begin` prepares them as their K block starts.
struct NoScales {
  CUTGEN_DEVICE NoScales(Empty, Corner const&, Corner const&) {}
  CUTGEN_DEVICE void fill(char*) {}
  CUTGEN_DEVICE void read(char const*, int) {}
  CUTGEN_DEVICE void begin(int) {}
  CUTGEN_DEVICE static float factor(int, int, int) { return 1.0f; }
};

// `Shape` is gemm::Mma. A stage holds its TileA, kHalves of its TileB, and its ScaleTile.
template <class Shape> struct Mainloop {
  using TileA = typename Shape::TileA;
  using TileB = typename Shape::TileB;
  using LoaderA = Loader<TileA, Shape::kThreads>;
  using LoaderB = Loader<TileB, Shape::kThreads>;

  using Scales = std::conditional_t<Shape::kPacked, GroupScales<Shape>,
                                    std::conditional_t<Shape::kBlockScales, BlockScales<Shape>, NoScales>>;

  static constexpr int kStages = Shape::kStages, kStageBytes = Shape::kStageBytes, kHalves = Shape::kHalves;
  static constexpr int kBlocksM = Shape::kWarpM / 16, kPairsN = Shape::kWarpN / 16;
  static constexpr int kKBlocks = Shape::kWarpK * TileA::kSize / kMmaBytes;
  static constexpr int kScalesAt = TileA::kBytes + kHalves * TileB::kBytes;
  static constexpr int kCopies = LoaderA::kCopies + kHalves * LoaderB::kCopies;

  // In a gated kernel, the odd products along N are up's.
  using Acc = Product<TileA::kType, TileB::kType, Shape::kTypeAcc>[kBlocksM][2 * kPairsN];

  char* smem;
  LoaderA load_a;
  LoaderB load_b[kHalves];
  Reader<TileA, kBlocksM, 1, false> read_a;
  Reader<TileB, kPairsN, kHalves, true> read_b;
  Scales scales;
  uint32_t a[2][kBlocksM][4], b[2][kPairsN][4];  // a packed B is read into b[0], and used from b[1] for 4 K blocks
  uint32_t reading, filling;                     // byte offsets of the two stages

  // Issues one of `parts` parts of a stage's copies.
  template <bool kGuarded> CUTGEN_DEVICE void fill(int part, int parts) {
    char* const stage = smem + filling;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i * parts / kCopies != part) continue;
      int const half = (i - LoaderA::kCopies) / LoaderB::kCopies, index = (i - LoaderA::kCopies) % LoaderB::kCopies;
      if (i < LoaderA::kCopies) load_a.template copy<kGuarded>(stage, i);
      else load_b[half].template copy<kGuarded>(stage + TileA::kBytes + half * TileB::kBytes, index);
    }
    if (part == 0) scales.fill(stage + kScalesAt);
  }

  CUTGEN_DEVICE void end_fill() {
    commit_copies();
    load_a.advance();
#pragma unroll
    for (LoaderB& half : load_b) half.advance();
  }

  CUTGEN_DEVICE void wait_for_stage() {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // everyone's copies into the next stage have landed, and everyone has read the last one
  }

  CUTGEN_DEVICE void read(int k_block) {
    read_a.read(smem + reading, k_block, a[k_block % 2]);
    if (k_block % Shape::kPacking == 0) {
      read_b.read(smem + reading + TileA::kBytes, k_block / Shape::kPacking, b[Shape::kPacked ? 0 : k_block % 2]);
    }
    scales.read(smem + reading + kScalesAt, k_block);
  }

  CUTGEN_DEVICE uint2 fragment_of_b(int n, int k_block) const {
    uint32_t const* const words = b[Shape::kPacked ? 1 : k_block % 2][n / 2] + n % 2 * 2;
    if constexpr (Shape::kPacked) return scales.weights(words, n, k_block);
    else return {words[0], words[1]};
  }

  // Ada's tensor cores accumulate FP8 with only 14 bits. With promotion, the partial accumulators restart after each K
  // tile or 128 of K, whichever comes first, and are then scaled and added in fp32.
  CUTGEN_DEVICE void add(Acc& acc, Acc& partial, int m, int n, int k_block, uint2 of_b) const {
    constexpr int kSlabKBlocks = kScaleBlock / kMmaBytes;
    if constexpr (Shape::Spec::kPromotes) {
      if (k_block % kSlabKBlocks == 0) partial[m][n] = {};
      partial[m][n].add(a[k_block % 2][m], of_b.x, of_b.y);
      if (k_block % kSlabKBlocks < kSlabKBlocks - 1 && k_block < kKBlocks - 1) return;
#pragma unroll
      for (int i = 0; i < 4; ++i) acc[m][n].c[i] = fmaf(partial[m][n].c[i], scales.factor(m, n, i), acc[m][n].c[i]);
    } else {
      acc[m][n].add(a[k_block % 2][m], of_b.x, of_b.y);
    }
  }

  // Multiplies one stage and, if there is `more` of K, refills the one before it.
  template <bool kGuarded> CUTGEN_DEVICE void multiply_stage(Acc& acc, bool more) {
    Acc partial;
#pragma unroll
    for (int k_block = 0; k_block < kKBlocks; ++k_block) {
      scales.begin(k_block);
      if (Shape::kPacked && k_block % Shape::kPacking == 0) {
#pragma unroll
        for (int i = 0; i < 4 * kPairsN; ++i) b[1][i / 4][i % 4] = b[0][i / 4][i % 4];
      }
      read((k_block + 1) % kKBlocks);
      read_a.round(a[k_block % 2]);
      read_b.round(b[k_block % 2]);
#pragma unroll
      for (int n = 0; n < 2 * kPairsN; ++n) {
        uint2 const of_b = fragment_of_b(n, k_block);
#pragma unroll
        for (int i = 0; i < kBlocksM; ++i) {
          int const m = n % 2 ? kBlocksM - 1 - i : i;  // back and forth, so that each product shares an operand
          add(acc, partial, m, n, k_block, of_b);
        }
      }
      if (k_block < kKBlocks - 1 && more) fill<kGuarded>(k_block, kKBlocks - 1);
      if (k_block == kKBlocks - 2) {
        end_fill();
        wait_for_stage();
        filling = reading;
        reading = reading == (kStages - 1) * kStageBytes ? 0 : reading + kStageBytes;
      }
    }
  }

  // Multiplies `k_tiles` K tiles, of which the first `whole` need no guarded copies. Shared memory is free afterwards.
  CUTGEN_DEVICE void multiply(Acc& acc, int k_tiles, int whole) {
    reading = filling = 0;
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage, filling += kStageBytes) {
      if (stage < k_tiles) fill<true>(0, 1);
      end_fill();
    }
    wait_for_stage();
    read(0);
    int next = kStages - 1;
#pragma unroll 1
    for (; next < whole; ++next) multiply_stage<false>(acc, true);
#pragma unroll 1
    for (; next < k_tiles + kStages - 1; ++next) multiply_stage<true>(acc, next < k_tiles);
    __syncthreads();  // everyone has read ahead for the last time, before the epilogue overwrites the stages
    if constexpr (Shape::kPacked) {  // the converter's weights are too small by a power of two
#pragma unroll
      for (int i = 0; i < kBlocksM * kPairsN * 8; ++i) {
        acc[i / 8 / kPairsN][i / 4 % (2 * kPairsN)].c[i % 4] *= Scales::Converter::kFactor;
      }
    }
  }
};

}  // namespace cutgen::sm80
