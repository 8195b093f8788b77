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
  Extent extent;
  int row, batch;  // `row` counts within a half
  sm90::CacheHint hint;

  // Calls `visit(map, whether it is in the table, byte offset, inner coordinate, outer coordinate)` for each box.
  template <class Visit> CUTGEN_DEVICE void for_each_box(int k_tile, Visit visit) const {
    int const group = uint32_t(k_tile) * Tile::kDepth / Tile::kGroup;
#pragma unroll
    for (int half = 0; half < Tile::kHalves; ++half) {
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        visit(&maps.words[half], false, (slab * Tile::kRows + half * Tile::kHalfRows) * Tile::kLineBytes,
              (k_tile * Tile::kSlabs + slab) * (Tile::kLineBytes / 4), row);
      }
      visit(&maps.scales[half], true, half * Tile::kHalfTableBytes, row, group);
      if (Tile::kHasZero) visit(&maps.zeros[half], true, half * Tile::kHalfTableBytes + Tile::kZeroOffset, row, group);
    }
  }

  CUTGEN_DEVICE void load(int k_tile, char* words, char* table, uint64_t* barrier) const {
    for_each_box(k_tile, [&](CUtensorMap const* map, bool in_table, int offset, int inner, int outer) {
      cute::SM90_TMA_LOAD_3D::copy(map, barrier, uint64_t(hint), (in_table ? table : words) + offset, inner, outer,
                                   batch);
    });
  }

  CUTGEN_DEVICE void prefetch_to_l2(int k_tile) const {
    for_each_box(k_tile, [&](CUtensorMap const* map, bool, int, int inner, int outer) {
      cute::SM90_TMA_LOAD_3D::PREFETCH::copy(map, inner, outer, batch);
    });
  }

  CUTGEN_DEVICE static void prefetch_maps(typename Tile::Maps const& maps, int) {
    Source{maps}.for_each_box(0,
                              [](CUtensorMap const* map, bool, int, int, int) { cute::prefetch_tma_descriptor(map); });
  }
};

namespace cutgen::w4 {

using sm90::Source;

// Shared memory is every stage's words and tokens, then every stage's table of scales and zero points.
// `Slices` warpgroups share each row, and take equal parts of each stage's K.
template <class Instruction, class Weights, class Tokens, int Stages, int Slices> struct Mainloop {
  static constexpr int kStageBytes = Weights::kBytes + Tokens::kBytes;
  using Cluster = sm90::ClusterGrid<1, 1>;
  using Barriers = sm90::Pipeline<Stages, Cluster>;
  using ElementAcc = float;
  static constexpr int kProducers = 1;

  char* stages;
  Barriers& pipeline;
  sm90::PipelineState<Stages> state;

  CUTGEN_DEVICE Mainloop(char* stages, Barriers& pipeline) : stages(stages), pipeline(pipeline) {}

  // Producer: loads K tiles, as sm90::Mainloop::load does. Tokens past the edge are never loaded. Whatever a stage
  // holds in their place reaches only their own accumulators, which are never stored.
  template <class Hook>
  CUTGEN_DEVICE void load(Source<Weights> const& weights, sm90::Source<Tokens> const& tokens, int first, int i, int end,
                          Hook before) {
#pragma unroll 1
    for (; i < end; ++i) {
      before(i);
      load_tokens(tokens, first + i, claim(weights, tokens, first + i));
    }
  }

  // Producer: starts the kernel, as sm90::Mainloop::start does.
  template <bool kWeightsAreX, class Hook>
  CUTGEN_DEVICE void start(Source<Weights> const& weights, sm90::Source<Tokens> const& tokens, int first, int early,
                           Hook overlapped) {
#pragma unroll 1
    for (int i = 0; i < early; ++i) claim(weights, tokens, first + i);
    overlapped();
    wait_for_previous_kernel();
#pragma unroll 1
    for (int i = 0; i < early; ++i) load_tokens(tokens, first + i, i);
  }

  // Consumer: turns `acc`, which must be zero, into the product over `k_tiles` K tiles, at least one, for the weight's
  // rows from `row` on. While one chunk of K multiplies, the next is converted into a second set of registers.
  template <class Acc> CUTGEN_DEVICE void multiply(Acc& acc, int row, int slice, int k_tiles) {
    constexpr int kBlocks = Acc::kBlocks, kDepth = Weights::kDepth / Slices;
    Reader<kBlocks> const reader(row + threadIdx.x / 32 % 4 * 16, slice * kDepth);
    sm90::Descriptor<Tokens> const descriptor(stages + Weights::kBytes + slice * (Tokens::kBytes / Slices), 0);
    int previous = 0;
    acc.fence();
#pragma unroll 1
    for (int i = 0; i < k_tiles; ++i, state.advance()) {
      char const *const words = stages + state.stage * kStageBytes, *const table = table_of(state.stage);
      uint64_t const tokens = descriptor.at(state.stage * kStageBytes, 0, 0);  // adding to it is one instruction
      pipeline.wait(state);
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
          sm90::issue<Instruction>(acc.block[b], true, a[0], a[1], a[2], a[3],
                                   tokens + descriptor.offset(0, K + 16 * half) / 16);
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (K == 0 && i > 0) pipeline.release(previous, Cluster());
      });
      previous = state.stage;
    }
    cute::warpgroup_wait<0>();
    acc.fence();
    acc.for_each([](float& value) { value *= Convert::kFactor; });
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

  // Converts the chunk at K, for the lane's upper and lower row.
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
  CUTGEN_DEVICE int claim(Source<Weights> const& weights, sm90::Source<Tokens> const& tokens, int k_tile) {
    int const stage = state.stage;
    pipeline.acquire(state, Weights::kLoadedBytes + tokens.bytes(true));
    weights.load(k_tile, stages + stage * kStageBytes, table_of(stage), pipeline.full_barrier(stage));
    state.advance();
    return stage;
  }

  CUTGEN_DEVICE void load_tokens(sm90::Source<Tokens> const& tokens, int k_tile, int stage) {
    tokens.load(tokens.boxes(true), k_tile, stages + stage * kStageBytes + Weights::kBytes,
                pipeline.full_barrier(stage));
  }
};

// Adapts Mainloop to the template parameters that SplitBlock gives its loop.
template <int Slices> struct Loop {
  template <class Spec, class Instruction, class Weights, class Tokens, int Stages, class Cluster, class Scales, bool>
  using Of = Mainloop<Instruction, Weights, Tokens, Stages, Slices>;
};

}  // namespace cutgen::w4
