// A library's kernels, loaded in one CUDA context. Loading takes a lock; finding what is loaded does not.
#pragma once

#include <stdlib.h>

#include <cutgen/runtime/planner_image.hpp>
#include <cutgen/runtime/recent.hpp>

namespace cutgen::runtime {
namespace {

template <int kEntries> struct LoadedKernel {
  Handle module, functions[kEntries];
  cutgen_device facts;
};

struct Chip {
  int device, major, minor, sm_count, smem_limit, reads_pageable_memory;
  char name[100];

  Status read() {
    CUTGEN_TRY(checked(driver.cuCtxGetDevice(&device), "finding the context's GPU"));
    driver.cuDeviceGetName(name, sizeof name, device);
    driver.cuDeviceGetAttribute(&major, kMajor, device);
    driver.cuDeviceGetAttribute(&minor, kMinor, device);
    driver.cuDeviceGetAttribute(&sm_count, kSmCount, device);
    driver.cuDeviceGetAttribute(&smem_limit, kSmemLimit, device);
    driver.cuDeviceGetAttribute(&reads_pageable_memory, kReadsPageableMemory, device);
    return kOk;
  }

  bool runs_cubins_of(Route const& route) const {
    bool const is_orin = major == 8 && minor == 7;  // which other 8.x cubins do not run on
    return route.major == major && (route.is_portable && !is_orin ? route.minor <= minor : route.minor == minor);
  }

  // The newest cubins that run here, or else the newest PTX that does.
  Route const* choose(Operation const& operation) const {
    Route const* best = nullptr;
    int best_rank = 0;
    for (Route const& route : operation.routes) {
      int const age = 100 * route.major + route.minor;
      int const rank = runs_cubins_of(route) ? 10000 + age : route.is_portable && age < 100 * major + minor ? age : 0;
      if (rank > best_rank) best = &route, best_rank = rank;
    }
    return best;
  }

  Status refuse(Operation const& operation) const {
    char archs[100] = "";
    for (Route const& route : operation.routes) {
      size_t const used = strlen(archs);
      snprintf(archs + used, sizeof archs - used, "%s%s", used ? ", " : "", route.arch);
    }
    return fail(kWrongChip, "%s has kernels for %s, and GPU %d is %s (sm_%d%d). Export kernels for that --arch.",
                operation.name, archs, device, name, major, minor);
  }
};

template <class Loaded>
Status load_kernel(Kernel const& kernel, cutgen_info const& info, Chip const& chip, bool from_cubin, Loaded& loaded) {
  if (kernel.cuda_major > driver.version / 1000) {
    return fail(kNoDriver, "the driver supports CUDA %d.%d, and the kernels were built with CUDA %d. Upgrade it.",
                driver.version / 1000, driver.version % 1000 / 10, kernel.cuda_major);
  }
  if (int const result = driver.cuModuleLoadData(&loaded.module, from_cubin ? kernel.cubin : kernel.ptx)) {
    loaded.module = nullptr;
    return fail(kFailed, "loading %s failed with %s.", kernel.name, name_of(result));
  }
  // Asking for a function makes the driver load it now, and not at its first launch.
  for (int i = 0; i < kernel.entries.size; ++i) {
    int const result = driver.cuModuleGetFunction(&loaded.functions[i], loaded.module, kernel.entries.items[i]);
    CUTGEN_TRY(checked(result, "loading an entry point"));
  }
  // Only a plan says how much shared memory the other entry points take, so each may have all that is left.
  for (int i = 1; i < kernel.entries.size; ++i) {
    int fixed = 0;
    driver.cuFuncGetAttribute(&fixed, kStaticSmem, loaded.functions[i]);
    int const result = driver.cuFuncSetAttribute(loaded.functions[i], kMaxDynamicSmem, chip.smem_limit - fixed);
    CUTGEN_TRY(checked(result, "allowing an entry point its shared memory"));
  }
  if (driver.cuFuncSetAttribute(loaded.functions[0], kMaxDynamicSmem, info.smem_bytes)) {
    return fail(kWrongChip, "%s needs %d bytes of shared memory, and %s has fewer. Export kernels for sm_%d%d.",
                kernel.name, info.smem_bytes, chip.name, chip.major, chip.minor);
  }
  loaded.facts.sm_count = chip.sm_count;
  loaded.facts.encode_tensor_map = reinterpret_cast<void*>(driver.cuTensorMapEncodeTiled);
  if (chip.major < 9) {  // no clusters, but a lone block counts as one
    int blocks = 0;
    driver.cuOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, loaded.functions[0], info.threads, info.smem_bytes);
    loaded.facts.resident_clusters[1] = blocks * chip.sm_count;
    return kOk;
  }
  for (uint32_t size = 1; size <= CUTGEN_MAX_CLUSTER; ++size) {
    LaunchAttribute cluster{kClusterDimension, {size, 1, 1}};
    LaunchConfig const probe{{size, 1, 1}, {uint32_t(info.threads), 1, 1}, uint32_t(info.smem_bytes), {}, &cluster, 1};
    int& count = loaded.facts.resident_clusters[size];
    if (driver.cuOccupancyMaxActiveClusters(&count, loaded.functions[0], &probe)) count = 0;
  }
  return kOk;
}

// `Tables` has the arrays `kKernels` and `kOperations`, and the most entry points and bytes of arguments among them.
template <class Tables> struct Context {
  static constexpr List<Kernel> kKernels = Tables::kKernels;
  static constexpr List<Operation> kOperations = Tables::kOperations;
  static inline Planner planners[kKernels.size];

  Context* next;
  unsigned long long id;  // never reused, as a handle is when a device is reset
  Chip chip;
  Route const* routes[kOperations.size];  // null where the operation has nothing for this chip
  LoadedKernel<Tables::kMostEntries> kernels[kKernels.size];
  RecentPlans<Key<Tables::kMostBytes>> recent;
  RecentPages pages;

  // Finds the scope's context, and loads its kernels if this is the first use of it.
  static Status find(Scope& scope, Context*& context) {
    unsigned long long id;
    CUTGEN_TRY(checked(driver.cuCtxGetId(scope.context, &id), "identifying the context"));
    if ((context = search(id))) return kOk;
    pthread_mutex_lock(&loading);
    Status const status = (context = search(id)) ? kOk : add(id, context);
    pthread_mutex_unlock(&loading);
    if (!status) scope.keep();
    return status;
  }

 private:
  static inline Context* first;
  static inline pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

  static Context* search(unsigned long long id) {
    Context* context = __atomic_load_n(&first, __ATOMIC_ACQUIRE);
    while (context && context->id != id) context = context->next;
    return context;
  }

  // A failure leaves nothing behind, so a later call tries again.
  static Status add(unsigned long long id, Context*& added) {
    added = static_cast<Context*>(calloc(1, sizeof(Context)));
    if (!added) return fail(kFailed, "the host is out of memory.");
    int mode = kRelaxedCapture;  // a graph may be being captured
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    Status const status = added->load();
    for (auto const& kernel : added->kernels) {
      if (status && kernel.module) driver.cuModuleUnload(kernel.module);
    }
    driver.cuThreadExchangeStreamCaptureMode(&mode);
    if (status) return free(added), status;
    added->id = id, added->next = first;
    __atomic_store_n(&first, added, __ATOMIC_RELEASE);
    return kOk;
  }

  Status load(Route const& route, List<Row> const& rows) {
    for (Row const& row : rows) {
      if (kernels[row.kernel].module) continue;
      Kernel const& kernel = kKernels.items[row.kernel];
      Planner& planner = planners[row.kernel];
      CUTGEN_TRY(load_planner(kernel, planner));
      CUTGEN_TRY(load_kernel(kernel, planner.info, chip, chip.runs_cubins_of(route), kernels[row.kernel]));
    }
    return kOk;
  }

  Status load() {
    CUTGEN_TRY(chip.read());
    bool has_any = false;
    for (int i = 0; i < kOperations.size; ++i) {
      if (!(routes[i] = chip.choose(kOperations.items[i]))) continue;
      has_any = true;
      CUTGEN_TRY(load(*routes[i], routes[i]->rows));
      CUTGEN_TRY(load(*routes[i], routes[i]->step_rows));
    }
    return has_any ? kOk : chip.refuse(kOperations.items[0]);
  }
};

}  // namespace
}  // namespace cutgen::runtime
