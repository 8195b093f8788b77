// Calls the exported library `net` on recording_driver.c. The argument names a scenario.
#include <net.h>

#include <cstdio>
#include <cstdlib>
#include <string>
#include <thread>
#include <vector>

extern "C" {
extern int loads, unloads, launches, retained, resets, is_capturing, loads_until_failure;
extern __thread uint64_t last_address;
int cuCtxSetCurrent(uintptr_t), cuCtxGetCurrent(uintptr_t*);
}

#define EXPECT(holds) \
  if (!(holds)) std::printf("line %d: %s\n%s\n", __LINE__, #holds, net_last_error()), std::exit(1)

static char* on_gpu(uint64_t device, uint64_t index) {
  return reinterpret_cast<char*>((device + 1) << 56 | index << 40);
}
static net_stream stream_of(uintptr_t device) { return reinterpret_cast<net_stream>(0x1000 * (device + 1)); }
static bool says(char const* text) { return std::string(net_last_error()).find(text) != std::string::npos; }

static net_up_args up(int64_t m, int device = 0) {
  net_up_args args = net_up_packed(m);
  args.a.data = on_gpu(device, 1), args.b.data = on_gpu(device, 2), args.out.data = on_gpu(device, 3);
  return args;
}

static net_status call(net_up_args const& args, net_stream stream = nullptr) {
  return net_up(&args, nullptr, 0, stream);
}

static void dispatch() {
  for (int64_t m : {0, 1, 16, 16, 17, 32, 33, 100000}) EXPECT(call(up(m)) == NET_OK);
  net_up_args batch = up(8);
  batch.batch = 5, batch.a.batch_stride = 8 * batch.k, batch.out.batch_stride = 8 * batch.n;
  EXPECT(call(batch) == NET_OK);
}

static void loading() {
  loads_until_failure = 1;
  EXPECT(net_init(0) == NET_FAILED && says("OUT_OF_MEMORY") && loads == unloads && retained == 0);
  EXPECT(net_init(7) == NET_REFUSED && says("no GPU 7"));
  is_capturing = 1;
  EXPECT(call(up(1)) == NET_OK && loads - unloads == 2);
  int const once = loads;
  EXPECT(net_init(0) == NET_OK && net_init(-1) == NET_OK && call(up(999)) == NET_OK && loads == once);
  ++resets;
  EXPECT(call(up(1)) == NET_OK && loads == once + 2);
}

static void devices() {
  uintptr_t current;
  EXPECT(call(up(1, 1)) == NET_OK);  // with no context, the arguments choose
  EXPECT(!cuCtxGetCurrent(&current) && !current);
  cuCtxSetCurrent(0x100);
  EXPECT(call(up(1, 0)) == NET_OK && call(up(1, 1), stream_of(1)) == NET_OK);
  EXPECT(call(up(1, 1)) == NET_REFUSED && says("a is on GPU 1, and the stream is on GPU 0"));
  EXPECT(call(up(1, 2), stream_of(2)) == NET_WRONG_CHIP && says("sm_90a, and GPU 2 is Fake 86 (sm_86)"));
  EXPECT(net_init(2) == NET_WRONG_CHIP);
  EXPECT(!cuCtxGetCurrent(&current) && current == 0x100);
}

static void refusals() {
  net_up_args args = up(16);
  size_t bytes;
  EXPECT(net_up(nullptr, nullptr, 0, nullptr) == NET_REFUSED && says("net_up: args is a null pointer"));
  EXPECT(net_up_workspace_size(&args, nullptr, nullptr) == NET_REFUSED);
  EXPECT(call(net_up_packed(16)) == NET_REFUSED && says("is a null pointer"));
  EXPECT(call(up(-1)) == NET_REFUSED && says("sizes must be"));
  args.batch = args.m = INT64_MAX;
  EXPECT(call(args) == NET_REFUSED && net_up_workspace_size(&args, &bytes, nullptr) == NET_REFUSED);
  args = up(16), args.b.row_stride = args.n, args.b.col_stride = 1;
  EXPECT(call(args) == NET_REFUSED && says("--layout rrr"));
  args = up(16), args.out.data = on_gpu(0, 1);
  EXPECT(call(args) == NET_REFUSED && says("overlaps a"));
  args = up(16), args.b.data = reinterpret_cast<void*>(0x10000);
  EXPECT(call(args) == NET_REFUSED && says("b is not memory that the GPU can reach"));
  EXPECT(launches == 0);
}

static void workspace() {
  net_up_args args = net_up_packed(16);
  size_t bytes = 1;
  EXPECT(net_up_workspace_size(&args, &bytes, nullptr) == NET_OK && bytes == 0);
  args = up(16), args.a.data = on_gpu(0, 1) + 2;
  EXPECT(net_up_workspace_size(&args, &bytes, nullptr) == NET_OK && bytes == size_t(16 * args.k * 2));
  size_t most = 0;
  EXPECT(net_up_workspace_size_up_to(&args, &most, nullptr) == NET_OK && most == bytes);
  EXPECT(call(args) == NET_NEEDS_WORKSPACE && net_up(&args, on_gpu(0, 4), bytes - 1, nullptr) == NET_NEEDS_WORKSPACE);
  EXPECT(net_up(&args, on_gpu(0, 4) + 8, bytes, nullptr) == NET_REFUSED && says("256") && launches == 0);
  for (int again = 0; again < 2; ++again) EXPECT(net_up(&args, on_gpu(0, 4), bytes, nullptr) == NET_OK);
  args = up(16), args.k = 0;
  EXPECT(net_up(&args, on_gpu(0, 4), 1 << 20, nullptr) == NET_OK);
}

// More distinct calls than are remembered, from threads that all arrive before anything is loaded.
static void threads() {
  std::vector<std::thread> all;
  for (int t = 0; t < 8; ++t) {
    all.emplace_back([t] {
      for (int i = 0; i < 6000; ++i) {
        net_up_args args = up(16, t % 2);
        args.b.data = on_gpu(t % 2, 10 + (i % 3 ? i % 1500 : 0));
        EXPECT(call(args, stream_of(t % 2)) == NET_OK && last_address == uintptr_t(args.b.data));
      }
      EXPECT(call(up(-1 - t)) == NET_REFUSED && says(("got " + std::to_string(-1 - t)).c_str()));
    });
  }
  for (std::thread& thread : all) thread.join();
  EXPECT(launches == 8 * 6000 && loads == 4);
}

int main(int, char** arguments) {
  std::string const name = arguments[1];
  if (name == "dispatch") dispatch();
  else if (name == "loading") loading();
  else if (name == "devices") devices();
  else if (name == "refusals") refusals();
  else if (name == "workspace") workspace();
  else if (name == "threads") threads();
  else return 2;
}
