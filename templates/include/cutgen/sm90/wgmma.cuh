// A warpgroup's accumulators, the wgmma that adds to them, and the wait that ends each K tile.
#pragma once

#include <cute/arch/mma_sm90_desc.hpp>
#include <cute/arch/mma_sm90_gmma.hpp>
#include <cutgen/core/types.hpp>

namespace cutgen::sm90 {

// With setmaxnreg, one producer warpgroup and two consumer warpgroups divide an SM's registers like this.
constexpr int kProducerRegisters = 40, kConsumerRegisters = 232;

// One warpgroup's accumulators: `Blocks` blocks of 64 rows. In a block, a thread's element i is at
// row 16 * warp + lane / 4 + 8 * (i / 2 % 2) and column 8 * (i / 4) + 2 * (lane % 4) + i % 2.
template <int Blocks, int Cols, class ElementAcc = float> struct Accumulators {
  static constexpr int kBlocks = Blocks, kPerBlock = Cols / 2;
  ElementAcc block[Blocks][kPerBlock];

  // Visits the first `Count` of each block.
  template <int Count = kPerBlock, class F> CUTGEN_DEVICE void for_each(F visit) {
#pragma unroll
    for (int b = 0; b < Blocks; ++b) {
#pragma unroll
      for (int i = 0; i < Count; ++i) visit(block[b][i]);
    }
  }

  // Stops the compiler from moving a use of the registers across an asynchronous wgmma.
  template <int Count = kPerBlock> CUTGEN_DEVICE void fence() {
    for_each<Count>([](ElementAcc& value) { cute::warpgroup_fence_operand(value); });
  }
};

// How many of a thread's accumulators the instruction writes.
template <class Instruction> constexpr int kAccCount = std::extent_v<typename Instruction::CRegisters>;

// Instructions that differ only in their N, narrowest first. It can stand in for the widest.
template <class Narrowest, class... Wider> struct Widths {
  using CRegisters = typename Widths<Wider...>::CRegisters;
};
template <class Widest> struct Widths<Widest> {
  using CRegisters = typename Widest::CRegisters;
};

// Calls `run` with the narrowest instruction that covers `columns`, or with the only one.
template <class Instruction, class Run> CUTGEN_DEVICE void with_narrowest(Instruction only, int, Run run) { run(only); }
template <class Narrowest, class... Wider, class Run>
CUTGEN_DEVICE void with_narrowest(Widths<Narrowest, Wider...>, int columns, Run run) {
  if constexpr (sizeof...(Wider) > 0) {
    if (columns > 2 * kAccCount<Narrowest>) return with_narrowest(Widths<Wider...>{}, columns, run);
  }
  run(Narrowest{});
}

template <class Instruction, class ElementAcc, int... I, class... Operands>
CUTGEN_DEVICE void issue_spread(ElementAcc* acc, bool add, std::integer_sequence<int, I...>, Operands... operands) {
  Instruction::fma(operands..., acc[I]..., cute::SM90::GMMA::ScaleOut(add));
}

// Issues one wgmma, which overwrites `acc` unless `add`. The operands are A's descriptor or registers, then B's.
template <class Instruction, class ElementAcc, class... Operands>
CUTGEN_DEVICE void issue(ElementAcc* acc, bool add, Operands... operands) {
  issue_spread<Instruction>(acc, add, std::make_integer_sequence<int, kAccCount<Instruction>>{}, operands...);
}

// Waits for each K tile's wgmmas, which write `Count` accumulators of each block, and calls `release` on its stage.
// A tile with up to `Narrow` accumulators is bound by memory, so each stage is released at once. A wider one keeps one
// K tile in flight instead, if it has a stage to spare.
template <class Acc, bool kHasSpareStage, int Count = Acc::kPerBlock, int Narrow = 32> class InFlight {
  int previous_ = 0;

 public:
  static constexpr bool kOverlaps = Acc::kBlocks * Count > Narrow&& kHasSpareStage;

  template <class Release> CUTGEN_DEVICE void end_k_tile(Acc& acc, int k_tile, int stage, Release release) {
    cute::warpgroup_wait<kOverlaps ? 1 : 0>();
    acc.template fence<Count>();
    if (!kOverlaps) release(stage);
    else if (k_tile > 0) release(previous_);
    previous_ = stage;
  }

  template <class Release> CUTGEN_DEVICE void end_loop(Acc& acc, Release release) {
    if constexpr (kOverlaps) {
      cute::warpgroup_wait<0>();
      acc.template fence<Count>();
      release(previous_);
    }
  }
};

// Runs the wgmmas that `issue` queues, and `overlapped` while they are in flight. The tensor core accumulates FP8 with
// only 14 bits, so these cover a short range of K, and `promote` then adds their partial accumulators in fp32.
template <class Issue, class Overlapped> CUTGEN_DEVICE void accumulate_partial(Issue issue, Overlapped overlapped) {
  cute::warpgroup_arrive();
  issue();
  cute::warpgroup_commit_batch();
  overlapped();
  cute::warpgroup_wait<0>();
}

// Adds one instruction's partial accumulators. `factors(j)` gives the scales of the four in the j-th group of columns.
template <int Count, bool kIsScaled, class Factors>
CUTGEN_DEVICE void promote(float* acc, float const* partial, Factors factors) {
#pragma unroll
  for (int j = 0; j < Count / 4; ++j) {
    float4 const of = factors(j);
    float const scales[]{of.x, of.y, of.z, of.w};
#pragma unroll
    for (int i = 4 * j; i < 4 * j + 4; ++i)
      acc[i] = kIsScaled ? fmaf(partial[i], scales[i % 4], acc[i]) : acc[i] + partial[i];
  }
}

// Returns a warp-uniform value in a way that the compiler can see, so that descriptors stay in uniform registers.
CUTGEN_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
CUTGEN_DEVICE int warp_index() { return uniform(threadIdx.x / 32); }

}  // namespace cutgen::sm90
