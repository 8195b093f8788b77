// Hopper's loads and K loop for a decoded weight. TMA brings it as it is stored, and each warp converts its own rows.
#pragma once

#include <cutgen/formats/decoded/reader.cuh>
#include <cutgen/sm90/mainloop.cuh>

// Where one block's tile of the weight comes from. It is never multicast, and never trimmed.
template <class Format, cutgen::Type T, int Rows, int Depth, int Halves>
struct cutgen::sm90::Source<cutgen::decoded::Tile<Format, T, Rows, Depth, Halves>> {
  using Tile = decoded::Tile<Format, T, Rows, Depth, Halves>;

  typename Tile::Maps const& maps;
  Extent extent;
  int row, batch;  // `row` counts within a half
  sm90::CacheHint hint;

  CUTGEN_DEVICE static Empty boxes(bool) { return {}; }
  CUTGEN_DEVICE static int bytes(bool) { return Tile::kLoadedBytes; }

  // Calls `visit(map, whether it is in the table, byte offset, inner coordinate, outer coordinate)` for each box.
  template <class Visit> CUTGEN_DEVICE void for_each_box(int k_tile, Visit visit) const {
    int const span = uint32_t(k_tile) * Tile::kDepth / Format::kSpan;
#pragma unroll
    for (int half = 0; half < Tile::kHalves; ++half) {
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        visit(&maps.values[half], false, (slab * Tile::kRows + half * Tile::kHalfRows) * Tile::kLineBytes,
              (k_tile * Tile::kSlabs + slab) * Tile::kLineElements, row);
      }
      int const table = half * Tile::kHalfTableBytes;
      if constexpr (Format::kEntryBytes > 0) visit(&maps.scales[half], true, table, row, span);
      if constexpr (Format::kHasZeros) visit(&maps.zeros[half], true, table + Tile::kZeroOffset, row, span);
    }
  }

  CUTGEN_DEVICE void load(int k_tile, char* values, char* table, uint64_t* barrier) const {
    for_each_box(k_tile, [&](CUtensorMap const* map, bool in_table, int offset, int inner, int outer) {
      cute::SM90_TMA_LOAD_3D::copy(map, barrier, uint64_t(hint), (in_table ? table : values) + offset, inner, outer,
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

namespace cutgen::decoded {

// One warpgroup's loop over a tile's K. Shared memory is every stage's values and tokens, then every stage's table of
// scales and zero points. `Slices` warpgroups share each row, and take equal parts of each stage's K.
template <class Weights, class Tokens, int Stages, int Blocks, int Slices = 1> class Multiplier {
  using Rows = Reader<Weights>;
  static constexpr int kStageBytes = Weights::kBytes + Tokens::kBytes, kDepth = Weights::kDepth / Slices;

  char const* stages_;
  sm90::Descriptor<Tokens> tokens_;
  Rows readers_[Blocks];

 public:
  CUTGEN_DEVICE static int table_offset(int stage) { return Stages * kStageBytes + stage * Weights::kTableBytes; }

  // The warpgroup's blocks of 64 rows start at `row` in the tile, and lie `stride` apart.
  CUTGEN_DEVICE Multiplier(char const* stages, typename Weights::Maps const& maps, Origin const& origin, int row,
                           int stride, int slice = 0)
      : stages_(stages), tokens_(stages + Weights::kBytes + slice * (Tokens::kBytes / Slices), 0) {
#pragma unroll
    for (int b = 0; b < Blocks; ++b) {
      readers_[b].begin(maps, origin, row + b * stride + threadIdx.x / 32 % 4 * 16, slice * kDepth);
    }
  }

  // Sets `acc` to the product over `k_tiles` K tiles, at least one. While one batch
  // of wgmmas runs, the next one's weights are converted into a second set of registers.
  template <class Instruction, class Acc, class Wait, class Release>
  CUTGEN_DEVICE void run(Acc& acc, sm90::PipelineState<Stages>& state, int k_tiles, Wait wait, Release release) {
    constexpr int kBatch =
        Blocks > 1 && Acc::kPerBlock > 32 ? 1 : 2;  // wgmmas for each block, as far as registers allow
    int previous = 0, i = 0;
    acc.for_each([](float& value) { value = 0; });
    acc.fence();
#pragma unroll 1
    do {
      char const *const values = stages_ + state.stage * kStageBytes, *const table =
                                                                          stages_ + table_offset(state.stage);
      uint64_t const tokens = tokens_.at(state.stage * kStageBytes, 0, 0);  // adding to it is one instruction
      typename Rows::Raw raw[kDepth / Rows::kDepth][Blocks];
      auto const read = [&](auto at) {
#pragma unroll
        for (int b = 0; b < Blocks; ++b) readers_[b].template read<at * Rows::kDepth>(values, table, raw[at][b]);
      };
      wait();
      read(Index<0>{});
      static_for<kDepth / (16 * kBatch)>([&](auto step) {
        constexpr int K = decltype(step)::value * 16 * kBatch, kAt = K / Rows::kDepth;
        if constexpr (K % Rows::kDepth == 0 && K + Rows::kDepth < kDepth) read(Index<kAt + 1>{});
        Operand operands[kBatch][Blocks];
        static_for<kBatch * Blocks>([&](auto j) {
          constexpr int kBlock = j % Blocks, kPart = j / Blocks;
          Operand& own = operands[kPart][kBlock];
          readers_[kBlock].template convert<K + 16 * kPart>(raw[kAt][kBlock], own);
          for (uint32_t& pair : own) cute::warpgroup_fence_operand(pair);  // keeps it ahead of wgmma's fence
        });
        if constexpr (K + 16 * kBatch == kDepth) sm90::finish_reading_stage();  // here no load is left to wait for
        cute::warpgroup_arrive();
#pragma unroll
        for (int j = 0; j < kBatch * Blocks; ++j) {
          int const k = K + j / Blocks * 16;
          Operand const& a = operands[j / Blocks][j % Blocks];
          sm90::issue<Instruction>(acc.block[j % Blocks], true, a[0], a[1], a[2], a[3],
                                   tokens + tokens_.offset(0, k) / 16);
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (K == 0 && i > 0) release(previous);
      });
      previous = state.stage;
#pragma unroll
      for (Rows& reader : readers_) reader.end_k_tile();
      state.advance();
    } while (++i < k_tiles);
    cute::warpgroup_wait<0>();
    acc.fence();
    release(previous);
    acc.for_each([](float& value) { value *= Rows::kFactor; });
  }
};

}  // namespace cutgen::decoded
