// TMA tensor maps, and the geometry of the operand tiles that they fill. Plain C++.
#pragma once

#include <cuda.h>

#include <cutgen/core/planner.hpp>
#include <cutgen/core/view.hpp>

namespace cutgen::sm90 {

constexpr int kSwizzleBytes = 128;  // the width of a swizzled row of shared memory
constexpr int kSwizzleAlignment = 8 * kSwizzleBytes;
constexpr int kMaxBoxRows = 256;
constexpr int kStageBarrierBytes = 16;  // a stage's full and empty barriers

// Encodes a map of any rank. `dims` and `box` start with the contiguous axis. `strides` has the others, in bytes.
// A box is at most 128 bytes wide. Promoting its lines to 256 bytes in L2 costs a streamed weight 5% of its bandwidth.
inline CUtensorMap encode(Planner& planner, void* data, Type type, int rank, cuuint64_t const* dims,
                          cuuint64_t const* strides, cuuint32_t const* box, CUtensorMapSwizzle swizzle,
                          CUtensorMapL2promotion promotion = CU_TENSOR_MAP_L2_PROMOTION_L2_128B) {
  cuuint32_t const unit[]{1, 1, 1, 1, 1};
  // As TFLOAT32, TMA rounds fp32 to nearest; wgmma alone would truncate.
  CUtensorMapDataType const element = type == Type::tf32   ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                      : size_of(type) == 4 ? CU_TENSOR_MAP_DATA_TYPE_UINT32
                                      : size_of(type) == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                                           : CU_TENSOR_MAP_DATA_TYPE_UINT8;
  CUtensorMap map{};
  CUresult const result = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(planner.device.encode_tensor_map)(
      &map, element, rank, data, dims, strides, box, unit, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle, promotion,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  planner.require(result == CUDA_SUCCESS, "the driver refused a tensor map (CUDA error %d)", int(result));
  return map;
}

// Coordinates are (column, row, batch) of `view`, whose rows must be contiguous.
inline CUtensorMap encode(Planner& planner, View const& view, int box_cols, int box_rows, CUtensorMapSwizzle swizzle) {
  uint64_t const size = size_of(view.type);
  cuuint64_t const dims[]{uint64_t(view.cols), uint64_t(view.rows), uint64_t(view.batch)};
  cuuint64_t const strides[]{view.pitch(Layout::row_major) * size, view.batch_stride * size};
  cuuint32_t const box[]{uint32_t(box_cols), uint32_t(box_rows), 1};
  return encode(planner, view.data, view.type, 3, dims, strides, box, swizzle);
}

// Encodes the same map, and swizzles the box if it is 128 bytes wide.
inline CUtensorMap encode(Planner& planner, View const& view, int box_cols, int box_rows) {
  bool const is_full = box_cols * size_of(view.type) == kSwizzleBytes;
  return encode(planner, view, box_cols, box_rows, is_full ? CU_TENSOR_MAP_SWIZZLE_128B : CU_TENSOR_MAP_SWIZZLE_NONE);
}

// Returns the width of the boxes that store an extra output, when the main output's tiles are `cols` wide.
CUTGEN_FN constexpr int extra_box_cols(Type extra, Type main, int cols) {
  int box = kSwizzleBytes / max(size_of(extra), size_of(main));
  while (cols % box) box /= 2;
  return box;
}

// One wgmma operand in one pipeline stage: `Rows` rows of M or N, by `Depth` of K.
//
// K-major, it is slabs of [Rows][128 bytes of K]. Otherwise it is panels of [Depth][128 bytes of rows].
// The rows come from `Halves` separate matrices, and `Multicast` blocks each fetch a part and multicast it.
// If it `Narrows`, the planner may use only its first rows.
template <Type T, int Rows, int Depth, bool KMajor, int Halves = 1, int Multicast = 1, bool Narrows = false>
struct OperandTile {
  static constexpr Type kType = T;
  static constexpr bool kKMajor = KMajor, kNarrows = Narrows;
  static constexpr int kRows = Rows, kDepth = Depth, kHalves = Halves, kMulticast = Multicast;
  static constexpr int kWidth = kSwizzleBytes / size_of(T);
  static constexpr int kBytes = Rows * Depth * size_of(T);
  static constexpr int kHalfRows = Rows / Halves;
  // If equal parts could cut a swizzle pattern, the multicast peers alternate, and each fetches whole K tiles.
  static constexpr bool kAlternates = KMajor && (Narrows || Rows % (8 * Multicast) != 0);
  static constexpr int kLeastBoxes = max(Halves, ceil_div(Rows, kMaxBoxRows));
  static constexpr int kBoxRows = KMajor ? Rows / max(kLeastBoxes, kAlternates ? 1 : Multicast) : kWidth;
  static constexpr int kBoxDepth = KMajor ? kWidth : Depth / Multicast;

  static_assert(!Narrows || (KMajor && Halves == 1), "only a single K-major box can narrow");
  static_assert(!KMajor || Depth % kWidth == 0, "tile K must fill whole swizzled rows");
  static_assert(KMajor ? kBoxRows % 8 == 0 : kHalfRows % kWidth == 0 && kBoxDepth % 8 == 0,
                "a box must hold whole 8-row swizzle patterns");

  // TMA fills a row past the edge with zeros, several times more slowly than it loads one. Once every stage holds those
  // zeros, a K-major tile loads only its real rows; `tail` is for the one box that the edge cuts.
  // Any further member would be padded to the size of a map, and a kernel's parameters have no room for that.
  struct Maps {
    CUtensorMap half[Halves], tail[Halves];
  };

  // `rows_by_k` is one half, as (rows, K).
  static void bind(Planner& planner, View const& rows_by_k, Maps& maps, int half = 0, int box_rows = kBoxRows) {
    maps.half[half] = KMajor ? encode(planner, rows_by_k, kBoxDepth, box_rows)
                             : encode(planner, rows_by_k.transposed(), kBoxRows, kBoxDepth);
    int const rest = KMajor ? int(rows_by_k.rows % box_rows) : 0;
    maps.tail[half] = rest ? encode(planner, rows_by_k, kBoxDepth, rest) : maps.half[half];
  }
};

}  // namespace cutgen::sm90
