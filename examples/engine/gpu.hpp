// GPU buffers straight from the driver, so that this example needs no CUDA toolkit. An engine has its own.
#pragma once

#include <dlfcn.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace gpu {

template <class... Args> int try_call(char const* name, Args... args) {
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  return reinterpret_cast<int (*)(Args...)>(dlsym(driver, name))(args...);
}

template <class... Args> void call(char const* name, Args... args) {
  if (int const result = try_call(name, args...)) {
    throw std::runtime_error(std::string(name) + " failed with error " + std::to_string(result));
  }
}

inline void use_device(int device) {
  void* context;
  call("cuDevicePrimaryCtxRetain", &context, device);
  call("cuCtxSetCurrent", context);
}

// Owns memory on the GPU. Its copies are in the order of the default stream.
class Buffer {
  std::unique_ptr<void, void (*)(void*)> data_{nullptr, [](void* data) { try_call("cuMemFree_v2", data); }};

 public:
  explicit Buffer(size_t bytes) {
    void* data;
    call("cuMemAlloc_v2", &data, bytes);
    data_.reset(data);
  }

  template <class T> explicit Buffer(std::vector<T> const& values) : Buffer(values.size() * sizeof(T)) { write(values); }

  template <class T = void> T* data() const { return static_cast<T*>(data_.get()); }

  template <class T> void write(std::vector<T> const& values) const {
    call("cuMemcpyHtoD_v2", data(), values.data(), values.size() * sizeof(T));
  }

  template <class T> T read() const {
    T value{};
    call("cuMemcpyDtoH_v2", &value, data(), sizeof value);
    return value;
  }
};

}  // namespace gpu
