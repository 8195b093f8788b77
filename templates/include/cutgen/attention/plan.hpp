// Attention's planner: checks the arguments, and launches the schedule, the main kernel and the merge. Plain C++.
#pragma once

#include <cutgen/attention/kernel.hpp>
#include <cutgen/core/arguments.hpp>
#include <numeric>

namespace cutgen::attention {

// Keys that are not paged are one page.
template <class Spec> struct Call {
  int64_t tokens, heads, kv_heads, batch, pages = 1, page, max_pages = 1;
  cutgen_tensor q, k, v, out, lse, out_scale, q_offsets, keys, table, scale, k_scale, v_scale, sinks;
  cutgen_tensor inputs[kInputSlots<Spec>];
};

template <class Kernel> class Plan {
  using Spec = typename Kernel::Spec;
  static constexpr int kDims[]{Kernel::kDim, Kernel::kDimV};  // by Side
  static constexpr int64_t kSizeLimit = int64_t(1) << 30;     // positions and their differences fit 32 bits
  static constexpr int kBatchLimit = 1 << 15;                 // ranking the sequences takes their number squared
  static constexpr int kSectionBytes = 16 << 20;              // of K and V, in an L2 whose halves may each hold a copy
  static constexpr int kKeyBytes = (Kernel::kDim + (Kernel::kSides - 1) * Kernel::kDimV) * size_of(Spec::kTypeCache);
  // Where there is a tile for most blocks, splitting less than this of K and V would not make up for the merge.
  static constexpr int kUnsplitBytes = 1 << 20;
  static constexpr int kPrefetchedBytes = 64 << 10;  // by each block, before the dependency wait

 public:
  Plan(Planner& planner, Call<Spec> const& call) : planner_(planner), call_(call) {}

  void make() {
    if (!check_sizes() || !call_.tokens || !call_.heads || !call_.batch) return;
    check_arguments();
    if (planner_.ok()) cut();
    if (planner_.ok()) launch();
  }

 private:
  Planner& planner_;
  Call<Spec> const& call_;
  typename Kernel::Params params_{};

  bool check_sizes() {
    Call<Spec> const& c = call_;
    planner_.require_sizes(kSizeLimit, c.tokens, c.heads, c.kv_heads, c.batch, c.pages, c.page, c.max_pages);
    if (!planner_.ok()) return false;
    planner_.require(c.kv_heads ? c.heads % c.kv_heads == 0 : !c.heads,
                     "q's %d heads must be a multiple of the %d heads of k and v", int(c.heads), int(c.kv_heads));
    planner_.require(c.batch <= kBatchLimit, "%d sequences are more than the limit of %d; split the call", int(c.batch),
                     kBatchLimit);
    planner_.require(!Spec::kPaged || c.page, "a page must hold a token; the cache is [pages, page, heads, dim]");
    planner_.require(c.page * c.max_pages <= kSizeLimit, "a row of the table names more than %lld tokens; narrow it",
                     (long long)kSizeLimit);
    int const splits = planner_.launch.split_k;
    planner_.require(splits >= 0 && splits <= 128, "split_k must be from 0 to 128");
    planner_.require(splits <= 1 || (Spec::kPaged && !Spec::kBatchInvariant),
                     "only a paged kernel that is not batch-invariant can split the keys");
    return planner_.ok();
  }

  // A view's rows are heads, and its batch is tokens.
  static View by_head(cutgen_tensor const& tensor, Type type, int64_t tokens, int64_t heads, Side side) {
    return View::of({tensor.data, tensor.col_stride, 1, tensor.row_stride, 0}, type, heads, kDims[side], tokens);
  }

  void check_vectors(char const* name, View const& view, int bytes = kTmaAlignment) {
    check_memory(planner_, name, view);
    int64_t const unit = bytes / size_of(view.type);
    bool fits = uintptr_t(view.data) % bytes == 0;
    for (int64_t stride : {view.row_stride, view.batch_stride}) {
      fits &= stride % unit == 0 && stride < kTmaStrideLimit / size_of(view.type);
    }
    planner_.require(fits, "every head of %s must start on a multiple of %d bytes; pass a contiguous copy", name,
                     bytes);
  }

  void check_arguments() {
    Call<Spec> const& c = call_;
    Written written;
    View const out = written.add(planner_, "out", by_head(c.out, Spec::kTypeOut, c.tokens, c.heads, kValues));
    check_vectors("out", out, 8 * size_of(Spec::kTypeOut));
    if (Spec::kScaling == Scaling::block) {
      int64_t const blocks = c.heads * Kernel::kDimV / kScaleBlock;
      written.add(planner_, "out_scale", View::of(c.out_scale, Type::fp32, c.tokens, blocks, 1));
    }
    if (Spec::kLse) written.add(planner_, "lse", View::of(c.lse, Type::fp32, c.tokens, c.heads, 1));
    auto const read = [&](char const* name, View const& view) { return written.check_input(planner_, name, view); };
    auto const vector = [&](char const* name, cutgen_tensor const& tensor, Type type, int64_t count) {
      read(name, View::of(tensor, type, 1, count, 1));
    };
    auto const scalar = [&](char const* name, cutgen_tensor const& tensor) {
      if (tensor.data) vector(name, tensor, Type::fp32, 1);
    };
    check_vectors("q", read("q", by_head(c.q, Spec::kType, c.tokens, c.heads, kKeys)));
    for (int side = 0; side < Kernel::kSides && has_keys(); ++side) {
      char const* const name = side ? "v" : "k";
      cutgen_tensor const& tensor = side ? c.v : c.k;
      View const page = by_head(tensor, Spec::kTypeCache, c.page, c.kv_heads, Side(side));
      check_vectors(name, page);
      // A paged cache has an axis more than a view, so each page counts as one row, gaps and all.
      View const pages = View::of({tensor.data, tensor.batch_stride, 1, 0, 0}, page.type, c.pages,
                                  page.span() / size_of(page.type), 1);
      check_vectors(name, pages);
      read(name, c.pages > 1 ? pages : page);
    }
    vector("q_offsets", c.q_offsets, Type::int32, c.batch + 1);
    vector(Spec::kPaged ? "lengths" : "k_offsets", c.keys, Type::int32, c.batch + !Spec::kPaged);
    if (Spec::kPaged && has_keys()) read("table", View::of(c.table, Type::int32, c.batch, c.max_pages, 1));
    if (Spec::kSinks) vector("sinks", c.sinks, Type::fp32, c.heads);
    scalar("scale", c.scale), scalar("k_scale", c.k_scale), scalar("v_scale", c.v_scale);
    if (Spec::kScaling == Scaling::tensor) {
      scalar("out_scale", c.out_scale);
      planner_.require(c.out_scale.data || c.out_scale.value > 0, "out_scale must be positive, got %g",
                       c.out_scale.value);
    }
    for (int i = 0; i < kInputCount<Spec>; ++i) {
      Input const& input = Spec::kInputs[i];
      if (input.axes == Axes::scalar) scalar(input.name, c.inputs[i]);
      else vector(input.name, c.inputs[i], input.type, c.heads);
    }
  }

  bool has_keys() const { return call_.pages && call_.page && call_.max_pages; }
  int blocks() const { return min(planner_.resident_clusters(1), planner_.device.sm_count); }

  // Decode wants all of a KV head's queries in one tile, which then reads the cache once. Prefill wants full tiles.
  static int heads_in_tile(int heads_per_kv) {
    if (!Spec::kPaged) return std::gcd(heads_per_kv, Kernel::kTileRows);
    int pack = min(heads_per_kv, Kernel::kTileRows);
    while (heads_per_kv % pack) --pack;
    return pack;
  }

  void cut() {
    Call<Spec> const& c = call_;
    Batch& batch = params_.batch;
    int const heads_per_kv = int(c.heads / c.kv_heads);
    params_.heads = int(c.heads), params_.heads_per_kv = uint32_t(heads_per_kv);
    batch.q_offsets = {static_cast<int32_t const*>(c.q_offsets.data), c.q_offsets.col_stride};
    batch.keys = {static_cast<int32_t const*>(c.keys.data), c.keys.col_stride};
    batch.sequences = int(c.batch), batch.tokens = int(c.tokens);
    batch.key_limit = has_keys() ? int(c.page * c.max_pages) : 0;
    batch.pack = heads_in_tile(heads_per_kv);
    batch.groups = params_.heads / batch.pack;
    batch.tile_tokens = Kernel::kTileRows / batch.pack;
    int64_t const section_keys = kSectionBytes / kKeyBytes;
    batch.section_keys = int(min(section_keys * (heads_per_kv / batch.pack), kSizeLimit));

    // Each sequence may end in a partial tile.
    int64_t const tiles = min(c.tokens, (c.tokens + c.batch * (batch.tile_tokens - 1)) / batch.tile_tokens);
    int64_t const whole = tiles * batch.groups, splits = planner_.launch.split_k;
    if (!planner_.require(whole < kSizeLimit / max<int64_t>(splits, 1),
                          "%lld tiles are too many for one launch; split the call", (long long)whole)) {
      return;
    }
    int const seen = Spec::kWindow ? min(batch.key_limit, Spec::kWindow) : batch.key_limit;
    bool const is_even = 4 * whole >= 3 * blocks() && whole <= blocks() && int64_t(seen) * kKeyBytes <= kUnsplitBytes;
    bool const may_split = Spec::kPaged && !Spec::kBatchInvariant && seen > 4 * min(Kernel::kTileKeys, 128) && !is_even;
    batch.forced_splits = splits > 1 ? int(splits) : 0;
    batch.blocks = may_split && !splits ? blocks() : 0;
    batch.slots = splits > 1 ? int(whole * splits) : kMostPiecesPerBlock * batch.blocks;
    batch.capacity = splits > 1 ? batch.slots : int(whole) + batch.slots;
    batch.is_listed = !Kernel::kMayGoUnlisted || batch.sequences > 32 || whole > blocks();
    batch.counters = planner_.reserve<Counters>(1);
    batch.list = planner_.reserve<Work>(batch.capacity);

    Output& output = params_.output;
    output.out = c.out, output.lse = c.lse, output.out_scale = c.out_scale;
    output.slot_rows = min(batch.tokens, batch.tile_tokens) * batch.pack;
    output.stats = planner_.reserve<RowStats>(int64_t(batch.slots) * output.slot_rows);
    output.partials = planner_.reserve<float>(int64_t(batch.slots) * output.slot_rows * Kernel::kDimV);
  }

  // Coordinates are (element, head, token, page).
  CUtensorMap map(cutgen_tensor const& tensor, Type type, Side side, int64_t heads, int64_t tokens, int64_t pages,
                  Dim tile, bool swizzled) {
    auto const bytes = [&](int64_t length, int64_t stride) {
      return uint64_t(length > 1 ? stride : kDims[side]) * size_of(type);
    };
    cuuint64_t const dims[]{uint64_t(kDims[side]), uint64_t(heads), uint64_t(tokens), uint64_t(pages)};
    cuuint64_t const strides[]{bytes(heads, tensor.col_stride), bytes(tokens, tensor.row_stride),
                               bytes(pages, tensor.batch_stride)};
    cuuint32_t const box[]{tile.x, tile.y, tile.z, 1};
    auto const swizzle = tile.x * size_of(type) == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
    // Having L2 fetch more than was asked for makes decode slower.
    return sm90::encode(planner_, tensor.data, type, 4, dims, strides, box,
                        swizzled ? swizzle : CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_L2_PROMOTION_NONE);
  }

  void launch() {
    Call<Spec> const& c = call_;
    Batch const& batch = params_.batch;
    int const page = int(c.page);
    params_.pages = int(c.pages), params_.page = uint32_t(page);
    params_.gathers = Spec::kPaged && page % kBoxKeys;
    params_.box_keys = Spec::kPaged ? std::gcd(page, Kernel::kTileKeys) : Kernel::kTileKeys;
    Dim const q_box{64, uint32_t(batch.pack), uint32_t(batch.tile_tokens)};
    params_.q = map(c.q, Spec::kType, kKeys, c.heads, c.tokens, 1, q_box, true);
    for (int i = 0; i < Kernel::kSides && has_keys(); ++i) {
      cutgen_tensor const& cache = params_.gathered[i] = i ? c.v : c.k;
      if (params_.gathers) continue;
      Dim const box{uint32_t(i ? Kernel::Values::kLoadWidth : Kernel::Keys::kLoadWidth), 1, uint32_t(params_.box_keys)};
      params_.cache[i] = map(cache, Spec::kTypeCache, Side(i), c.kv_heads, c.page, c.pages, box, !Kernel::kWidens);
    }
    params_.keys_are_read_once = batch.groups == c.kv_heads && c.tokens <= c.batch * batch.tile_tokens;
    params_.starts_early = planner_.launch.constant_b && !batch.is_listed;
    params_.prefetched_keys =
        batch.is_listed || params_.gathers || !planner_.launch.pdl ? 0 : kPrefetchedBytes / kKeyBytes;
    params_.table = c.table, params_.sinks = c.sinks, params_.scale = c.scale;
    params_.cache_scales[0] = c.k_scale, params_.cache_scales[1] = c.v_scale;
    for (int i = 0; i < kInputCount<Spec>; ++i) params_.inputs[i] = c.inputs[i];

    bool const pdl = planner_.launch.pdl;
    uint32_t const grid = min(batch.capacity, blocks());
    if (batch.is_listed) planner_.run("cutgen_schedule", {{uint32_t(batch.sequences)}, {kScheduleThreads}}, batch, pdl);
    planner_.run("cutgen_main", {{grid}, {Kernel::kThreads}, {}, Kernel::kSmemBytes}, params_, pdl);
    if (batch.slots) {
      planner_.run("cutgen_merge", {{uint32_t(batch.slots)}, {kMergeThreads}}, MergeParams{batch, params_.output}, pdl);
    }
    planner_.report_work(batch.capacity, grid);
  }
};

}  // namespace cutgen::attention
