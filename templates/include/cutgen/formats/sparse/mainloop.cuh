// The mainloop on the sparse tensor cores. The weights are wgmma's A, and each thread hands it their positions.
#pragma once

#include <cute/arch/mma_sm90_gmma_sparse.hpp>
#include <cutgen/formats/sparse/source.cuh>
#include <cutgen/sm90/mainloop.cuh>

namespace cutgen::sparse {

// A thread has one word of metadata for each 64 of K. In FP8 that serves one instruction. In 16 bits it serves two,
// whose sparsity selectors pick different threads of each quad.
template <class First, class Second = First> struct Instructions {
  using CRegisters = typename First::CRegisters;
  template <int kPart> using Part = std::conditional_t<kPart == 0, First, Second>;
};

// One warpgroup's view of the stages. Each of its products is a block of 64 rows of weights, times all the tokens.
// Accumulators that are twice as wide as the tokens hold a product of gate beside its product of up.
template <class Instruction, class Weights, class Tokens, class Acc> class Products {
  static constexpr int kProductAccs = Tokens::kRows / 2, kSides = Acc::kPerBlock / kProductAccs,
                       kParts = size_of(Weights::kType);

 public:
  static constexpr int kCount = Acc::kBlocks * kSides, kWords = Weights::kDepth / 64, kInstructions = kWords * kParts;
  using Metadata = uint32_t[kCount][kWords];

  CUTGEN_DEVICE Products(char const* stages, int row)
      : values_((cute::cast_smem_ptr_to_uint(stages) + row / kUnitRows * Weights::kValueBytes) / 16 & 0x3fff),
        metadata_(stages + Weights::kBlocks * Weights::kValueBytes + row / kUnitRows * Weights::kMetadataBytes +
                  threadIdx.x % 128 * 4),
        tokens_(stages + Weights::kBytes, 0) {}

  CUTGEN_DEVICE static float* acc_of(Acc& acc, int product) {
    return acc.block[product / kSides] + product % kSides * kProductAccs;
  }

  // `stage` is an offset in bytes.
  CUTGEN_DEVICE void read(uint32_t stage, Metadata& words) const {
#pragma unroll
    for (int i = 0; i < kCount * kWords; ++i) {
      int const offset = block_of(i / kWords) * Weights::kMetadataBytes + i % kWords * metadata_bytes(64);
      words[i / kWords][i % kWords] = *reinterpret_cast<uint32_t const*>(metadata_ + stage + offset);
    }
    sm90::finish_reading_stage();
  }

  // `kIndex` counts a stage's instructions along K.
  template <int kIndex>
  CUTGEN_DEVICE void issue(int product, uint32_t stage, Metadata const& words, float* acc, bool add) const {
    // The values need no swizzle, as the eight rows that wgmma reads together are contiguous. These count 16 bytes.
    constexpr uint64_t kAlongK = kUnitRows, kEightRows = 8;
    constexpr int kDepth = kIndex * 64 / kParts;
    uint32_t const offset = block_of(product) * Weights::kValueBytes + value_bytes(Weights::kType, kDepth);
    uint32_t const low = values_ + stage / 16 + offset / 16 + uint32_t(kAlongK << 16);
    fma<typename Instruction::template Part<kIndex % kParts>>(low | kEightRows << 32, tokens_.at(stage, 0, kDepth),
                                                              words[product][kIndex / kParts], acc, add,
                                                              std::make_integer_sequence<int, kProductAccs>{});
  }

 private:
  uint32_t values_;
  char const* metadata_;
  sm90::Descriptor<Tokens> tokens_;

  CUTGEN_DEVICE static constexpr int block_of(int product) {
    return product / kSides + product % kSides * (Weights::kBlocks / 2);
  }

  template <class Part, int... I>
  CUTGEN_DEVICE static void fma(uint64_t weights, uint64_t tokens, uint32_t word, float* acc, bool add,
                                std::integer_sequence<int, I...>) {
    Part::fma(weights, tokens, acc[I]..., word, cute::SM90::GMMA::ScaleOut(add));
  }
};

// The dense mainloop's producer, with a consumer of its own.
template <class Spec, class Instruction, class Weights, class Tokens, int Stages, class Cluster, class Scales,
          bool kWeightsAreX>
struct Mainloop : sm90::Mainloop<Instruction, Weights, Tokens, Stages, Cluster> {
  using Dense = sm90::Mainloop<Instruction, Weights, Tokens, Stages, Cluster>;
  using Dense::Dense, Dense::kStageBytes, Dense::stages, Dense::pipeline, Dense::cluster, Dense::state;
  static_assert(kWeightsAreX && !Scales::kAny, "only wgmma's A can be sparse, and this loop applies no block scales");

  static constexpr int kPartialAccs = Spec::kPromotes ? Tokens::kRows / 2 : 0;

  // Consumer: has the same contract as sm90::Mainloop::multiply.
  template <class Acc, class Hook> CUTGEN_DEVICE void multiply(Acc& acc, int row, int k_tiles, Hook issued) {
    Products<Instruction, Weights, Tokens, Acc> const products(stages, row);
    if constexpr (Spec::kPromotes) add_promoted(products, acc, k_tiles, issued);
    else add(products, acc, k_tiles, issued);
  }

 private:
  template <class Operands, class Acc, class Hook>
  CUTGEN_DEVICE void add(Operands const& products, Acc& acc, int k_tiles, Hook issued) {
    sm90::InFlight<Acc, (Stages > 3)> in_flight;
    auto const multiply_k_tile = [&](int i) {
      typename Operands::Metadata words;
      pipeline.wait(state);
      products.read(state.stage * kStageBytes, words);
      acc.fence();
      cute::warpgroup_arrive();
      static_for<Operands::kInstructions>([&](auto k) {
        static_for<Operands::kCount>([&](auto p) {
          products.template issue<k>(p, state.stage * kStageBytes, words, Operands::acc_of(acc, p), i > 0 || k > 0);
        });
      });
      cute::warpgroup_commit_batch();
      issued(i);
      in_flight.end_k_tile(acc, i, state.stage, Dense::releaser());
      state.advance();
    };
    // wgmma reads its metadata's registers for as long as it runs, so two K tiles in flight each need their own.
#pragma unroll 1
    for (int i = 0; i < k_tiles; ++i) {
      multiply_k_tile(i);
      if constexpr (decltype(in_flight)::kOverlaps) {
        if (++i == k_tiles) break;
        multiply_k_tile(i);
      }
    }
    in_flight.end_loop(acc, Dense::releaser());
  }

  // The tensor core accumulates FP8 with few bits, so each K tile starts from zero and is then added in fp32. The
  // products run one after another, so that only one needs partial accumulators.
  template <class Operands, class Acc, class Hook>
  CUTGEN_DEVICE void add_promoted(Operands const& products, Acc& acc, int k_tiles, Hook issued) {
    sm90::Accumulators<1, Tokens::kRows> partial;
    acc.for_each([](float& value) { value = 0; });
#pragma unroll 1
    for (int i = 0; i < k_tiles; ++i, state.advance()) {
      typename Operands::Metadata words;
      pipeline.wait(state);
      products.read(state.stage * kStageBytes, words);
      static_for<Operands::kCount>([&](auto p) {
        auto const queue = [&] {
          static_for<Operands::kInstructions>([&](auto k) {
            products.template issue<k>(p, state.stage * kStageBytes, words, partial.block[0], k > 0);
          });
        };
        partial.fence();
        sm90::accumulate_partial(queue, [&] {
          if (p == 0) issued(i);
        });
        partial.fence();
        if constexpr (p == Operands::kCount - 1) pipeline.release(state.stage, cluster);
        sm90::promote<kPartialAccs, false>(Operands::acc_of(acc, p), partial.block[0], [](int) { return float4{}; });
        acc.fence();  // these adds end before the next instruction overwrites what they read
      });
    }
  }
};

}  // namespace cutgen::sparse
