// A stand-in for libcuda.so.1, for tests without a GPU. Its memory is the host's, and a launch does nothing.
// FAKE_CAPABILITY (such as 80), FAKE_DRIVER (such as 12040), FAKE_NAME and FAKE_GPUS choose what it claims to be.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static int setting(char const* name, int otherwise) { return getenv(name) ? atoi(getenv(name)) : otherwise; }
static int succeed(void) { return 0; }

int cuInit(void) { return 0; }
int cuDriverGetVersion(int* version) { return *version = setting("FAKE_DRIVER", 13000), 0; }
int cuDeviceGetCount(int* count) { return *count = setting("FAKE_GPUS", 1), 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name, int size) { return strncpy(name, getenv("FAKE_NAME") ?: "NVIDIA Fake", size), 0; }
int cuDeviceGetUuid(char* uuid, int device) { return memset(uuid, device, 16), 0; }
int cuOccupancyMaxActiveClusters(int* count) { return *count = 132, 0; }
int cuEventElapsedTime(float* milliseconds) { return *milliseconds = 1, 0; }
int cuTensorMapEncodeTiled(void) { return 0; }
int cuMemAlloc(void** data, size_t size) { return posix_memalign(data, 256, size) ? 2 : 0; }
int cuMemFree(void* data) { return free(data), 0; }
int cuMemcpyHtoD(void* to, void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyDtoH(void* to, void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyDtoD(void* to, void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemsetD8(void* to, unsigned char byte, size_t size) { return memset(to, byte, size), 0; }

int cuDeviceGetAttribute(int* value, int attribute) {
  int const capability = setting("FAKE_CAPABILITY", 90);
  return *value = attribute == 75 ? capability / 10 : attribute == 76 ? capability % 10 : 132, 0;
}

int cuGetProcAddress_v2(char const* name, void** function, int version, uint64_t flags, int* status) {
  // A driver has no form of a function that is newer than itself.
  int const is_too_new = version > setting("FAKE_DRIVER", 13000);
  void* const found = dlsym(dlopen("libcuda.so.1", RTLD_NOW), name);
  *function = is_too_new ? NULL : found ? found : (void*)succeed;
  if (status) *status = is_too_new ? 2 : 0;
  return 0;
}
