// A stand-in for libcuda.so.1 that an exported library can run on. It computes nothing, and prints what is queued.
//
// FAKE_CHIPS lists each GPU's capability, as in "90,80". GPU d's context is handle 0x100 + d, and its streams are
// 0x1000 * (d + 1) + i. An address's top byte is its GPU plus 1; with none it is the host's.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef struct {
  int id;
  _Alignas(8) uint32_t value[16];
} Attribute;

typedef struct {
  uint32_t grid[3], block[3], smem;
  uintptr_t stream;
  Attribute* attributes;
  uint32_t count;
} Config;

typedef struct {
  char const *image, *entry;
  uintptr_t context;
  uint32_t smem_limit;
} Function;

static _Thread_local uintptr_t contexts[8];
static _Thread_local int depth, capture_mode;
_Thread_local uint64_t last_address;  // the first that the latest launch's parameters hold
int loads, unloads, launches, retained, resets, is_capturing, loads_until_failure = -1;

static int setting(char const* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static char const* chips(void) { return getenv("FAKE_CHIPS") ? getenv("FAKE_CHIPS") : "90"; }
static int chip(int device) { return atoi(chips() + 3 * device); }
static void count(int* counter, int by) { __atomic_add_fetch(counter, by, __ATOMIC_RELAXED); }

int cuInit(void) { return *chips() ? 0 : 100; }
int cuDriverGetVersion(int* version) { return *version = setting("FAKE_DRIVER", 13000), 0; }
int cuGetErrorName(int error, char const** name) { return *name = error == 2 ? "CUDA_ERROR_OUT_OF_MEMORY" : NULL, 0; }
int cuDeviceGetCount(int* total) { return *total = (strlen(chips()) + 1) / 3, 0; }
int cuDeviceGetName(char* name, int size, int device) { return snprintf(name, size, "Fake %d", chip(device)), 0; }
int cuDevicePrimaryCtxRetain(uintptr_t* context, int device) {
  return count(&retained, 1), *context = 0x100 + device, 0;
}
int cuDevicePrimaryCtxRelease_v2(void) { return count(&retained, -1), 0; }
int cuCtxGetCurrent(uintptr_t* context) { return *context = contexts[depth], 0; }
int cuCtxSetCurrent(uintptr_t context) { return contexts[depth] = context, 0; }
int cuCtxPushCurrent_v2(uintptr_t context) { return contexts[++depth] = context, 0; }
int cuCtxPopCurrent_v2(uintptr_t* context) { return *context = contexts[depth--], 0; }
int cuCtxGetDevice(int* device) { return *device = contexts[depth] - 0x100, !contexts[depth]; }
int cuCtxGetId(uintptr_t context, unsigned long long* id) { return *id = context + 0x10 * resets, 0; }
int cuStreamGetCtx(uintptr_t stream, uintptr_t* context) { return *context = 0xff + stream / 0x1000, 0; }
int cuStreamIsCapturing(uintptr_t stream, int* status) { return *status = is_capturing, 0; }
int cuFuncGetAttribute(int* value) { return *value = 1024, 0; }
int cuFuncSetAttribute(Function* function, int attribute, uint32_t bytes) { return function->smem_limit = bytes, 0; }
int cuOccupancyMaxActiveClusters(int* clusters) { return *clusters = 132, 0; }
int cuOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks) { return *blocks = 1, 0; }
int cuModuleUnload(Function* module) { return count(&unloads, 1), free(module), 0; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute == 97) return *value = 232448, 0;
  *value = attribute == 75 ? chip(device) / 10 : attribute == 76 ? chip(device) % 10 : attribute == 16 ? 132 : 0;
  return 0;
}

int cuThreadExchangeStreamCaptureMode(int* mode) {
  int const before = capture_mode;
  return capture_mode = *mode, *mode = before, 0;
}

int cuPointerGetAttributes(unsigned total, int const* attributes, int** values, uint64_t address) {
  int const device = (address >> 56) - 1;
  for (unsigned i = 0; i < total; ++i)
    *values[i] = attributes[i] == 2 ? 2 * (device >= 0) : attributes[i] == 9 ? device : 0;
  return 0;
}

int cuTensorMapEncodeTiled(uint64_t* map, int type, int rank, uint64_t address) { return *map = address, 0; }

int cuModuleLoadData(Function** module, char const* image) {
  if (is_capturing && capture_mode != 2) return 900;
  if (loads_until_failure >= 0 && !loads_until_failure--) return 2;
  count(&loads, 1);
  *(*module = malloc(sizeof(Function))) = (Function){image, NULL, contexts[depth]};
  return 0;
}

int cuModuleGetFunction(Function** function, Function const* module, char const* entry) {
  *(*function = malloc(sizeof(Function))) = (Function){module->image, entry, module->context, 48 << 10};
  return 0;
}

// Buffers lie end to end, so a planner sees an overlap if one is too short.
int cuMemAlloc_v2(uint64_t* address, size_t size) {
  static uint64_t next = 1ull << 56;
  return *address = next, next += (size + 255) / 256 * 256, 0;
}
int cuMemFree_v2(void) { return 0; }
int cuMemcpyHtoD_v2(void) { return 0; }
int cuMemcpyDtoD_v2(void) { return 0; }
int cuMemsetD8_v2(void) { return 0; }
int cuCtxSynchronize(void) { return 0; }

// The file that FAKE_RESULT names stands in for what the kernels would have stored.
int cuMemcpyDtoH_v2(void* to, uint64_t from, size_t size) {
  FILE* const file = getenv("FAKE_RESULT") ? fopen(getenv("FAKE_RESULT"), "rb") : NULL;
  if (!file) return 0;
  size_t const copied = fread(to, 1, size, file);
  return fclose(file), copied != size;
}

// A graph's launches are printed as it is captured, and each replay takes a millisecond.
int cuStreamCreate(uintptr_t* stream) { return *stream = 0x1000 * (contexts[depth] - 0xff), 0; }
int cuStreamSynchronize(void) { return 0; }
int cuStreamBeginCapture_v2(void) { return is_capturing = 1, 0; }
int cuStreamEndCapture(void) { return is_capturing = 0; }
int cuGraphInstantiateWithFlags(void) { return 0; }
int cuGraphLaunch(void) { return 0; }
int cuEventCreate(void) { return 0; }
int cuEventRecord(void) { return 0; }
int cuEventElapsedTime(float* milliseconds) { return *milliseconds = 1, 0; }

int cuMemsetD8Async(uint64_t address, unsigned char byte, size_t size) { return printf("clear %zu\n", size), 0; }

// As the real one does, it refuses a function or a stream of another context, and more shared memory than allowed.
int cuLaunchKernelEx(Config const* config, Function const* function, uint64_t** parameters) {
  uintptr_t const context = config->stream > 2 ? 0xff + config->stream / 0x1000 : contexts[depth];
  if (function->context != context || context != contexts[depth]) return 400;
  if (config->smem > function->smem_limit) return 1;
  uint32_t cluster = 1, pdl = 0;
  for (Attribute const* a = config->attributes; a < config->attributes + config->count; ++a) {
    if (a->id == 4) cluster = a->value[0] * a->value[1];
    if (a->id == 6) pdl = a->value[0];
  }
  count(&launches, 1);
  last_address = parameters[0][0];
  if (getenv("FAKE_QUIET")) return 0;
  printf("%s %s gpu=%d blocks=%u smem=%u cluster=%u pdl=%u\n", function->entry,
         *function->image == 0x7f ? "cubin" : "ptx", (int)(context - 0x100), config->grid[0], config->smem, cluster,
         pdl);
  return 0;
}
