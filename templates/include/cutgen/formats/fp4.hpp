// e2m1 values with a byte of scale for each group along K: MXFP4's of 32, or NVFP4's of 16. Plain C++; fp4.cuh converts
// them. NVFP4's second scale is an input of the epilogue.
#pragma once

#include <cutgen/formats/decoded.hpp>

namespace cutgen::format {

// An entry has a row's scales for 64 of K, so that one load fetches them all.
template <int GroupSize> struct Fp4 : Nibbles {
  static constexpr int kTensors = 1, kSpan = 64, kEntryBytes = kSpan / GroupSize;

  static cutgen_tensor entries(Planner& planner, Weight const& given) {
    View const bytes = View::of(given.arrays[1], Type::uint8, ceil_div(given.k, kSpan), given.n, given.batch);
    planner.require(!given.k || (bytes.is_aligned_to(kEntryBytes) && bytes.col_stride % kEntryBytes == 0),
                    "each row of %s's last axis must start on a multiple of %d bytes; pass a contiguous copy",
                    given.names[1], kEntryBytes);
    return {bytes.data, bytes.row_stride / kEntryBytes, bytes.col_stride / kEntryBytes,
            bytes.batch_stride / kEntryBytes};
  }
};

}  // namespace cutgen::format
