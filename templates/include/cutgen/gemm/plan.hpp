// What every GEMM planner does around its main launch: check the arguments, and stage what the kernel cannot address.
//
// `Spec` is the generated description of the computation. `Kernel` says what it needs and plans the main launch:
//   kLayoutA, kLayoutB     the layouts in which it reads A and B
//   kLayoutOut             the layout in which it writes the output, if `kAlignedOutput`
//   kAlignedOutput         whether the output and the M x N inputs must be whole 16-byte vectors
//   kTileRows, kTileCols   the output tile
//   plan(planner, operands)
//
// A 2:4 weight takes the place of `call.b`. It has `bind(planner, call, operands)`, which checks and stages it, and
// then `maps`, which the kernel's plan takes as a last argument.
#pragma once

#include <cutgen/arguments.hpp>
#include <cutgen/outputs.hpp>
#include <cutgen/staging.hpp>

namespace cutgen::gemm {

enum class Gating { none, halves, interleaved };

// A generated Spec derives from this, and replaces what differs.
struct PlainSpec : OneOutput {
  static constexpr bool kPromotes = false;  // FP8 sums move to fp32 after every 128 of K
  static constexpr bool kBlockScalesA = false, kBlockScalesB = false;
  static constexpr bool kNormalises = false, kCentres = false;  // see normed.hpp
};

template <class Spec> struct Call {
  int64_t m, n, k, batch;
  cutgen_tensor a, b, out;
  cutgen_tensor inputs[kInputSlots<Spec>];
  cutgen_tensor a_scale{}, b_scale{}, b_zero{};  // of blocks and groups; other scales are among the inputs
  cutgen_tensor out_scale{}, amax{}, squares{}, extras[kExtraSlots<Spec>]{};
};

template <class Spec> struct Operands {
  View a;     // M x K
  View b[2];  // K x N; or the gate and up halves, each K x N/2
  View out;
  View inputs[kInputSlots<Spec>];
  float values[kInputSlots<Spec>];
  bool b_is_constant;
  View a_scale, b_scale, extras[kExtraSlots<Spec>];
  View group_scales[2], group_zeros[2];  // of a 4-bit B, cut as it is
  SmallOutputs<Spec> small;
  Written written;
  char const* entry = "cutgen_main";
};

template <class Spec> constexpr int kHalves = Spec::kGating == Gating::none ? 1 : 2;

template <class Spec> View half_of(View const& whole, int half) {
  int64_t const width = whole.cols / kHalves<Spec>;
  return Spec::kGating == Gating::interleaved ? whole.columns(half, 2, width) : whole.columns(half * width, 1, width);
}

// `position` is the operand's letter in --layout.
template <class Spec> void check_layout(Planner& planner, char const* name, View const& view, int position) {
  Layout const layouts[]{Spec::kLayoutA, Spec::kLayoutB, Spec::kLayoutOut};
  if (view.has_layout(layouts[position])) return;
  char letters[4]{};
  for (int i = 0; i < 3; ++i) letters[i] = (layouts[i] == Layout::row_major) != (i == position) ? 'r' : 'c';
  bool const wants_rows = layouts[position] == Layout::row_major;
  planner.require(!view.has_layout(transposed(layouts[position])),
                  "%s is %s-major but this kernel takes it %s-major; build with --layout %s, or pass a copy", name,
                  wants_rows ? "column" : "row", wants_rows ? "row" : "column", letters);
  planner.require(false, "%s has strides (%lld, %lld), and one of them must be 1; pass a contiguous copy", name,
                  (long long)view.row_stride, (long long)view.col_stride);
}

template <class Spec> void bind_outputs(Planner& planner, Call<Spec> const& call, Operands<Spec>& operands) {
  int64_t const width = call.n / kHalves<Spec>;
  Written& written = operands.written;
  auto const add = [&](char const* name, cutgen_tensor const& tensor, Type type, int64_t cols) {
    return written.add(planner, name, View::of(tensor, type, call.m, cols, call.batch));
  };
  operands.out = add("out", call.out, Spec::kTypeOut, width);
  check_layout<Spec>(planner, "out", operands.out, 2);
  for (int i = 0; i < kExtraCount<Spec>; ++i) {
    operands.extras[i] = add(Spec::kExtras[i].name, call.extras[i], Spec::kExtras[i].type, width);
    check_layout<Spec>(planner, Spec::kExtras[i].name, operands.extras[i], 2);
  }
  if constexpr (Spec::kSquares) {
    operands.small.squares = add("squares", call.squares, Type::fp32, ceil_div(width, kSquaresBlock)).tensor();
  }
  if constexpr (Spec::kAmax)
    operands.small.amax = written.add(planner, "amax", View::of(call.amax, Type::fp32, 1, 1, 1)).tensor();
  if constexpr (Spec::kOutScale == OutScale::block) {
    operands.small.scale = add("out_scale", call.out_scale, Type::fp32, ceil_div(width, kScaleBlock)).tensor();
  } else if constexpr (Spec::kOutScale == OutScale::tensor) {
    View const scale = View::of(call.out_scale, Type::fp32, 1, 1, 1);
    planner.require(scale.data || call.out_scale.value > 0, "out_scale must be positive, got %g", call.out_scale.value);
    operands.small.scale =
        (scale.data ? written.admit(planner, "out_scale", scale) : scale).tensor(call.out_scale.value);
  }
}

template <class Spec> void bind_inputs(Planner& planner, Call<Spec> const& call, Operands<Spec>& operands) {
  for (int i = 0; i < kInputCount<Spec>; ++i) {
    Input const& input = Spec::kInputs[i];
    cutgen_tensor const& tensor = call.inputs[i];
    bool const has_rows = input.axes == Axes::m || input.axes == Axes::mn;
    bool const has_cols = input.axes == Axes::n || input.axes == Axes::mn;
    int64_t const cols = !has_cols ? 1 : input.half == Half::none ? operands.out.cols : call.n;
    View view = View::of(tensor, input.type, has_rows ? call.m : 1, cols, call.batch);
    if (input.is_mean_square) {
      planner.require(call.k <= 1 << 24, "a norm's rows are at most 2^24 long");
      view = View::of(tensor, input.type, call.m, ceil_div(call.k, kSquaresBlock), call.batch);
      operands.inputs[i] = call.k ? operands.written.admit(planner, input.name, view) : view;
      operands.values[i] = float(call.k);
      continue;
    }
    if (input.unread_if_zero >= 0) {
      cutgen_tensor const& factor = call.inputs[input.unread_if_zero];
      if (!factor.data && factor.value == 0) view.data = nullptr;
      else check_memory(planner, input.name, view);
    } else if (input.axes != Axes::scalar || view.data) {
      check_memory(planner, input.name, view);
    }
    if (view.data) operands.written.check_apart(planner, input.name, view, input.axes == Axes::mn);
    operands.inputs[i] = input.half == Half::none ? view : half_of<Spec>(view, input.half == Half::up);
    operands.values[i] = input.axes == Axes::scalar ? tensor.value : 0;
  }
}

template <class Spec, class Kernel>
void bind_factors(Planner& planner, Call<Spec> const& call, Operands<Spec>& operands, bool b_is_packed = false) {
  View a = View::of(call.a, Spec::kTypeA, call.m, call.k, call.batch);
  View b = View::of(call.b, Spec::kTypeB, call.k, call.n, call.batch);
  operands.b_is_constant = Spec::kConstantB && call.k > 0;
  if (call.k == 0) {
    // An empty sum is one step over zeros, so no kernel needs a path for it.
    operands.a = reserve_like(planner, View::of({}, Spec::kTypeA, call.m, 1, call.batch), Kernel::kLayoutA);
    operands.b[0] = operands.b[1] =
        reserve_like(planner, View::of({}, Spec::kTypeB, 1, operands.out.cols, call.batch), Kernel::kLayoutB);
    planner.clear(operands.a.data, operands.b[0].data + operands.b[0].span() - operands.a.data);  // and the scales
    operands.a_scale = operands.b_scale = View::of(cutgen_tensor{operands.a.data, 0, 0, 0, 0}, Type::fp32, 1, 1, 1);
    operands.b_scale.cols = kHalves<Spec>;
    return;
  }
  Written const& written = operands.written;
  int64_t const blocks = ceil_div(call.k, kScaleBlock);
  if constexpr (Spec::kBlockScalesA) {
    operands.a_scale =
        written.admit(planner, "a_scale", View::of(call.a_scale, Type::fp32, call.m, blocks, call.batch));
  }
  if constexpr (Spec::kBlockScalesB) {
    planner.require(kHalves<Spec> == 1 || call.n % (2 * kScaleBlock) == 0,
                    "gate and up must each be whole blocks of 128 scales wide, and N is %lld; pad them",
                    (long long)call.n);
    View const scales = View::of(call.b_scale, Type::fp32, blocks, ceil_div(call.n, kScaleBlock), call.batch);
    operands.b_scale = written.admit(planner, "b_scale", scales);
  }
  planner.require(Spec::kTypeA != Type::int8 || call.k < 1 << 17,
                  "K is %lld, and int8 sums can overflow int32 beyond 131071; split the call", (long long)call.k);
  written.admit(planner, "a", a);
  check_layout<Spec>(planner, "a", a, 0);
  operands.a = a.tma_can_read(Kernel::kLayoutA) ? a : stage(planner, a, Kernel::kLayoutA);
  if (b_is_packed) return;
  written.admit(planner, "b", b);
  check_layout<Spec>(planner, "b", b, 1);
  for (int half = 0; half < kHalves<Spec>; ++half) {
    View& part = operands.b[half] = half_of<Spec>(b, half);
    if (part.tma_can_read(Kernel::kLayoutB)) continue;
    part = stage(planner, part, Kernel::kLayoutB);
    operands.b_is_constant = false;  // the step before the GEMM writes this copy
  }
}

// The same for a 4-bit B. int4/bind.hpp defines it.
template <class Spec, class Kernel>
void bind_packed(Planner& planner, Call<Spec> const& call, Operands<Spec>& operands);

// Fills in a kernel's parameters for its tile of the weights.
template <class Tile, class Spec, class... Packed>
void bind_weights(Planner& planner, Operands<Spec> const& operands, typename Tile::Maps& maps,
                  Packed const&... packed) {
  if constexpr (sizeof...(Packed)) {
    maps = {packed...};
  } else {
    for (int h = 0; h < kHalves<Spec>; ++h) Tile::bind(planner, operands.b[h].transposed(), maps, h);
  }
}

template <class Spec, class Kernel> bool check_sizes(Planner& planner, Call<Spec> const& call) {
  // Kernels index in 32 bits, and round sizes up to whole clusters of tiles.
  constexpr int64_t kLimit = (int64_t(1) << 31) - (1 << 16);
  int64_t const sizes[]{call.m, call.n, call.k, call.batch};
  for (int64_t size : sizes) {
    planner.require(size >= 0 && size <= kLimit, "sizes must be from 0 to %lld, got %lld", (long long)kLimit,
                    (long long)size);
  }
  planner.require(call.n % kHalves<Spec> == 0, "a gated kernel needs an even N, got %lld", (long long)call.n);
  if (!planner.ok()) return false;
  double const tiles = double(ceil_div(call.m, Kernel::kTileRows)) * ceil_div(call.n, Kernel::kTileCols) * call.batch;
  return planner.require(tiles < (1 << 27), "%.0f output tiles are too many for one launch; split the call", tiles);
}

// A batch that shares one B, and whose rows simply follow one another, is one taller GEMM that reads B once.
template <class Spec> Call<Spec> fold_batch(Call<Spec> const& call) {
  if (call.batch <= 1 || call.b.batch_stride || call.m < 0 || double(call.m) * call.batch > (1 << 30)) return call;
  Call<Spec> folded = call;
  bool possible = Spec::kLayoutA == Layout::row_major && Spec::kLayoutOut == Layout::row_major;
  auto const fold = [&](cutgen_tensor& tensor) {
    if (call.m == 1) tensor.row_stride = tensor.batch_stride;
    possible &= tensor.batch_stride == call.m * tensor.row_stride;
  };
  fold(folded.a);
  fold(folded.out);
  for (cutgen_tensor* other : {&folded.a_scale, &folded.out_scale, &folded.squares}) fold(*other);
  for (cutgen_tensor& extra : folded.extras) fold(extra);
  possible &= !call.b_scale.batch_stride && !call.b_zero.batch_stride;
  for (int i = 0; i < kInputCount<Spec>; ++i) {
    if (Spec::kInputs[i].axes == Axes::m || Spec::kInputs[i].axes == Axes::mn) fold(folded.inputs[i]);
    else possible &= !call.inputs[i].batch_stride;
  }
  folded.m *= call.batch;
  folded.batch = 1;
  return possible ? folded : call;
}

template <class Spec, class Kernel, class... Packed>
void plan_steps(Planner& planner, Call<Spec> const& call, char const* entry = "cutgen_main", Packed... packed) {
  Operands<Spec> operands{};
  operands.entry = entry;
  bind_outputs(planner, call, operands);
  bind_inputs(planner, call, operands);
  if constexpr (Spec::kTypeB == Type::int4) bind_packed<Spec, Kernel>(planner, call, operands);
  else bind_factors<Spec, Kernel>(planner, call, operands, sizeof...(Packed));
  (packed.bind(planner, call, operands), ...);
  if (!planner.ok()) return;

  View* outputs[1 + kExtraCount<Spec>];
  View wanted[1 + kExtraCount<Spec>];
  for (int i = 0; i <= kExtraCount<Spec>; ++i) wanted[i] = *(outputs[i] = i ? &operands.extras[i - 1] : &operands.out);
  if constexpr (Kernel::kAlignedOutput) {
    for (int i = 0; i < kInputCount<Spec>; ++i) {
      View& input = operands.inputs[i];
      if (Spec::kInputs[i].axes == Axes::mn && input.data && !input.is_whole_vectors(Kernel::kLayoutOut)) {
        input = stage(planner, input, Kernel::kLayoutOut);
      }
    }
    for (View* output : outputs) {
      if (!output->is_whole_vectors(Kernel::kLayoutOut)) *output = reserve_like(planner, *output, Kernel::kLayoutOut);
    }
  }
  Kernel::plan(planner, operands, packed.maps...);
  for (int i = 0; i <= kExtraCount<Spec>; ++i) {
    if (outputs[i]->data == wanted[i].data) continue;
    plan_copy(planner, *outputs[i], wanted[i], Spec::kLayoutOut);
  }
}

// Whether the call is sound so far, and has work in it.
template <class Spec, class Kernel> bool begin(Planner& planner, Call<Spec> const& call) {
  cutgen_launch const& launch = planner.launch;
  planner.require(launch.swizzle >= 0 && launch.swizzle <= 8 && launch.split_k >= 0,
                  "swizzle must be from 0 to 8, and split_k must not be negative");
  planner.require(!Spec::kBatchInvariant || launch.split_k <= 1, "a batch-invariant kernel cannot split K");
  return check_sizes<Spec, Kernel>(planner, call) && call.m && call.n && call.batch;
}

template <class Spec, class Kernel, class... Packed>
cutgen_status plan(Call<Spec> const& given, cutgen_launch const& launch, cutgen_device const& device,
                   cutgen_plan& steps, Packed... packed) {
  Call<Spec> const call = fold_batch(given);
  Planner planner(launch, device, steps);
  if (begin<Spec, Kernel>(planner, call)) plan_steps<Spec, Kernel>(planner, call, "cutgen_main", packed...);
  return planner.finish();
}

}  // namespace cutgen::gemm
