// The part of the CUDA driver's binary interface that the runtime uses, found with dlopen. It needs no CUDA header.
#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cutgen/runtime/status.hpp>

namespace cutgen::runtime {
namespace {

using Handle = void*;  // a context, stream, module or function

constexpr int kNoDevice = 100;
constexpr int kSmCount = 16, kMajor = 75, kMinor = 76, kReadsPageableMemory = 88, kSmemLimit = 97;  // of a device
constexpr int kMemoryType = 2, kIsManaged = 8, kOrdinal = 9, kDeviceMemory = 2;                     // of a pointer
constexpr int kStaticSmem = 1, kMaxDynamicSmem = 8;                                                 // of a function
constexpr int kClusterDimension = 4, kDependentLaunch = 6;                                          // of a launch
constexpr int kRelaxedCapture = 2;
constexpr uintptr_t kLastDefaultStream = 2;  // null, legacy and per-thread belong to whichever context is current

struct LaunchAttribute {
  int id;
  alignas(8) uint32_t value[16];
};

struct LaunchConfig {
  uint32_t grid[3], block[3], smem_bytes;
  Handle stream;
  LaunchAttribute* attributes;
  uint32_t attribute_count;
};

#define CUTGEN_DRIVER_FUNCTIONS(F)                                              \
  F(cuInit, "", unsigned)                                                       \
  F(cuDriverGetVersion, "", int*)                                               \
  F(cuGetErrorName, "", int, char const**)                                      \
  F(cuDeviceGetCount, "", int*)                                                 \
  F(cuDeviceGetName, "", char*, int, int)                                       \
  F(cuDeviceGetAttribute, "", int*, int, int)                                   \
  F(cuDevicePrimaryCtxRetain, "", Handle*, int)                                 \
  F(cuDevicePrimaryCtxRelease, "_v2", int)                                      \
  F(cuCtxGetCurrent, "", Handle*)                                               \
  F(cuCtxGetDevice, "", int*)                                                   \
  F(cuCtxGetId, "", Handle, unsigned long long*)                                \
  F(cuCtxPushCurrent, "_v2", Handle)                                            \
  F(cuCtxPopCurrent, "_v2", Handle*)                                            \
  F(cuStreamGetCtx, "", Handle, Handle*)                                        \
  F(cuStreamIsCapturing, "", Handle, int*)                                      \
  F(cuThreadExchangeStreamCaptureMode, "", int*)                                \
  F(cuPointerGetAttributes, "", unsigned, int const*, void**, void const*)      \
  F(cuModuleLoadData, "", Handle*, void const*)                                 \
  F(cuModuleUnload, "", Handle)                                                 \
  F(cuModuleGetFunction, "", Handle*, Handle, char const*)                      \
  F(cuFuncGetAttribute, "", int*, int, Handle)                                  \
  F(cuFuncSetAttribute, "", Handle, int, int)                                   \
  F(cuOccupancyMaxActiveClusters, "", int*, Handle, LaunchConfig const*)        \
  F(cuOccupancyMaxActiveBlocksPerMultiprocessor, "", int*, Handle, int, size_t) \
  F(cuTensorMapEncodeTiled, "", void*)                                          \
  F(cuMemsetD8Async, "", void*, unsigned char, size_t, Handle)                  \
  F(cuLaunchKernelEx, "", LaunchConfig const*, Handle, void**, void**)

struct Driver {
#define CUTGEN_DECLARE(name, suffix, ...) int (*name)(__VA_ARGS__);
  CUTGEN_DRIVER_FUNCTIONS(CUTGEN_DECLARE)
#undef CUTGEN_DECLARE
  int version;
  char why_not[sizeof last_error];  // empty once it has started
} driver;

char const* name_of(int result) {
  char const* name = nullptr;
  driver.cuGetErrorName(result, &name);
  return name ? name : "an unknown error";
}

Status checked(int result, char const* doing) {
  return result ? fail(kFailed, "%s failed with %s.", doing, name_of(result)) : kOk;
}

Status open_driver() {
  void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  if (!library) return fail(kNoDriver, "no NVIDIA driver was found (%s). Install one.", dlerror());
#define CUTGEN_FIND(name, suffix, ...)                                                          \
  if (!(driver.name = reinterpret_cast<decltype(driver.name)>(dlsym(library, #name suffix)))) { \
    return fail(kNoDriver, "the NVIDIA driver is too old: it has no %s. Upgrade it.", #name);   \
  }
  CUTGEN_DRIVER_FUNCTIONS(CUTGEN_FIND)
#undef CUTGEN_FIND
  if (int const result = driver.cuInit(0)) {
    if (result != kNoDevice) return fail(kNoDriver, "the NVIDIA driver did not start: %s.", name_of(result));
    return fail(kNoDriver, "the NVIDIA driver sees no GPU. Check CUDA_VISIBLE_DEVICES, or a container's --gpus.");
  }
  return checked(driver.cuDriverGetVersion(&driver.version), "reading the driver's version");
}

Status start_driver() {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, [] {
    if (open_driver()) memcpy(driver.why_not, last_error, sizeof last_error);
  });
  return driver.why_not[0] ? fail(kNoDriver, "%s", driver.why_not) : kOk;
}

struct Place {
  int type = 0, is_managed = 0, device = 0;  // the type stays 0 for memory that the driver does not know

  explicit Place(void const* pointer) {
    int const wanted[]{kMemoryType, kIsManaged, kOrdinal};
    void* values[]{&type, &is_managed, &device};
    driver.cuPointerGetAttributes(3, wanted, values, pointer);
  }

  bool is_on_a_gpu() const { return type == kDeviceMemory && !is_managed; }
};

// Makes a context current, and gives the thread back as it was.
class Scope {
  bool pushed_ = false;
  int retained_ = -1;

 public:
  Handle context = nullptr;

  Status enter_device(int device) {
    int count = 0;
    driver.cuDeviceGetCount(&count);
    if (device < 0 || device >= count) return fail(kRefused, "there is no GPU %d: the driver sees %d.", device, count);
    CUTGEN_TRY(checked(driver.cuDevicePrimaryCtxRetain(&context, device), "opening the GPU"));
    retained_ = device;
    return push();
  }

  // Enters the stream's context. A default stream uses the current one, or failing that, the one that holds `pointer`.
  Status enter_stream(Handle stream, void const* pointer) {
    Handle current = nullptr;
    CUTGEN_TRY(checked(driver.cuCtxGetCurrent(&current), "finding the current context"));
    context = current;
    if (uintptr_t(stream) > kLastDefaultStream) {
      CUTGEN_TRY(checked(driver.cuStreamGetCtx(stream, &context), "finding the stream's context"));
      return context == current ? kOk : push();
    }
    if (current) return kOk;
    Place const place(pointer);
    return enter_device(place.is_on_a_gpu() ? place.device : 0);
  }

  // Kernels now live in the context, so it must outlast this scope.
  void keep() { retained_ = -1; }

  ~Scope() {
    if (pushed_) driver.cuCtxPopCurrent(&context);
    if (retained_ >= 0) driver.cuDevicePrimaryCtxRelease(retained_);
  }

 private:
  Status push() {
    CUTGEN_TRY(checked(driver.cuCtxPushCurrent(context), "making the context current"));
    pushed_ = true;
    return kOk;
  }
};

}  // namespace
}  // namespace cutgen::runtime
