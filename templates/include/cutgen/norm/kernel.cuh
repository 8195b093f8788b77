// Gather, residual add, norm, and quantisation or row steps, in one launch. blockDim.x threads share each of a block's
// blockDim.y rows.
#pragma once

#include <cutgen/core/pdl.cuh>
#include <cutgen/epilogue/ops.hpp>
#include <cutgen/norm/segment.cuh>

namespace cutgen::norm {

template <class Kernel> struct Block {
  using Spec = typename Kernel::Spec;
  using Params = typename Kernel::Params;

  static constexpr bool kLayer = Spec::kNorm == Kind::layer, kRowScale = Spec::kScaleOut == Scaling::row;
  // Without a mean or a bias, the norm only scales the weighted row, and so its amax. One reduction then finds both.
  static constexpr bool kEarlyAmax = kRowScale && Spec::kNorm == Kind::rms && !Spec::kNormBias;

  Params const& params;
  Row<Kernel> row;
  float eps = 0;
  typename Kernel::ScaleOut scale_out;
  RowState<Kernel> steps;

  CUTGEN_DEVICE explicit Block(Params const& params) : params(params), row(params) {
    allow_next_kernel();  // this one is short, and a GEMM can fetch its weights meanwhile
  }

  CUTGEN_DEVICE void read_scalars() {
    if constexpr (Kernel::kNormalises) eps = row.scalar(params.eps, row.eps);
    if constexpr (Spec::kScaleOut == Scaling::tensor) scale_out.scale = row.scalar(params.out_scale, row.out_scale);
    if constexpr (!Kernel::RowSteps::kIsEmpty) steps.begin(params.steps, row.line, row.exists);
  }

  // A layer's weights are cold, as a whole model has run since their last use. L2 is coherent, so a prefetch is safe.
  template <Type T> CUTGEN_DEVICE void prefetch(char const* vector) const {
#ifdef __CUDA_ARCH__
    constexpr int kLine = 128 / size_of(T);
    if (blockIdx.x != 0 || !row.exists) return;
    for (int col = (threadIdx.y * blockDim.x + threadIdx.x) * kLine; col < row.cols; col += blockDim.x * kLine) {
      asm volatile("prefetch.global.L2 [%0];" ::"l"(vector + int64_t(col) * size_of(T)));
    }
#endif
  }

  CUTGEN_DEVICE void set_row_scale(float amax) {
    scale_out.scale = scale_out.scale_for(amax);
    if (threadIdx.x == 0 && row.exists) *reinterpret_cast<float*>(row.out_scale) = scale_out.scale;
  }

  // LayerNorm's first mean is rounded to fp32, and that error may be large beside the row's deviation. So the second
  // reduction finds the mean of the centred row, as well as the squares.
  struct Moments {
    float mean_error, rstd;
  };

  CUTGEN_DEVICE Moments moments(float squares, float sum) const {
    float const mean_error = kLayer ? sum * params.inverse_cols : 0.0f, mean_square = squares * params.inverse_cols;
    return {mean_error,
            op::rsqrt((kLayer ? op::max(fmaf(-mean_error, mean_error, mean_square), 0.0f) : mean_square) + eps)};
  }

  CUTGEN_DEVICE float mean(float own_sum) const {
    RowReduction<1, false> total{{own_sum}};
    total.over_row();
    return total.sums[0] * params.inverse_cols;
  }

  CUTGEN_DEVICE void find_row_scale(float own_amax) {
    RowReduction<0, true> most{{}, own_amax};
    most.over_row();
    set_row_scale(most.amax);
  }

  // The row, or this block's piece of it, is read once and stays in registers.
  template <bool kAligned> CUTGEN_DEVICE void run_in_registers() {
    using Segment = norm::Segment<Kernel, kAligned, Kernel::kChunks>;
    // Where registers allow, the weights' loads overlap the row's.
    constexpr int kSizes = size_of(Spec::kTypeX) + Spec::kResidual * size_of(Spec::kTypeResidual) +
                           size_of(Spec::kTypeWeight) + Spec::kNormBias * size_of(Spec::kTypeBias);
    constexpr bool kEarlyWeights = Kernel::kNormalises && kAligned && Kernel::kChunks * kSizes <= 20;
    Segment own(params, row, Kernel::kNeedsWholeRows ? 0 : blockIdx.y * Segment::span());
    auto const load_vectors = [&] {
      own.load_weights();
      own.load_biases();
    };
    if (kEarlyWeights && params.weights_are_constant) {
      load_vectors();
    } else if constexpr (kAligned && Kernel::kNormalises) {
      prefetch<Spec::kTypeWeight>(row.weight);
      if constexpr (Spec::kNormBias) prefetch<Spec::kTypeBias>(row.bias);
    }
    wait_for_previous_kernel();
    row.gather(params);
    own.read([&] {
      if (kEarlyWeights && !params.weights_are_constant) load_vectors();
      read_scalars();
    });
    if constexpr (Kernel::kNormalises) {
      if constexpr (!kEarlyWeights) own.load_weights();
      if constexpr (kLayer) own.subtract(mean(own.template sum<false>()));
      RowReduction<1 + kLayer, kEarlyAmax> total{{own.template sum<true>(), own.template sum<false>()}};
      if constexpr (!kLayer) own.apply_weights();
      if constexpr (kEarlyAmax) total.amax = own.amax();
      total.over_row();
      Moments const stats = moments(total.sums[0], total.sums[1]);
      if constexpr (kLayer) {
        own.subtract(stats.mean_error);
        own.apply_weights();
      }
      if constexpr (!kEarlyWeights) own.load_biases();
      own.finish(stats.rstd);
      if constexpr (kEarlyAmax) set_row_scale(total.amax * stats.rstd);
    }
    if constexpr (kRowScale && !kEarlyAmax) find_row_scale(own.amax());
    own.write(scale_out, steps);
  }

  // For rows too wide for registers. Each pass walks along the row, which after the first pass comes from L2.
  template <bool kAligned> CUTGEN_DEVICE void run_wide() {
    using Segment = norm::Segment<Kernel, kAligned, 2>;
    auto const walk = [&](auto is_first, auto&& visit) {
#pragma unroll 1
      for (int start = 0; start < Kernel::padded(params.cols); start += Segment::span()) {
        Segment own(params, row, start);
        if constexpr (decltype(is_first)::value) own.read([] {});
        else own.read_again();
        visit(own);
      }
    };
    wait_for_previous_kernel();
    row.gather(params);
    read_scalars();
    float centre = 0;
    Moments stats{};
    if constexpr (kLayer) {
      walk(std::true_type{}, [&](Segment& own) { centre += own.template sum<false>(); });
      centre = mean(centre);
    }
    if constexpr (Kernel::kNormalises) {
      RowReduction<1 + kLayer, false> total{};
      walk(std::bool_constant<!kLayer>{}, [&](Segment& own) {
        if constexpr (kLayer) own.subtract(centre);
        total.sums[0] += own.template sum<true>();
        total.sums[1] += own.template sum<false>();
      });
      total.over_row();
      stats = moments(total.sums[0], total.sums[1]);
    }
    auto const normalise = [&](Segment& own) {
      if constexpr (kLayer) {
        own.subtract(centre);
        own.subtract(stats.mean_error);
      }
      if constexpr (Kernel::kNormalises) {
        own.load_weights();
        own.apply_weights();
        own.load_biases();
        own.finish(stats.rstd);
      }
    };
    if constexpr (kRowScale) {
      float amax = 0;
      walk(std::bool_constant<!Kernel::kNormalises>{}, [&](Segment& own) {
        normalise(own);
        amax = fmaxf(amax, own.amax());
      });
      find_row_scale(amax);
    }
    walk(std::bool_constant<!Kernel::kNeedsWholeRows>{}, [&](Segment& own) {
      normalise(own);
      own.write(scale_out, steps);
    });
  }

  CUTGEN_DEVICE static void run_aligned(Params const& params, char*) {
    Block(params).template run_in_registers<true>();
  }

  // Handles any call, at the cost of more registers than run_aligned.
  CUTGEN_DEVICE static void run(Params const& params) {
    Block block(params);
    if (params.in_registers)
      params.aligned ? block.template run_in_registers<true>() : block.template run_in_registers<false>();
    else if constexpr (!Kernel::RowSteps::kNeedsWholeRows)
      params.aligned ? block.template run_wide<true>() : block.template run_wide<false>();
  }
};

}  // namespace cutgen::norm
