// Moves an InputTile through the pipeline, and from there into the accumulators' layout.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/swizzle.hpp>
#include <cutgen/sm90/mainloop.cuh>
#include <cutgen/sm90/staged_input.hpp>

namespace cutgen::sm90 {

struct NoStagedInput {
  static constexpr int kInput = -1;
  CUTGEN_DEVICE void read(int, int, uint32_t&, uint32_t&) const {}
};

// If `Transposed`, the accumulators' rows run along N.
template <class Tile, class Mainloop, int Stages, bool Transposed> class StagedInput {
  using State = typename Mainloop::State;

  typename Tile::Map const& map_;
  typename Tile::Params const& params_;
  Mainloop& mainloop_;
  int const row_, col_;  // the warp's first, in the tile

 public:
  static constexpr int kInput = Tile::kInput;

  CUTGEN_DEVICE StagedInput(typename Tile::Map const& map, typename Tile::Params const& params, Mainloop& mainloop,
                            int row = 0, int col = 0)
      : map_(map), params_(params), mainloop_(mainloop), row_(row), col_(col) {}

  CUTGEN_DEVICE int stages() const {
    if constexpr (kInput < 0) return 0;
    else return params_.stages;
  }

  // Producer: call it after a tile's last K tile.
  template <class Work> CUTGEN_DEVICE void load(Work const& work) {
    if constexpr (kInput >= 0) {
      int const m = Transposed ? work.col : work.row, n = Transposed ? work.row : work.col;
#pragma unroll 1
      for (int i = 0; i < stages(); ++i, mainloop_.state.advance()) {
        int const first = i * Tile::kPanelsPerStage, count = min(Tile::kPanelsPerStage, Tile::kPanels - first);
        mainloop_.pipeline.acquire(mainloop_.state, count * params_.panel_bytes);
#pragma unroll 1
        for (int panel = 0; panel < count; ++panel) {
          char* const to = stage(mainloop_.state.stage) + panel * Tile::kPanelBytes;
          cute::SM90_TMA_LOAD_3D::copy(&map_, mainloop_.pipeline.full_barrier(mainloop_.state.stage),
                                       uint64_t(CacheHint::EVICT_NORMAL), to, n + (first + panel) * Tile::kPanelWidth,
                                       m, work.batch);
        }
      }
    }
  }

  // Consumer: waits for the input, which begins `ahead` stages after the mainloop's current one.
  CUTGEN_DEVICE void wait(int ahead = 0) const {
    State state = mainloop_.state;
    state.skip(ahead);
    for (int i = 0; i < stages(); ++i, state.advance()) mainloop_.pipeline.wait(state);
  }

  // Consumer: reads this thread's two pairs in the group of 8 columns from `first` on, in one block of 64 rows.
  CUTGEN_DEVICE void read(int block, int first, uint32_t& upper, uint32_t& lower) const {
    uint32_t const lane = threadIdx.x % 16, row = row_ + 64 * block, col = col_ + first;
    uint32_t const line = Transposed ? col + lane % 8 : row + lane, n = Transposed ? row + lane / 8 * 8 : col;
    uint32_t const panel = (Transposed ? row : col) / Tile::kPanelWidth;
    int const position = mainloop_.state.stage + panel / Tile::kPanelsPerStage;
    char const* const start =
        stage(position < Stages ? position : position - Stages) + panel % Tile::kPanelsPerStage * Tile::kPanelBytes;
    int const byte = cute::Swizzle<3, 4, 3>::apply(line % 8 * kSwizzleBytes + n % Tile::kPanelWidth * 2);
    using Load = std::conditional_t<Transposed, cute::SM75_U16x4_LDSM_T, cute::SM75_U32x2_LDSM_N>;
    Load::copy(*reinterpret_cast<cute::uint128_t const*>(start + line / 8 * kSwizzleAlignment + byte), upper, lower);
  }

  CUTGEN_DEVICE void release() {
    if constexpr (kInput >= 0) finish_reading_stage();
    for (int i = 0; i < stages(); ++i, mainloop_.state.advance())
      mainloop_.pipeline.release(mainloop_.state.stage, mainloop_.cluster);
  }

 private:
  CUTGEN_DEVICE char* stage(int index) const { return mainloop_.stages + index * Mainloop::kStageBytes; }
};

}  // namespace cutgen::sm90
