// 2:4 sparse weights, as values and their positions. Plain C++; sparse/ has the packed form and the device code.
#pragma once

#include <cutgen/formats/dense.hpp>
#include <cutgen/formats/sparse/weight.hpp>

namespace cutgen::format {

// B and its metadata are each [half][block of rows][unit along K][a unit's elements].
struct Sparse : Dense {
  static constexpr int kTensors = 1;
  using Bound = sparse::Weight;

  template <class Spec, int Rows, int Depth, bool KMajor, int Multicast>
  using Sm90Tile = sparse::WeightTile<Spec::kTypeB, Rows, Depth, kHalves<Spec>, Multicast>;

  template <class Tile, class Spec> static void bind_tile(Planner&, Operands<Spec> const& operands, Bound& maps) {
    maps = operands.format;
  }

  template <class Spec, class Fold> static bool fold(Call<Spec>&, Fold) { return true; }  // a batch always shares it

  template <class Kernel, class Spec>
  static void bind(Planner& planner, Call<Spec> const& call, Operands<Spec>& operands) {
    using namespace sparse;
    Bound& maps = operands.format;
    if (call.k == 0) Dense::bind<Kernel>(planner, call, operands);
    else gemm::bind_a<Kernel>(planner, call, operands);
    constexpr int kValueBytes = value_bytes(Spec::kTypeB, kUnitDepth), kMetadataBytes = metadata_bytes(kUnitDepth);
    planner.require(call.format_version == kFormat,
                    "b_format is %lld, but this kernel reads sparse format %d; compress the weight again",
                    (long long)call.format_version, kFormat);
    maps.blocks = int(ceil_div(operands.cols(), kUnitRows));
    if (call.k == 0) {
      // A K of 0 becomes one K tile in which A and B are zeros, so that the metadata does not matter.
      char const* const zeros = planner.reserve(kValueBytes);
      planner.clear(zeros, kValueBytes);
      maps.values = maps.metadata = {zeros, 0, 0, 0};
      return;
    }
    maps.values = bind_array(planner, call, operands, "b", call.b, Spec::kTypeB, kValueBytes);
    maps.metadata = bind_array(planner, call, operands, "b_metadata", call.format[0], Type::int32, kMetadataBytes);
  }

 private:
  // Returns where bulk copies can read an array: in place, or else in the workspace.
  template <class Spec>
  static sparse::Units bind_array(Planner& planner, Call<Spec> const& call, Operands<Spec>& operands, char const* name,
                                  cutgen_tensor const& tensor, Type type, int unit_bytes) {
    constexpr int kHalves = gemm::kHalves<Spec>;
    int const size = size_of(type);
    int64_t const units = ceil_div(call.k, sparse::kUnitDepth),
                  half_bytes = kHalves > 1 ? tensor.batch_stride * size : 0;
    auto const half_of = [&](int half) {
      char* const data = static_cast<char*>(tensor.data) + half * half_bytes;
      return View::of({data, tensor.col_stride, 1, tensor.row_stride, 0}, type, units, unit_bytes / size,
                      operands.format.blocks);
    };
    bool readable = true;
    for (int half = 0; half < kHalves; ++half) {
      readable &= operands.written.check_input(planner, name, half_of(half)).tma_can_read(Layout::row_major);
    }
    View const first = half_of(0);
    if (readable) return {first.data, half_bytes, first.batch_stride * size, first.row_stride * size};

    operands.b_is_constant = false;  // the launches before the GEMM write this copy
    View copies[kHalves];
    for (int half = 0; half < kHalves; ++half) copies[half] = stage(planner, half_of(half), Layout::row_major);
    View const& copy = copies[0];
    return {copy.data, copies[kHalves - 1].data - copy.data, copy.batch_stride * size, copy.row_stride * size};
  }
};

}  // namespace cutgen::format
