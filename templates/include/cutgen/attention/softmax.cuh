// The online softmax of one thread's two rows, over scores that lie as sm90::Accumulators describes.
#pragma once

#include <cutgen/attention/kernel.hpp>
#include <cutgen/epilogue/ops.hpp>
#include <cutgen/epilogue/reductions.cuh>

namespace cutgen::attention {

constexpr float kLog2e = 1.442695041f;

// Returns exp(low - high), where either may be -inf.
CUTGEN_DEVICE float decay(float low, float high) { return low == high ? 1.0f : op::exp2_approx((low - high) * kLog2e); }

// `Keys` is how many of a KV tile's keys this warp has.
template <class Kernel, int Keys> class Softmax {
  using Spec = typename Kernel::Spec;
  using Params = typename Kernel::Params;
  static constexpr int kCount = Keys / 2;
  // The row maximum is updated only when a probability would pass 2^8, so most KV tiles need no rescaling.
  static constexpr float kSlack = 8.0f;
  // Beyond this, the rounding of the scaled maximum could itself overflow a probability.
  static constexpr float kHuge = 65536.0f;

 public:
  float rescale[2];  // the factor that the last update requires of the accumulators

  CUTGEN_DEVICE explicit Softmax(Params const& params) : params_(params) {
    float scale = load<Type::fp32>(params.scale, 0, 0, 0);
    if constexpr (Kernel::kFp8) scale *= load<Type::fp32>(params.cache_scales[0], 0, 0, 0);
    // Plain scores stay unscaled until the exponent's multiply-add. That needs a positive scale.
    bool const late = !Spec::kModifiesScores && scale > 0.0f;
    early_ = late ? 1.0f : scale, late_ = late ? scale : 1.0f;
  }

  // `row` is this thread's first in the tile.
  CUTGEN_DEVICE void start(Work const& work, int row) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      uint32_t const own = row + 8 * h, pack = params_.batch.pack;
      position_[h] = work.position + min(int(own / pack), work.tokens - 1);
      end_[h] = Spec::kCausal ? position_[h] + 1 : work.length;
      row_max_[h] = -INFINITY, sum_[h] = 0.0f;
      int const head = work.head + own % pack;
      head_[h] = float(head);
      static_for<kInputCount<Spec>>([&](auto i) {
        inputs_[h][i] = load<kTypeOf<Spec, i>>(params_.inputs[i], 0, kAxesOf<Spec, i> == Axes::scalar ? 0 : head, 0);
      });
    }
  }

  // Turns the scores of the KV tile that starts at `key` into unnormalised probabilities, in place.
  CUTGEN_DEVICE void update(float (&scores)[kCount], int key) {
    int const own_key = key + threadIdx.x % 4 * 2;
    if constexpr (Spec::kModifiesScores) modify(scores, own_key);
    // The second row's position is never before the first's.
    bool const cut = key + Keys > end_[0] || (Spec::kWindow && key <= position_[1] - Spec::kWindow);
    if (__any_sync(kAllLanes, cut || (!Spec::kModifiesScores && early_ != 1.0f))) mask(scores, own_key);

    float const factor = late_ * kLog2e;
    float base[2];
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      float most[2]{scores[2 * h], scores[2 * h + 1]};
#pragma unroll
      for (int i = 4; i < kCount; i += 4) {
        most[0] = fmaxf(most[0], scores[i + 2 * h]), most[1] = fmaxf(most[1], scores[i + 2 * h + 1]);
      }
      float const row_max =
          reduce_lanes<4, true>(fmaxf(most[0], most[1]), [](float a, float b) { return fmaxf(a, b); });
      float const rise = (row_max - row_max_[h]) * factor;
      rescale[h] = rise > kSlack ? op::exp2_approx(-rise) : 1.0f;
      if (rise > kSlack) row_max_[h] = row_max;
      base[h] = row_max_[h] == -INFINITY ? 0.0f : row_max_[h] * factor;
    }
    if (__any_sync(kAllLanes, fmaxf(fabsf(base[0]), fabsf(base[1])) > kHuge)) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] -= fabsf(base[i / 2 % 2]) > kHuge ? row_max_[i / 2 % 2] : 0.0f;
      for (float& each : base) each = fabsf(each) > kHuge ? 0.0f : each;
    }
    float sums[2][2]{{sum_[0] * rescale[0], 0.0f}, {sum_[1] * rescale[1], 0.0f}};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = op::exp2_approx(fmaf(scores[i], factor, -base[i / 2 % 2]));
      sums[i / 2 % 2][i % 2] += scores[i];
    }
    sum_[0] = sums[0][0] + sums[0][1], sum_[1] = sums[1][0] + sums[1][1];
  }

  CUTGEN_DEVICE bool needs_rescale() const { return __any_sync(kAllLanes, rescale[0] != 1.0f || rescale[1] != 1.0f); }

  CUTGEN_DEVICE RowStats row_stats(int h) const { return {row_max_[h] * late_, sum_lanes<4, true>(sum_[h])}; }

 private:
  Params const& params_;
  float early_, late_;  // the scale, as applied before the maximum and after it
  int position_[2], end_[2];
  float row_max_[2], sum_[2];
  float head_[2], inputs_[2][kInputSlots<Spec>];

  CUTGEN_DEVICE static constexpr int column(int i) { return i / 4 * 8 + i % 2; }

  CUTGEN_DEVICE void modify(float (&scores)[kCount], int own_key) const {
    // This adds 0, so that terms in the positions wait for the scores. Computed ahead, each would need a register.
    own_key += __float_as_int(scores[0]) & params_.heads >> 31;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      int const h = i / 2 % 2;
      scores[i] = evaluate<Spec>(inputs_[h], scores[i] * early_, head_[h], float(params_.heads), float(position_[h]),
                                 float(own_key) + float(column(i)));
    }
  }

  // Masks with a select, so that a NaN from a hidden key does not survive.
  CUTGEN_DEVICE void mask(float (&scores)[kCount], int own_key) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      int const h = i / 2 % 2;
      bool seen = column(i) < end_[h] - own_key;
      if (Spec::kWindow) seen &= column(i) > position_[h] - own_key - Spec::kWindow;
      scores[i] = !seen ? -INFINITY : Spec::kModifiesScores ? scores[i] : scores[i] * early_;
    }
  }
};

}  // namespace cutgen::attention
