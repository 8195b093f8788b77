// An M x N input of the epilogue that TMA loads into the stages which follow a tile's last K tile. It arrives while the
// mainloop drains, and takes no registers and no shared memory of its own. Plain C++; staged_input.cuh moves it.
#pragma once

#include <cutgen/epilogue/steps.hpp>
#include <cutgen/sm90/tensor_map.hpp>

namespace cutgen::sm90 {

// `Input` is the index of a 16-bit input, or -1 for none. Its tile is `Lines` of M by `Width` of N, in swizzled panels.
template <int Input, int Lines, int Width, int StageBytes> struct InputTile {
  static constexpr int kInput = Input, kPanelWidth = kSwizzleBytes / 2, kPanelBytes = Lines * kSwizzleBytes;
  static constexpr int kPanels = ceil_div(Width, kPanelWidth), kPanelsPerStage = StageBytes / kPanelBytes;
  static constexpr int kStages = Input < 0 ? 0 : ceil_div(kPanels, kPanelsPerStage);
  static_assert(Input < 0 || Lines <= kMaxBoxRows, "a panel is one box");

  using Map = std::conditional_t<(Input < 0), Empty, CUtensorMap>;
  struct Params {
    int stages, panel_bytes;  // an input that is switched off takes no stages
  };

  static Params bind(Planner& planner, View const* inputs, int lines, Map& map) {
    if constexpr (Input >= 0) {
      if (!inputs[Input].data) return {};
      map = encode(planner, inputs[Input], kPanelWidth, lines);
    }
    return {kStages, lines * kSwizzleBytes};
  }
};

}  // namespace cutgen::sm90
