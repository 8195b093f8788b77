// Reduces each row to its argmax, its log-sum-exp or a sample. Each span leaves a part, and `merge` joins them.
#pragma once

#include <cutgen/epilogue/row_steps.hpp>
#ifdef __CUDACC__
#include <cutgen/core/pdl.cuh>
#include <cutgen/epilogue/row_fragment.cuh>
#endif

namespace cutgen::step {

enum class Reduction { argmax, logsumexp, sample };

#ifdef __CUDACC__
// Gumbel noise for each column of one row. SplitMix64 makes the row's key, and a 32-bit hash each column's bits: the
// three rounds of Wellons's triple32. A 64-bit hash for each column would slow a large GEMM by a third.
struct Gumbel {
  uint32_t counter, key;

  CUTGEN_DEVICE static uint64_t split_mix(uint64_t z) {
    z += 0x9e3779b97f4a7c15;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9;
    z = (z ^ z >> 27) * 0x94d049bb133111eb;
    return z ^ z >> 31;
  }

  // Its draws count the columns from `first`.
  CUTGEN_DEVICE Gumbel(uint64_t seed, uint64_t offset, uint32_t first) {
    uint64_t const both = split_mix(split_mix(seed) + offset);
    counter = uint32_t(both) + first, key = uint32_t(both >> 32);
  }

  // Returns -log(-log(1 - v)) for a uniform v. The draws that win have a small v, where fp32 keeps all 32 random bits,
  // and where a series is more accurate than the logarithm.
  CUTGEN_DEVICE float at(int column) const {
    constexpr float kLn2 = 0.6931471806f, kMinusLnLn2 = 0.3665129206f;
    uint32_t bits = counter + column;
    bits = (bits ^ bits >> 17) * 0xed5ad4bb;
    bits = (bits ^ bits >> 11 ^ key) * 0xac4c1b51;
    bits = (bits ^ bits >> 15) * 0x31848bab;
    float const scaled = __uint2float_rz(bits);  // v * 2^32 - 1/2
    float const series = fmaf(fmaf(scaled, 0x1p-65f / kLn2, 0x1p-32f / kLn2), scaled, 0x1p-33f / kLn2);
    float const minus_log2 = scaled < 0x1p24f ? series : -op::log2_approx(fmaf(scaled, -0x1p-32f, 1.0f));
    return fmaf(op::log2_approx(minus_log2), -kLn2, kMinusLnLn2);
  }
};
#endif

template <Reduction How, Type Id> struct Reduce : RowStep {
  static constexpr bool kKeepsOut = false, kChooses = How != Reduction::logsumexp;
  static constexpr int kMergeThreads = 512, kPartsAtOnce = 4;

  struct alignas(8) Part {
    float value;
    int column;
  };

  struct Params {
    cutgen_tensor out, value, temperature, seed, offset;
    Part* parts;  // [line][span]
    int spans, col_offset;
  };

  template <class Arguments> static Params bind(RowBinder& binder, Arguments const& args) {
    Planner& planner = binder.planner;
    planner.require(binder.n > 0, "N is 0, and a reduction needs at least one column");
    binder.unstored = binder.n;
    Params params{binder.output("out", binder.for_each_row(args.out, kChooses ? Id : Type::fp32))};
    if constexpr (kChooses) {
      params.value = binder.output("value", binder.for_each_row(args.value, Type::fp32));
      planner.require(args.col_offset >= 0 && args.col_offset <= kMaxSize - binder.n,
                      "col_offset must be from 0 to %lld", (long long)(kMaxSize - binder.n));
      params.col_offset = int(args.col_offset);
    }
    if constexpr (How == Reduction::sample) {
      params.temperature = binder.input("temperature", binder.for_each_row(args.in_temperature, Type::fp32));
      params.seed = binder.input("seed", binder.for_each_row(args.seed, Type::int64));
      params.offset = binder.input("offset", binder.for_each_row(args.offset, Type::int64));
    }
    params.spans = int(ceil_div(binder.n, binder.span));
    if (params.spans > 1) params.parts = planner.reserve<Part>(binder.m * binder.batch * params.spans);
    return params;
  }

  template <class Bound> static void plan_after(Planner& planner, Bound const& params, int64_t lines) {
    if (params.spans == 1) return;
    uint32_t const threads = min(round_up(ceil_div(params.spans, kPartsAtOnce), 32), kMergeThreads);
    planner.run("cutgen_merge", {{uint32_t(lines)}, {threads}}, params, planner.launch.pdl);
  }

#ifdef __CUDACC__
  template <class Fragment> struct State : RowStep::Stateless {
    float temperature;
    uint64_t seed, offset;

    CUTGEN_DEVICE void begin(Params const& params, RowPlace const& place) {
      if constexpr (How == Reduction::sample) {
        temperature = *row_of<Type::fp32>(params.temperature, place);
        seed = *row_of<Type::int64>(params.seed, place), offset = *row_of<Type::int64>(params.offset, place);
      }
    }

    // The largest of x + T * noise is a draw from softmax(x / T), and at T = 0 it is the largest of x.
    CUTGEN_DEVICE void apply(Params const& params, RowPlace const& place, Fragment& span) const {
      if constexpr (How == Reduction::sample) {
        Gumbel const noise(seed, offset, params.col_offset + span.first + span.own);
        float const scale = fmaxf(temperature, 0.0f);
#pragma unroll
        for (int i = 0; i < Fragment::kSize; ++i)
          span.values[i] = fmaf(scale, noise.at(span.offset(i) - span.own), span.values[i]);
      }
      float const most = mask_and_max(span);
      Part part{};
      if constexpr (kChooses) {
        int index = 0;
#pragma unroll
        for (int i = Fragment::kSize - 1; i >= 0; --i) {
          if (span.values[i] == most || span.values[i] != span.values[i]) index = span.offset(i) - span.own;
        }
        Winner const winner = Winner{key_of(most), span.own + index}.among<Fragment>();
        part = {value_of_key(winner.key), span.first + winner.offset};
      } else {
        float const shift = shift_for<Fragment>(most);
        part.value = shift + op::log(exponentiate(span, shift));
      }
      if (!span.leads() || !place.exists) return;
      if (params.spans == 1) store(params, place, part);
      else params.parts[int64_t(place.line) * params.spans + uint32_t(span.first) / Fragment::kSpan] = part;
    }
  };

  // A block joins one row's parts.
  template <class Bound> CUTGEN_DEVICE static void merge(Bound const& params) {
    using Block = BlockFragment<2>;
    allow_next_kernel();
    int const line = blockIdx.x;
    RowPlace const place{line, int(line % params.rows), int(line / params.rows), true};
    Part const* const parts = params.parts + int64_t(line) * params.spans;
    auto const visit = [&](auto body) {
      for (int first = threadIdx.x; first < params.spans; first += kPartsAtOnce * blockDim.x) {
        Part own[kPartsAtOnce];
#pragma unroll
        for (int i = 0; i < kPartsAtOnce; ++i) {
          int const span = first + i * blockDim.x;
          own[i] = span < params.spans ? parts[span] : Part{-INFINITY, INT32_MAX};
        }
#pragma unroll
        for (Part const& part : own) body(part);
      }
    };
    wait_for_previous_kernel();
    Winner winner{0, 0};
    visit([&](Part part) {
      if (key_of(part.value) > winner.key) winner = {key_of(part.value), part.column};
    });
    Part whole{};
    if constexpr (kChooses) {
      winner = winner.among<Block>();
      whole = {value_of_key(winner.key), winner.offset};
    } else {
      float const shift = shift_for<Block>(winner.key ? value_of_key(winner.key) : -INFINITY);
      float sum = 0;
      visit([&](Part part) { sum += op::exp(part.value - shift); });
      whole.value = shift + op::log(Block::sum(sum));
    }
    if (threadIdx.x == 0) store(params, place, whole);
  }

 private:
  // Returns the largest value, or 0 if that is not finite, so that the result is then the same infinity.
  template <class Fragment> CUTGEN_DEVICE static float shift_for(float own_most) {
    float const most = value_of_key(Fragment::largest(key_of(own_most)));
    return fabsf(most) < INFINITY ? most : 0.0f;
  }

  CUTGEN_DEVICE static void store(Params const& params, RowPlace const& place, Part part) {
    if constexpr (kChooses) *row_of<Id>(params.out, place) = params.col_offset + part.column;
    *row_of<Type::fp32>(kChooses ? params.value : params.out, place) = part.value;
  }
#endif
};

}  // namespace cutgen::step
