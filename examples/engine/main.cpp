// Loads packed weights, and prints the tokens that follow a prompt. It needs only the driver.
//
//   engine PACKED_FILE COUNT TOKEN...
#include <model.h>

#include <cstdio>
#include <iterator>
#include <numeric>
#include <set>
#include <sstream>

#include "gpu.hpp"
#include "packed.hpp"

namespace {

static_assert(MODEL_TP == 1, "this example has no all-reduce, so export the model without --tp");

constexpr int kPageSize = 16, kMostTokens = 1 << 20;

using Ints = std::vector<int32_t>;

void check(model_status status) {
  if (status != MODEL_OK) throw std::runtime_error(model_last_error());
}

int32_t number(std::string const& text, int32_t end) {
  std::istringstream stream(text);
  int32_t value;
  if (stream >> value && stream.eof() && value >= 0 && value < end) return value;
  throw std::runtime_error(text + " is not a whole number below " + std::to_string(end) + ".");
}

// A list of buffers, as the step takes one.
struct Buffers {
  std::vector<gpu::Buffer> owned;
  std::vector<void*> addresses;

  void add(gpu::Buffer buffer) {
    addresses.push_back(buffer.data());
    owned.push_back(std::move(buffer));
  }
};

// Returns up to `count` new tokens, greedily. It stops after one that ends the text.
Ints generate(PackedFile& file, Ints const& prompt, int count) {
  if (file.metadata("layout") != MODEL_LAYOUT) {
    throw std::runtime_error("these weights were packed for another model. Export the library from their folder.");
  }
  std::istringstream listed(file.metadata("eos_token_ids"));
  std::set<int32_t> const ends{std::istream_iterator<int32_t>(listed), {}};

  check(model_init(0));
  gpu::use_device(0);
  Buffers weights, k_cache, v_cache;
  for (int i = 0; i < MODEL_WEIGHT_COUNT; ++i) {
    weights.add(gpu::Buffer(file.tensor(model_weights()[i].name, model_weights()[i].bytes)));
  }
  Ints pages((prompt.size() + count + kPageSize - 1) / kPageSize);  // the one sequence has them all
  std::iota(pages.begin(), pages.end(), 0);
  for (int block = 0; block < MODEL_BLOCKS; ++block) {
    k_cache.add(gpu::Buffer(pages.size() * kPageSize * MODEL_CACHE_BYTES_PER_TOKEN));
    if (MODEL_LATENT_DIM == 0) v_cache.add(gpu::Buffer(pages.size() * kPageSize * MODEL_CACHE_BYTES_PER_TOKEN));
  }
  gpu::Buffer const tokens(prompt), offsets(Ints(2)), length(Ints(1)), table(pages), next(Ints(1));
  gpu::Buffer const zero(std::vector<int64_t>(1));

  model_step_args args{};
  args.tokens = prompt.size(), args.sequences = 1;
  args.pages = args.max_pages = pages.size(), args.page_size = kPageSize;
  args.token_ids = tokens.data<int32_t>(), args.q_offsets = offsets.data<int32_t>();
  args.lengths = length.data<int32_t>(), args.table = table.data<int32_t>();
  args.weights = weights.addresses.data();
  args.k_cache = k_cache.addresses.data(), args.v_cache = v_cache.addresses.data();
  args.head = MODEL_HEAD_TOKENS, args.out = next.data();
  args.temperature = zero.data<float>(), args.seed = args.offset = zero.data<int64_t>();

  model_stream const stream = nullptr;  // or any cudaStream_t
  size_t workspace_bytes;
  check(model_step_workspace_size_up_to(&args, &workspace_bytes, stream));
  gpu::Buffer const workspace(workspace_bytes);

  // The first step takes the whole prompt, and each later one the token that was drawn last.
  Ints drawn;
  while (int(drawn.size()) < count && (drawn.empty() || !ends.count(drawn.back()))) {
    offsets.write(Ints{0, int32_t(args.tokens)});
    length.write(Ints{int32_t(prompt.size() + drawn.size())});
    check(model_step(&args, workspace.data(), workspace_bytes, stream));
    drawn.push_back(next.read<int32_t>());
    tokens.write(Ints{drawn.back()});
    args.tokens = 1;
  }
  return drawn;
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) throw std::runtime_error("usage: engine PACKED_FILE COUNT TOKEN...");
  PackedFile file(argv[1]);
  Ints prompt;
  for (int i = 3; i < argc; ++i) prompt.push_back(number(argv[i], MODEL_VOCABULARY));
  char const* separator = "";
  for (int32_t token : generate(file, prompt, number(argv[2], kMostTokens))) {
    std::printf("%s%d", separator, token);
    separator = " ";
  }
  std::puts("");
  return 0;
} catch (std::exception const& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
