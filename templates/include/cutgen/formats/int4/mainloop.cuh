// The Hopper mainloop for 4-bit weights: TMA brings them packed, and each warp converts its own rows into the
// registers that wgmma takes as its first operand.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cutgen/formats/int4/convert.cuh>
#include <cutgen/formats/int4/tile.hpp>
#include <cutgen/sm90/mainloop.cuh>

// Where one block's tile of the weight comes from.
template <cutgen::Type T, int Rows, int Depth, int Halves, int Group, bool HasZero>
struct cutgen::sm90::Source<cutgen::w4::PackedTile<T, Rows, Depth, Halves, Group, HasZero>> {
  using Tile = w4::PackedTile<T, Rows, Depth, Halves, Group, HasZero>;

  typename Tile::Maps const& maps;
  int row, batch;  // `row` counts within a half
  sm90::CacheHint hint;

  // Calls `visit(map, whether it is in the table, byte offset, inner coordinate, outer coordinate)` for each box.
  template <class Visit> CUTGEN_DEVICE void for_each_box(int step, Visit visit) const {
    int const group = uint32_t(step) * Tile::kDepth / Tile::kGroup;
#pragma unroll
    for (int half = 0; half < Tile::kHalves; ++half) {
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        visit(&maps.words[half], false, (slab * Tile::kRows + half * Tile::kHalfRows) * Tile::kLineBytes,
              (step * Tile::kSlabs + slab) * (Tile::kLineBytes / 4), row);
      }
      visit(&maps.scales[half], true, half * Tile::kHalfTableBytes, row, group);
      if (Tile::kHasZero) visit(&maps.zeros[half], true, half * Tile::kHalfTableBytes + Tile::kZeroOffset, row, group);
    }
  }

  CUTGEN_DEVICE void load(int step, char* words, char* table, uint64_t* signal) const {
    for_each_box(step, [&](CUtensorMap const* map, bool in_table, int offset, int inner, int outer) {
      cute::SM90_TMA_LOAD_3D::copy(map, signal, uint64_t(hint), (in_table ? table : words) + offset, inner, outer,
                                   batch);
    });
  }

  CUTGEN_DEVICE void prefetch_to_l2(int step) const {
    for_each_box(step, [&](CUtensorMap const* map, bool, int, int inner, int outer) {
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(map, inner, outer, batch);
    });
  }

  CUTGEN_DEVICE static void prefetch_maps(typename Tile::Maps const& maps) {
    Source{maps}.for_each_box(0,
                              [](CUtensorMap const* map, bool, int, int, int) { cute::prefetch_tma_descriptor(map); });
  }
};

namespace cutgen::w4 {

using sm90::Source;

// Shared memory is every stage's words and tokens, then every stage's table of scales and zero points.
// `Ways` warpgroups share each row, and take equal parts of each stage's K.
template <class Instruction, class Weights, class Tokens, int Stages, int Ways> struct Mainloop {
  static constexpr int kStageBytes = Weights::kBytes + Tokens::kBytes;
  using Cluster = sm90::ClusterGrid<1, 1>;
  using Barriers = sm90::Pipeline<Stages, Cluster>;
  using Sum = float;
  static constexpr int kProducers = 1;

  char* stages;
  Barriers& pipeline;
  sm90::PipelineState<Stages> cursor;

  CUTGEN_DEVICE Mainloop(char* stages, Barriers& pipeline) : stages(stages), pipeline(pipeline) {}

  // Producer: step `first + i` of K. Tokens past the edge are never loaded: whatever a stage holds in their place
  // reaches only their own sums, which nobody reads.
  CUTGEN_DEVICE void load(Source<Weights> const& weights, sm90::Source<Tokens> const& tokens, int first, int i) {
    int const stage = claim(weights, tokens, first + i);
    load_tokens(tokens, first + i, stage);
  }

  // Producer: as sm90::Mainloop's.
  template <bool kWeightsAreX, class Hook>
  CUTGEN_DEVICE void start(Source<Weights> const& weights, sm90::Source<Tokens> const& tokens, int first, int early,
                           Hook meanwhile) {
#pragma unroll 1
    for (int i = 0; i < early; ++i) claim(weights, tokens, first + i);
    meanwhile();
    wait_for_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < early; ++i) load_tokens(tokens, first + i, i);
  }

  // Consumer: turns `sums`, which are zero, into the product over `steps` steps, at least one, for the weight's rows
  // from `row` on. While one chunk of K multiplies, the next is converted into a second set of registers.
  template <class Sums> CUTGEN_DEVICE void multiply(Sums& sums, int row, int way, int steps) {
    constexpr int kBlocks = Sums::kBlocks, kDepth = Weights::kDepth / Ways;
    Reader<kBlocks> const reader(row + threadIdx.x / 32 % 4 * 16, way * kDepth);
    sm90::Descriptor<Tokens> const descriptor(stages + Weights::kBytes + way * (Tokens::kBytes / Ways), 0);
    int previous = 0;
    sums.fence();
#pragma unroll 1
    for (int i = 0; i < steps; ++i, cursor.advance()) {
      char const *const words = stages + cursor.stage * kStageBytes, *const table = table_of(cursor.stage);
      uint64_t const tokens = descriptor.at(cursor.stage * kStageBytes, 0, 0);  // adding to it is one instruction
      pipeline.wait(cursor);
      Packed packed[kDepth / 64][kBlocks];
      Convert converters[kBlocks][2];
      reader.template read<0>(words, table, packed[0]);
      static_for<kDepth / kChunk>([&](auto chunk) {
        constexpr int K = decltype(chunk)::value * kChunk;
        if constexpr (K % 64 == 0 && K + 64 < kDepth) reader.template read<K + 64>(words, table, packed[K / 64 + 1]);
        Operand operands[kBlocks][2];
#pragma unroll
        for (int b = 0; b < kBlocks; ++b) convert<K>(packed[K / 64][b], converters[b], operands[b]);
        if constexpr (K + kChunk == kDepth) sm90::finish_reading_stage();  // here no load is left to wait for
        cute::warpgroup_arrive();
#pragma unroll
        for (int j = 0; j < 2 * kBlocks; ++j) {
          int const b = j % kBlocks, half = j / kBlocks;
          Operand const& a = operands[b][half];
          sm90::issue<Instruction>(sums.block[b], true, a[0], a[1], a[2], a[3],
                                   tokens + descriptor.offset(0, K + 16 * half) / 16);
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (K == 0 && i > 0) pipeline.release(previous, Cluster());
      });
      previous = cursor.stage;
    }
    cute::warpgroup_wait<0>();
    sums.fence();
    sums.for_each([](float& sum) { sum *= Convert::kFactor; });
  }

 private:
  using Convert = Converter<Weights::kType, Weights::kHasZero>;
  using Operand = uint32_t[4];  // a lane's part of one wgmma's weights
  static constexpr int kChunk = 32;

  // A lane's part of 16 rows by 64 of K: its upper and lower row for the first 32, then for the second.
  struct Packed {
    uint32_t words[4];
    uint16_t scales[4], zeros[4];
  };

  // Reads a warp's rows of a stage. TMA's swizzle flips bits 4 and up of an offset by its bits 7 and up.
  template <int kBlocks> struct Reader {
    uint32_t word[kBlocks], scale[kBlocks], zero[kBlocks];  // this lane's offsets

    CUTGEN_DEVICE Reader(int row, int k) {
      constexpr int kLine = Weights::kLineBytes;
      int const lane = threadIdx.x % 32;
#pragma unroll
      for (int b = 0; b < kBlocks; ++b, row += 64) {
        uint32_t const plain =
            (k / 2 / kLine * Weights::kRows + row + lane % 16) * kLine + k / 2 % kLine + lane / 16 * 16;
        word[b] = plain ^ (plain >> 3 & (kLine - 16));
        int const half = row / Weights::kHalfRows * Weights::kHalfTableBytes;
        int const entry = k / Weights::kGroup * Weights::kHalfRows + row % Weights::kHalfRows + lane / 4;
        scale[b] = half + 2 * entry;
        zero[b] = half + Weights::kZeroOffset + entry;
      }
    }

    template <int K> CUTGEN_DEVICE void read(char const* words, char const* table, Packed (&into)[kBlocks]) const {
      constexpr int kLine = Weights::kLineBytes;
#pragma unroll
      for (int b = 0; b < kBlocks; ++b) {
        char const* const line = words + K / 2 / kLine * Weights::kRows * kLine + (word[b] ^ K / 2 % kLine);
        uint32_t (&to)[4] = into[b].words;
        cute::SM75_U32x4_LDSM_N::copy(*reinterpret_cast<cute::uint128_t const*>(line), to[0], to[1], to[2], to[3]);
#pragma unroll
        for (int at = 0; at < 4; ++at) {
          int const k = K + at / 2 * 32, entry = k / Weights::kGroup * Weights::kHalfRows + at % 2 * 8;
          if (k % Weights::kGroup) continue;
          into[b].scales[at] = reinterpret_cast<uint16_t const*>(table + scale[b])[entry];
          into[b].zeros[at] = Weights::kHasZero ? reinterpret_cast<uint8_t const*>(table + zero[b])[entry] : 0;
        }
      }
    }
  };

  // The chunk at K, for the lane's upper and lower row.
  template <int K> CUTGEN_DEVICE static void convert(Packed const& from, Convert (&converters)[2], Operand (&into)[2]) {
#pragma unroll
    for (int lower = 0; lower < 2; ++lower) {
      int const at = K / kChunk % 2 * 2 + lower;
      if (K % Weights::kGroup == 0) converters[lower] = Convert(from.scales[at], from.zeros[at]);
      static_for<4>([&](auto p) {
        uint32_t& pair = into[p / 2][p % 2 * 2 + lower];
        pair = converters[lower].template pair<p>(from.words[at]);
        cute::warpgroup_fence_operand(pair);  // keeps the conversion ahead of wgmma's fence
      });
    }
  }

  CUTGEN_DEVICE char* table_of(int stage) const { return stages + Stages * kStageBytes + stage * Weights::kTableBytes; }

  // Takes the next stage, and requests its weights.
  CUTGEN_DEVICE int claim(Source<Weights> const& weights, sm90::Source<Tokens> const& tokens, int step) {
    int const stage = cursor.stage;
    pipeline.acquire(cursor, Weights::kLoadedBytes + Tokens::kBytes - tokens.trimmed_bytes());
    weights.load(step, stages + stage * kStageBytes, table_of(stage), pipeline.signal(stage));
    cursor.advance();
    return stage;
  }

  CUTGEN_DEVICE void load_tokens(sm90::Source<Tokens> const& tokens, int step, int stage) {
    tokens.load(step, stages + stage * kStageBytes + Weights::kBytes, pipeline.signal(stage), true);
  }
};

// The mainloop in the form in which a kernel asks for one.
template <int Ways> struct Loop {
  template <class Spec, class Instruction, class Weights, class Tokens, int Stages, class Cluster, class Scales, bool>
  using Of = Mainloop<Instruction, Weights, Tokens, Stages, Ways>;
};

}  // namespace cutgen::w4
