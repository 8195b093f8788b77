// What the formats share whose weights are decoded in registers, to A's type. Plain C++; decoded/ has the device code.
//
// Such a format derives from Decoded, and has these members:
//   kBits, kStored      the width of a value, and the type of the array that holds the values
//   kSpan, kEntryBytes  how much of a row's K has one entry in the table of scales, and the size of that entry
//   kHasZeros           whether a second table has a byte for each span
#pragma once

#include <cutgen/formats/decoded/tile.hpp>
#include <cutgen/formats/dense.hpp>

namespace cutgen::format {

struct Decoded : Dense {
  static constexpr bool kIsDecoded = true, kHasZeros = false;

  struct Bound {
    View scales[2], zeros[2];  // spans of K by N, cut as B is
  };

  // A gated weight is cut in halves, unless it is interleaved and the kernel separates gate from up afterwards.
  template <class Spec, bool kReadsInterleaved>
  static constexpr int kParts = Spec::kGating == gemm::Gating::interleaved && kReadsInterleaved ? 1 : kHalves<Spec>;

  template <class Spec, int Rows, int Depth, bool KMajor, int Multicast, bool kReadsInterleaved = true>
  using Sm90Tile = decoded::Tile<typename Spec::Format, Spec::kTypeA, Rows, Depth, kParts<Spec, kReadsInterleaved>>;

  template <class Tile, class Spec>
  static void bind_tile(Planner& planner, Operands<Spec> const& operands, typename Tile::Maps& maps) {
    for (int h = 0; h < Tile::kHalves; ++h) {
      Tile::bind(planner, operands.b[h].transposed(), operands.format.scales[h], operands.format.zeros[h], maps, h);
    }
  }
};

// Values of 4 bits, with each 32 of a row's K in 4 words.
struct Nibbles : Decoded {
  static constexpr int kBits = 4;
  static constexpr Type kStored = Type::int32;

  // B becomes a column-major matrix of words, and each table a row-major matrix of entries.
  template <class Kernel, class Spec>
  static void bind_weight(Planner& planner, Weight const& given, Operands<Spec>& operands) {
    using Format = typename Spec::Format;
    constexpr int kChunk = 32, kChunkWords = 4, kCut = kParts<Spec, Kernel::kReadsInterleaved>;
    int64_t const k = max(given.k, int64_t(1)), chunks = ceil_div(k, kChunk), spans = ceil_div(k, Format::kSpan);
    auto const bind = [&](int i, cutgen_tensor const& array, Type type, int64_t rows, Layout layout, View(&parts)[2]) {
      bind_parts<kCut>(planner, given, i, View::of(array, type, rows, given.n, given.batch), layout, operands, parts);
    };
    cutgen_tensor const& b = given.arrays[0];
    planner.require(chunks == 1 || b.col_stride == kChunkWords,
                    "%s's last two axes must be contiguous, as cutgen packs them; pass a contiguous copy",
                    given.names[0]);
    bind(0, {b.data, 1, b.row_stride, b.batch_stride}, kStored, chunks * kChunkWords, Layout::col_major, operands.b);
    bind(1, Format::entries(planner, given), Format::kEntryBytes == 2 ? Type::bf16 : Type::int32, spans,
         Layout::row_major, operands.format.scales);
    if (Format::kHasZeros) bind(2, given.arrays[2], Type::int8, spans, Layout::row_major, operands.format.zeros);
  }

  // Returns the table of scales, with strides that count entries.
  static cutgen_tensor entries(Planner&, Weight const& given) { return given.arrays[1]; }
};

}  // namespace cutgen::format
