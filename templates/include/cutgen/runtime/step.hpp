// A model's step: the tables that describe it, and the walk that calls the library's operations in their order.
//
// The first launch is an ordinary one, so all that came before the step has ended. From then on no kernel in flight
// writes a weight, an offset, a length or the page table, and so every operation may read them early.
#pragma once

#include <cutgen/runtime/library.hpp>

namespace cutgen::runtime {
namespace {
namespace step {

// The call's sizes, and then its arrays, in the order of the header's struct.
enum Variable {
  kOne = -1,
  kTokens,
  kSequences,
  kRows,
  kPages,
  kPageSize,
  kMaxPages,
  kTableStride,
  kPageStride,
  kTokenStride,
  kHeadStride,
  kVariables
};
enum Given { kTokenIds, kQOffsets, kLengths, kTable, kRowIds, kTemperature, kSeed, kOffset, kOut, kGivens };
enum Head { kLogits, kSampled, kHidden, kHeads };

struct Arguments {
  int64_t sizes[kVariables];
  void const* given[kGivens];
  void const *const *weights, *const *k_cache, *const *v_cache, *const *block_outputs;
  int (*all_reduce)(void* user, void* data, int64_t count, Handle stream);
  int (*all_gather)(void* user, void const* from, void* to, int64_t count, Handle stream);
  void (*on_operation)(void* user, char const* name);
  void* user;
  int64_t head;
};

struct Size {
  int64_t times = 0;
  Variable variable = kOne;
};

enum Source { kValue, kWeight, kBuffer, kGiven, kKCache, kVCache, kBlockOutput };

struct Place {
  Source source;
  int index;       // of the buffer or the given array; or of the weight, counted from the node's first
  int64_t offset;  // in bytes
  Size strides[3];
  float value = 0;
};

// An operation's sizes and arguments. A collective's size is its count, and its places are from and to.
struct Binding {
  char const* name;
  List<Size> sizes;
  List<Place> places;
};

constexpr int kAllReduce = -1, kAllGather = -2;

struct Node {
  int operation, binding, first_weight, block;
};

// Serves every count of tokens from `first_tokens` until the next trunk's.
struct Trunk {
  int64_t first_tokens;
  List<Node> nodes;
};

// `Model` has the arrays kBindings, kBuffers (their bytes), kTrunks, kHeads and kWeights, and the model's sizes.
template <class Tables, class Model> class Step {
  using Operations = Library<Tables>;
  static constexpr List<Size> kBuffers = Model::kBuffers;
  static constexpr List<Binding> kBindings = Model::kBindings;
  static constexpr int64_t kAlignment = 256, kMostSize = int64_t(1) << 30;
  static constexpr uintptr_t kStandIn = uintptr_t(1) << 50;  // a workspace's address, while only its size is wanted

 public:
  static Status run(void const* given, void* workspace, size_t workspace_bytes, Handle stream) {
    Step step(stream);
    CUTGEN_TRY(step.begin(given));
    if (!step.sizes_[kTokens] && !step.sizes_[kRows]) return kOk;
    CUTGEN_TRY(step.check_pointers());
    if (uintptr_t(workspace) % kAlignment) return refuse("the workspace must be aligned to 256 bytes");
    size_t const taken = step.lay_out(uintptr_t(workspace));
    Status status = kNeedsWorkspace;
    if (workspace && workspace_bytes >= taken) {
      step.spare_ = static_cast<char*>(workspace) + taken, step.spare_bytes_ = workspace_bytes - taken;
      status = step.walk(kOnlyChecks);  // so that a refusal leaves nothing queued
    }
    if (status != kNeedsWorkspace) return status ? status : step.walk(0);
    size_t needed;
    CUTGEN_TRY(workspace_size(given, &needed, stream));
    return fail(kNeedsWorkspace, "%s: this call needs a workspace of %zu bytes.", Model::kName, needed);
  }

  static Status workspace_size(void const* given, size_t* bytes, Handle stream) {
    Step step(stream);
    CUTGEN_TRY(step.begin(given, bytes));
    size_t const taken = step.lay_out(kStandIn);
    CUTGEN_TRY(step.find_most(step.trunk(), *bytes, 0));
    CUTGEN_TRY(step.find_most(Model::kHeads[step.args_.head], *bytes, 0));
    *bytes += taken;
    return kOk;
  }

  // Fewer tokens or rows can need more, with other kernels, so this plans every count.
  static Status workspace_size_up_to(void const* given, size_t* bytes, Handle stream) {
    Step step(stream);
    CUTGEN_TRY(step.begin(given, bytes));
    int64_t &tokens = step.sizes_[kTokens], &rows = step.sizes_[kRows];
    if (rows < step.sizes_[kSequences]) rows = step.sizes_[kSequences];
    size_t const taken = step.lay_out(kStandIn);
    for (int64_t count = tokens > rows ? tokens : rows; count > 0; --count) {
      tokens = tokens < count ? tokens : count, rows = rows < count ? rows : count;
      CUTGEN_TRY(step.find_most(step.trunk(), *bytes, kAnySequences));
      for (List<Node> const& head : Model::kHeads) CUTGEN_TRY(step.find_most(head, *bytes, 0));
    }
    *bytes += taken;
    return kOk;
  }

 private:
  Handle const stream_;
  Scope scope_;
  Arguments args_;
  int64_t* const sizes_ = args_.sizes;
  uintptr_t buffers_[kBuffers.size];
  char* spare_;  // what the buffers leave of the workspace, for each operation in turn
  size_t spare_bytes_;

  explicit Step(Handle stream) : stream_(stream) {}

  static Status refuse(char const* why) { return fail(kRefused, "%s: %s.", Model::kName, why); }

  Status begin(void const* given, size_t* bytes) {
    if (!bytes) return refuse("bytes is a null pointer");
    *bytes = 0;
    return begin(given);
  }

  Status begin(void const* given) {
    if (!given) return refuse("args is a null pointer");
    memcpy(&args_, given, sizeof args_);
    if (args_.head < 0 || args_.head >= kHeads) return refuse("head is none of the header's three");
    if (!args_.given[kRowIds] && !sizes_[kRows]) sizes_[kRows] = sizes_[kSequences];
    for (int i = 0; i < kVariables; ++i) {
      if (sizes_[i] < 0) return refuse("a size or a stride is negative");
      if (sizes_[i] > kMostSize && i < kTableStride) return refuse("a size is above 2^30");
    }
    if (!sizes_[kPages] || !sizes_[kPageSize] || !sizes_[kMaxPages]) {
      return refuse("pages, page_size and max_pages must be above 0");
    }
    auto const unless_set = [&](Variable stride, int64_t packed) {
      if (!sizes_[stride]) sizes_[stride] = packed;
    };
    unless_set(kTableStride, sizes_[kMaxPages]);
    unless_set(kHeadStride, Model::kHeadDim);
    unless_set(kTokenStride, int64_t(Model::kKvHeads) * Model::kHeadDim);
    unless_set(kPageStride, sizes_[kPageSize] * Model::kKvHeads * Model::kHeadDim);
    CUTGEN_TRY(start_driver());
    CUTGEN_TRY(scope_.enter_stream(stream_, args_.given[kTokenIds]));
    Context<Tables>* context;
    return Context<Tables>::find(scope_, context);
  }

  Status check_pointers() const {
    static constexpr char const* kNames[kGivens]{"token_ids",   "q_offsets", "lengths", "table", "row_ids",
                                                 "temperature", "seed",      "offset",  "out"};
    auto const missing = [](char const* name) {
      return fail(kRefused, "%s: %s is a null pointer.", Model::kName, name);
    };
    if (!sizes_[kTokens] || !sizes_[kSequences]) return refuse("a step needs at least one token and one sequence");
    for (int i = 0; i < kGivens; ++i) {
      bool const samples = i >= kTemperature && i <= kOffset, has_rows = sizes_[kRows] || args_.head == kHidden;
      bool const is_needed = i == kRowIds ? sizes_[kRows] != sizes_[kSequences] && args_.head != kHidden
                                          : i < kRowIds || (has_rows && (!samples || args_.head == kSampled));
      if (is_needed && !args_.given[i]) return missing(kNames[i]);
    }
    if (!args_.weights) return missing("weights");
    if (!args_.k_cache) return missing("k_cache");
    if (!args_.v_cache && !Model::kIsLatent) return missing("v_cache");
    if (Model::kTp > 1 && !args_.all_reduce) return missing("all_reduce");
    if (Model::kTp > 1 && !args_.all_gather && args_.head != kHidden) return missing("all_gather");
    for (auto const& weight : Model::kWeights) {
      if (!args_.weights[&weight - Model::kWeights]) return missing(weight.name);
    }
    return kOk;
  }

  int64_t value_of(Size size) const { return size.times * (size.variable == kOne ? 1 : sizes_[size.variable]); }

  // Puts the buffers at the start of the workspace, and returns their bytes.
  size_t lay_out(uintptr_t start) {
    size_t taken = 0;
    for (int i = 0; i < kBuffers.size; ++i) {
      buffers_[i] = start + taken;
      taken += (value_of(kBuffers.items[i]) + kAlignment - 1) / kAlignment * kAlignment;
    }
    return taken;
  }

  List<Node> const& trunk() const {
    Trunk const* serving = Model::kTrunks;
    for (Trunk const& trunk : Model::kTrunks) serving = trunk.first_tokens <= sizes_[kTokens] ? &trunk : serving;
    return serving->nodes;
  }

  void* address(Node const& node, Place const& place) const {
    auto const of = [](void const* const* list, int index) { return list ? uintptr_t(list[index]) : 0; };
    uintptr_t start = 0;
    switch (place.source) {
      case kValue:
        break;
      case kWeight:
        start = of(args_.weights, node.first_weight + place.index);
        break;
      case kBuffer:
        start = buffers_[place.index];
        break;
      case kGiven:
        start = of(args_.given, place.index);
        break;
      case kKCache:
        start = of(args_.k_cache, node.block);
        break;
      case kVCache:
        start = of(args_.v_cache, node.block);
        break;
      case kBlockOutput:
        start = of(args_.block_outputs, node.block);
        break;
    }
    if (!start && place.source == kGiven && place.index == kRowIds) start = buffers_[Model::kLastRows];
    return reinterpret_cast<void*>(start + place.offset);
  }

  // Writes a node's arguments as its operation takes them. Returns false if it has an output that nobody asked for.
  bool bind(Node const& node, int64_t* words) const {
    Binding const& binding = kBindings.items[node.binding];
    for (Size const& size : binding.sizes) *words++ = value_of(size);
    for (Place const& place : binding.places) {
      cutgen_tensor const tensor{address(node, place), value_of(place.strides[0]), value_of(place.strides[1]),
                                 value_of(place.strides[2]), place.value};
      if (place.source == kBlockOutput && !tensor.data) return false;
      memcpy(words, &tensor, sizeof tensor);
      words += sizeof tensor / sizeof *words;
    }
    return true;
  }

  // Raises `bytes` to the most workspace that any of these nodes needs. Those with one binding need the same.
  Status find_most(List<Node> const& nodes, size_t& bytes, int manner) const {
    bool is_known[kBindings.size]{};
    for (Node const& node : nodes) {
      int64_t words[Tables::kMostBytes / 8];
      if (node.operation < 0 || is_known[node.binding] || !bind(node, words)) continue;
      is_known[node.binding] = true;
      size_t needed;
      CUTGEN_TRY(Operations::workspace_size(node.operation, words, &needed, stream_, manner | kInStep));
      if (needed > bytes) bytes = needed;
    }
    return kOk;
  }

  Status communicate(Node const& node) const {
    Binding const& binding = kBindings.items[node.binding];
    int64_t const count = value_of(binding.sizes.items[0]);
    if (!count) return kOk;
    void *const from = address(node, binding.places.items[0]), *const to = address(node, binding.places.items[1]);
    int const result = node.operation == kAllReduce ? args_.all_reduce(args_.user, to, count, stream_)
                                                    : args_.all_gather(args_.user, from, to, count, stream_);
    return result ? fail(kFailed, "%s: %s returned %d.", Model::kName, binding.name, result) : kOk;
  }

  Status walk(int manner) const {
    bool follows_a_kernel = false;  // what the engine queues may be a copy or an event, which nothing can overlap
    List<Node> const* const parts[]{&trunk(), &Model::kHeads[args_.head]};
    for (List<Node> const* nodes : parts) {
      for (Node const& node : *nodes) {
        int64_t words[Tables::kMostBytes / 8];
        if (node.operation >= 0 && !bind(node, words)) continue;
        if (args_.on_operation && !manner) args_.on_operation(args_.user, kBindings.items[node.binding].name);
        if (node.operation >= 0) {
          int const own = manner | kInStep | (follows_a_kernel ? 0 : kOrdinary);
          CUTGEN_TRY(Operations::run(node.operation, words, spare_, spare_bytes_, stream_, own));
        } else if (!manner) {
          CUTGEN_TRY(communicate(node));
        }
        follows_a_kernel = node.operation >= 0;
      }
    }
    return kOk;
  }
};

}  // namespace step
}  // namespace
}  // namespace cutgen::runtime
