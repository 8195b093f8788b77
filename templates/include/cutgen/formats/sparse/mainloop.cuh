// The mainloop on the sparse tensor cores. The weights are wgmma's A, and each thread hands it their positions.
#pragma once

#include <cute/arch/mma_sm90_gmma_sparse.hpp>
#include <cutgen/formats/sparse/source.cuh>
#include <cutgen/sm90/mainloop.cuh>

namespace cutgen::sparse {

// A thread has one word of metadata for each 64 of K. In FP8 that is one instruction's. In 16 bits it is two
// instructions', which differ in the two threads of each four whose words they read.
template <class First, class Second = First> struct Instructions {
  using CRegisters = typename First::CRegisters;
  template <int kPart> using Part = std::conditional_t<kPart == 0, First, Second>;
};

// One warpgroup's view of the stages. Each of its products is a block of 64 rows of weights, times all the tokens.
// Sums that are twice as wide as the tokens hold a product of gate beside its product of up.
template <class Instruction, class Weights, class Tokens, class Sums> class Products {
  static constexpr int kSums = Tokens::kRows / 2, kSides = Sums::kPerBlock / kSums, kParts = size_of(Weights::kType);

 public:
  static constexpr int kCount = Sums::kBlocks * kSides, kWords = Weights::kDepth / 64, kInstructions = kWords * kParts;
  using Metadata = uint32_t[kCount][kWords];

  CUTGEN_DEVICE Products(char const* stages, int row)
      : values_((cute::cast_smem_ptr_to_uint(stages) + row / kUnitRows * Weights::kValueBytes) / 16 & 0x3fff),
        metadata_(stages + Weights::kBlocks * Weights::kValueBytes + row / kUnitRows * Weights::kMetadataBytes +
                  threadIdx.x % 128 * 4),
        tokens_(stages + Weights::kBytes, 0) {}

  CUTGEN_DEVICE static float* sums_of(Sums& sums, int product) {
    return sums.block[product / kSides] + product % kSides * kSums;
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
  CUTGEN_DEVICE void issue(int product, uint32_t stage, Metadata const& words, float* sums, bool add) const {
    // The values need no swizzle, as the eight rows that wgmma reads together are contiguous. These count 16 bytes.
    constexpr uint64_t kAlongK = kUnitRows, kEightRows = 8;
    constexpr int kDepth = kIndex * 64 / kParts;
    uint32_t const offset = block_of(product) * Weights::kValueBytes + value_bytes(Weights::kType, kDepth);
    uint32_t const low = values_ + stage / 16 + offset / 16 + uint32_t(kAlongK << 16);
    fma<typename Instruction::template Part<kIndex % kParts>>(low | kEightRows << 32, tokens_.at(stage, 0, kDepth),
                                                              words[product][kIndex / kParts], sums, add,
                                                              std::make_integer_sequence<int, kSums>{});
  }

 private:
  uint32_t values_;
  char const* metadata_;
  sm90::Descriptor<Tokens> tokens_;

  CUTGEN_DEVICE static constexpr int block_of(int product) {
    return product / kSides + product % kSides * (Weights::kBlocks / 2);
  }

  template <class Part, int... I>
  CUTGEN_DEVICE static void fma(uint64_t weights, uint64_t tokens, uint32_t word, float* sums, bool add,
                                std::integer_sequence<int, I...>) {
    Part::fma(weights, tokens, sums[I]..., word, cute::SM90::GMMA::ScaleOut(add));
  }
};

// The dense mainloop's producer, with a consumer of its own.
template <class Spec, class Instruction, class Weights, class Tokens, int Stages, class Cluster, class Scales,
          bool kWeightsAreX>
struct Mainloop : sm90::Mainloop<Instruction, Weights, Tokens, Stages, Cluster> {
  using Dense = sm90::Mainloop<Instruction, Weights, Tokens, Stages, Cluster>;
  using Dense::Dense, Dense::kStageBytes, Dense::stages, Dense::pipeline, Dense::cluster, Dense::cursor;
  static_assert(kWeightsAreX && !Scales::kAny, "only wgmma's A can be sparse, and this loop applies no block scales");

  static constexpr int kShortSums = Spec::kPromotes ? Tokens::kRows / 2 : 0;

  // Consumer: as the dense one's.
  template <class Sums, class Hook> CUTGEN_DEVICE void multiply(Sums& sums, int row, int steps, Hook issued) {
    Products<Instruction, Weights, Tokens, Sums> const products(stages, row);
    if constexpr (Spec::kPromotes) add_promoted(products, sums, steps, issued);
    else add(products, sums, steps, issued);
  }

 private:
  template <class Own, class Sums, class Hook>
  CUTGEN_DEVICE void add(Own const& products, Sums& sums, int steps, Hook issued) {
    sm90::InFlight<Sums, (Stages > 3)> in_flight;
    auto const step = [&](int i) {
      typename Own::Metadata words;
      pipeline.wait(cursor);
      products.read(cursor.stage * kStageBytes, words);
      sums.fence();
      cute::warpgroup_arrive();
      static_for<Own::kInstructions>([&](auto k) {
        static_for<Own::kCount>([&](auto p) {
          products.template issue<k>(p, cursor.stage * kStageBytes, words, Own::sums_of(sums, p), i > 0 || k > 0);
        });
      });
      cute::warpgroup_commit_batch();
      issued(i);
      in_flight.end_step(sums, i, cursor.stage, Dense::releaser());
      cursor.advance();
    };
    // wgmma reads its metadata's registers for as long as it runs, so two steps in flight each need their own.
#pragma unroll 1
    for (int i = 0; i < steps; ++i) {
      step(i);
      if constexpr (decltype(in_flight)::kOverlaps) {
        if (++i == steps) break;
        step(i);
      }
    }
    in_flight.end_loop(sums, Dense::releaser());
  }

  // The tensor core's FP8 sums are short, so each step starts afresh and is added in fp32. Products take turns,
  // which needs spare registers for only one.
  template <class Own, class Sums, class Hook>
  CUTGEN_DEVICE void add_promoted(Own const& products, Sums& sums, int steps, Hook issued) {
    sm90::Accumulators<1, Tokens::kRows> recent;
    sums.for_each([](float& sum) { sum = 0; });
#pragma unroll 1
    for (int i = 0; i < steps; ++i, cursor.advance()) {
      typename Own::Metadata words;
      pipeline.wait(cursor);
      products.read(cursor.stage * kStageBytes, words);
      static_for<Own::kCount>([&](auto p) {
        auto const queue = [&] {
          static_for<Own::kInstructions>([&](auto k) {
            products.template issue<k>(p, cursor.stage * kStageBytes, words, recent.block[0], k > 0);
          });
        };
        recent.fence();
        sm90::accumulate_stretch(queue, [&] {
          if (p == 0) issued(i);
        });
        recent.fence();
        if constexpr (p == Own::kCount - 1) pipeline.release(cursor.stage, cluster);
        sm90::promote<kShortSums, false>(Own::sums_of(sums, p), recent.block[0], [](int) { return float4{}; });
        sums.fence();  // these adds end before the next instruction overwrites what they read
      });
    }
  }
};

}  // namespace cutgen::sparse
