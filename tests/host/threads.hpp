// Enough of CUDA for the host compiler to run a generated kernel.cu. A block's threads take turns on one core.
//
// A thread runs until its next barrier. A warp so runs as far ahead of the others as the block's barriers let it, and a
// missing barrier gives a wrong result every time.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <cutgen/core/abi.h>
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <functional>

#define __CUDACC__
#undef __shared__
#define __shared__ thread_local
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __forceinline__
#define __forceinline__ inline
#undef __grid_constant__
#define __grid_constant__

constexpr int kHostSmemBytes = 1 << 18;
extern "C" {
alignas(1024) thread_local char smem[kHostSmemBytes];
}
static dim3 threadIdx, blockIdx, blockDim, gridDim;

namespace host {

constexpr int kMostThreads = 1024, kScheduler = kMostThreads, kStackBytes = 1 << 16;

static jmp_buf places[kMostThreads + 1];
static int thread = kScheduler, threads, started;
static uint32_t smem_bytes;
static std::function<void()> entry;

// swapcontext would make a system call each time.
__attribute__((noinline)) static void switch_to(int next) {
  if (_setjmp(places[thread])) return;
  thread = next;
  threadIdx = dim3(next % blockDim.x, next / blockDim.x);
  _longjmp(places[next], 1);
}

static void serve() {
  for (int next = kScheduler;; next = thread + 1 < threads ? thread + 1 : kScheduler) {
    switch_to(next);
    entry();
  }
}

static void start_thread() {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {malloc(kStackBytes), 0, kStackBytes};
  makecontext(&context, serve, 0);
  if (_setjmp(places[kScheduler])) return;
  thread = started++;
  setcontext(&context);
}

// Returns whether every block stayed inside its shared memory, which starts as NaN.
template <class Params> bool launch(void (*kernel)(Params), cutgen_step const& step) {
  Params params;
  memcpy(static_cast<void*>(&params), step.params, sizeof params);
  entry = [&] { kernel(params); };
  gridDim = dim3(step.grid[0], step.grid[1], step.grid[2]);
  blockDim = dim3(step.block[0], step.block[1]);
  threads = blockDim.x * blockDim.y;
  smem_bytes = step.smem_bytes;
  while (started < threads) start_thread();
  memset(smem, 0xff, kHostSmemBytes);
  for (uint32_t i = 0; i < gridDim.x * gridDim.y * gridDim.z; ++i) {
    blockIdx = dim3(i % gridDim.x, i / gridDim.x % gridDim.y, i / gridDim.x / gridDim.y);
    memset(smem, 0xff, smem_bytes);
    switch_to(0);
  }
  return !memcmp(smem + smem_bytes, smem + smem_bytes + 1, kHostSmemBytes - smem_bytes - 1);
}

}  // namespace host

static void __syncwarp() { host::switch_to(host::thread / 32 * 32 + (host::thread + 1) % 32); }
static void __syncthreads() { host::switch_to((host::thread + 1) % host::threads); }
static uint32_t __funnelshift_r(uint32_t low, uint32_t high, int bits) { return (uint64_t(high) << 32 | low) >> bits; }
static int __clz(uint32_t bits) { return bits ? __builtin_clz(bits) : 32; }
static int __float2int_rn(float value) { return value != value ? 0 : int(rintf(fminf(fmaxf(value, -1e9f), 1e9f))); }

static float __uint2float_rz(uint32_t value) { return double(float(value)) > value ? nextafterf(value, 0) : value; }

static float __uint_as_float(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

static int __float_as_int(float value) {
  int bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

// `mask` is an aligned group of lanes, which take turns among themselves.
template <class T> T __shfl_sync(uint32_t mask, T value, int source, int width = 32) {
  static T shown[32];
  int const lanes = __builtin_popcount(mask), lane = host::thread % 32;
  auto const take_turns = [&] { host::switch_to(host::thread / lanes * lanes + (host::thread + 1) % lanes); };
  shown[lane] = value;
  take_turns();
  value = shown[lane / width * width + (source & (width - 1))];
  take_turns();
  return value;
}

template <class T> T __shfl_xor_sync(uint32_t mask, T value, int distance) {
  return __shfl_sync(mask, value, host::thread % 32 ^ distance);
}

static uint32_t __reduce_max_sync(uint32_t mask, uint32_t value) {
  for (int distance = 1; distance < 32; distance *= 2) value = std::max(value, __shfl_xor_sync(mask, value, distance));
  return value;
}
