// Block scales for CollectiveBuilder's FP8 mainloop.
#pragma once

#include <cutgen/gemm/sm90/builder_promotion.cuh>

namespace cutgen::gemm {

// One operand's scales, as (rows, K, batch). With no static stride, CUTLASS loads them by cp.async, from any view.
template <int Rows> struct ScaleLayout {
  template <class Each, class Count> using Axis = cute::tuple<Each, Count>;
  using Type = cute::Layout<cute::Shape<Axis<cute::Int<Rows>, int>, Axis<cute::Int<kScaleBlock>, int>, int>,
                            cute::Stride<Axis<cute::_0, int64_t>, Axis<cute::_0, int64_t>, int64_t>>;
};

// The builder always fills shared memory with stages. This rebuilds its mainloop with a given number.
template <class Mainloop, int Stages> struct WithStages;
template <int Given, class Cluster, class Schedule, class... Rest, int Stages>
struct WithStages<cutlass::gemm::collective::CollectiveMma<
                      cutlass::gemm::MainloopSm90TmaGmmaWarpSpecializedBlockwiseFP8<Given, Cluster, Schedule>, Rest...>,
                  Stages> {
  using Type = cutlass::gemm::collective::CollectiveMma<
      cutlass::gemm::MainloopSm90TmaGmmaWarpSpecializedBlockwiseFP8<Stages, Cluster, Schedule>, Rest...>;
};

static __device__ float const kUnitScale = 1;

// An operand without block scales reads one scale of 1 for every block.
template <class Base, bool kOfA, bool kOfB> struct WithBlockScales : Base {
  template <class Layout> static void bind(View const& scales, View const& operand, float const*& to, Layout& layout) {
    auto const rows = cute::get<0, 0>(layout.shape());
    to = reinterpret_cast<float const*>(scales.data);
    layout = {{{rows, int(ceil_div(operand.rows, int(rows)))},
               {{}, int(ceil_div(operand.cols, kScaleBlock))},
               int(operand.batch)},
              {{{}, scales.row_stride}, {{}, scales.col_stride}, scales.batch_stride}};
  }

  // The cooperative kernel's warp that loads scales has no dependency wait of its own, so every warp waits here.
  template <class Shape> CUTGEN_DEVICE auto load_init(Shape const& shape, typename Base::Params const& params) const {
    wait_for_previous_kernel();
    auto inputs = Base::load_init(shape, params);
    if constexpr (!kOfA) cute::get<2>(inputs).data() = cute::make_gmem_ptr(&kUnitScale);
    if constexpr (!kOfB) cute::get<3>(inputs).data() = cute::make_gmem_ptr(&kUnitScale);
    return inputs;
  }
};

}  // namespace cutgen::gemm
