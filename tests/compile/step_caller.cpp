// Calls net_step on the recording driver, which prints each launch. The arguments are TOKENS SEQUENCES HEAD FAULT.
#include <net.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

namespace {

char* next = reinterpret_cast<char*>(1L << 56);

template <class T = void> T* allocate(size_t bytes) {
  char* const start = next;
  next += (bytes + 255) / 256 * 256;
  return reinterpret_cast<T*>(start);
}

int all_reduce(void* user, void*, int64_t count, net_stream) {
  std::printf("the engine reduces %ld\n", long(count));
  return *static_cast<std::string*>(user) == "collective" ? 7 : 0;
}

int all_gather(void*, void const*, void*, int64_t count, net_stream) {
  return std::printf("the engine gathers %ld\n", long(count)), 0;
}

}  // namespace

int main(int, char** argv) {
  std::string fault = argv[4];
  net_step_args args{};
  args.tokens = std::atoi(argv[1]), args.sequences = std::atoi(argv[2]), args.head = std::atoi(argv[3]);
  args.pages = 64, args.page_size = fault == "page" ? 0 : 16, args.max_pages = 64;
  size_t bytes = 0, most = 0;
  if (fault == "sizes") {  // one size must serve every smaller call
    if (net_step_workspace_size_up_to(&args, &most, nullptr)) return 9;
    for (net_step_args fewer = args; fewer.tokens > 0; --fewer.tokens) {
      for (fewer.sequences = args.sequences; fewer.sequences > 0; fewer.sequences /= 2) {
        for (fewer.head = 0; fewer.head < 3; ++fewer.head) {
          if (net_step_workspace_size(&fewer, &bytes, nullptr) || bytes > most) return 9;
        }
      }
    }
    return 0;
  }

  std::vector<void*> weights, k, v;
  for (int i = 0; i < NET_WEIGHT_COUNT; ++i) weights.push_back(allocate(net_weights()[i].bytes));
  for (int i = 0; i < 2 * NET_BLOCKS; ++i) (i % 2 ? k : v).push_back(allocate(64 * 16 * NET_CACHE_BYTES_PER_TOKEN));
  args.weights = weights.data(), args.k_cache = k.data(), args.v_cache = v.data();
  args.token_ids = allocate<int32_t>(4 * args.tokens), args.q_offsets = allocate<int32_t>(4 * args.sequences + 4);
  args.lengths = allocate<int32_t>(4 * args.sequences), args.table = allocate<int32_t>(4 * 64 * args.sequences);
  args.temperature = allocate<float>(4 * args.sequences), args.seed = args.offset = allocate<int64_t>(8 * args.sequences);
  args.out = allocate(2 * args.tokens * NET_LOGITS);
  args.all_reduce = all_reduce, args.all_gather = all_gather, args.user = &fault;
  args.on_operation = [](void*, char const* name) { std::printf("> %s\n", name); };
  net_step_workspace_size(&args, &bytes, nullptr);

  if (fault == "weight") weights.back() = nullptr;
  if (fault == "host") k.back() = &bytes + 64 - uintptr_t(&bytes) / 8 % 2;
  if (fault == "table") args.table = nullptr;
  if (fault == "no_reduce") args.all_reduce = nullptr;
  net_status const status = net_step(&args, allocate(bytes), bytes - (fault == "workspace"), nullptr);
  if (status) std::puts(net_last_error());
  return status;
}
