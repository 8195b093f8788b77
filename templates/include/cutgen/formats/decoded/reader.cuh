// Reads a warp's rows of a stage, and converts them into the registers that wgmma takes as its first operand.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cutgen/formats/decoded/converter.cuh>
#include <cutgen/formats/decoded/tile.hpp>

namespace cutgen::decoded {

using Operand = uint32_t[4];  // a lane's part of one wgmma's weights

// Where a tile starts in the weight. `row` counts within a half.
struct Origin {
  int row, k, batch;
};

// Returns where a row's byte lies in a stage. TMA's swizzle flips bits 4 and up of an offset by its bits 7 and up.
template <class Weights> CUTGEN_DEVICE uint32_t swizzled(int row, int byte) {
  constexpr int kLine = Weights::kLineBytes;
  uint32_t const plain = (byte / kLine * Weights::kRows + row) * kLine + byte % kLine;
  return plain ^ (plain >> 3 & (kLine - 16));
}

// Returns the address that lies `Bytes` further along the row of a swizzled offset.
template <class Weights, int Bytes> CUTGEN_DEVICE char const* further(char const* values, uint32_t offset) {
  constexpr int kLine = Weights::kLineBytes;
  return values + Bytes / kLine * Weights::kRows * kLine + (offset ^ Bytes % kLine);
}

// Follows 16 rows through one tile's K, from `k` on in each stage. This one is for 4-bit formats.
template <class Weights, class Format = typename Weights::Format> class Reader {
  using Convert = Converter<Format, Weights::kType>;
  static constexpr int kChunk = 32;  // four lanes' words hold this much of a row

  uint32_t word_, scale_, zero_;  // this lane's offsets
  Convert converters_[2];         // of its upper and lower row

 public:
  static constexpr int kDepth = 64;  // of one read
  static constexpr float kFactor = Convert::kFactor;

  // The lane's upper and lower row for the first 32 of K, then for the second.
  struct Raw {
    uint32_t words[4];
    Entry<Format> scales[4];
    uint16_t zeros[4];
  };

  CUTGEN_DEVICE void begin(typename Weights::Maps const&, Origin const&, int row, int k) {
    int const lane = threadIdx.x % 32, half = row / Weights::kHalfRows * Weights::kHalfTableBytes;
    int const entry = k / Format::kSpan * Weights::kHalfRows + row % Weights::kHalfRows + lane / 4;
    word_ = swizzled<Weights>(row + lane % 16, k / 2 + lane / 16 * 16);
    scale_ = half + Format::kEntryBytes * entry;
    zero_ = half + Weights::kZeroOffset + entry;
  }

  CUTGEN_DEVICE void end_k_tile() {}

  template <int K> CUTGEN_DEVICE void read(char const* values, char const* table, Raw& into) const {
    auto const* const line = reinterpret_cast<cute::uint128_t const*>(further<Weights, K / 2>(values, word_));
    cute::SM75_U32x4_LDSM_N::copy(*line, into.words[0], into.words[1], into.words[2], into.words[3]);
#pragma unroll
    for (int at = 0; at < 4; ++at) {
      int const k = K + at / 2 * kChunk, entry = k / Format::kSpan * Weights::kHalfRows + at % 2 * 8;
      if (k % Format::kSpan) continue;
      into.scales[at] = reinterpret_cast<Entry<Format> const*>(table + scale_)[entry];
      into.zeros[at] = Format::kHasZeros ? reinterpret_cast<uint8_t const*>(table + zero_)[entry] : 0;
    }
  }

  // Converts the 16 of K from `K` on.
  template <int K> CUTGEN_DEVICE void convert(Raw const& from, Operand& into) {
    constexpr int kWord = K / kChunk * kChunk % Format::kSpan, kPair = K % kChunk / 8;
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      int const at = K / kChunk % 2 * 2 + lower;
      if (K % Format::kSpan == 0) converters_[lower] = Convert(from.scales[at], from.zeros[at]);
      into[lower] = converters_[lower].template pair<kPair>(from.words[at], kWord);
      into[2 + lower] = converters_[lower].template pair<kPair + 1>(from.words[at], kWord);
    }
  }
};

}  // namespace cutgen::decoded
