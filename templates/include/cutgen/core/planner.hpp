// Writes a plan: workspace, steps, or the reason for a refusal. Plain C++; never allocates, prints or throws.
#pragma once

#include <cutgen/core/abi.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <cutgen/core/types.hpp>

namespace cutgen {

// Kernels index in 32 bits, and round sizes up to whole clusters of tiles.
constexpr int64_t kMaxSize = (int64_t(1) << 31) - (1 << 16);
constexpr int64_t kMaxTiles = 1 << 27;
constexpr int64_t kGridLimit = 65535;  // CUDA's limit on a grid's y and z

struct Dim {
  uint32_t x = 1, y = 1, z = 1;
};

struct Geometry {
  Dim grid, block, cluster;
  uint32_t smem_bytes = 0;
};

class Planner {
 public:
  static constexpr uint64_t kWorkspaceAlignment = 256;

  cutgen_launch const& launch;
  cutgen_device const& device;

  Planner(cutgen_launch const& launch, cutgen_device const& device, cutgen_plan& plan)
      : launch(launch), device(device), plan_(plan) {
    plan.workspace_bytes = 0;
    plan.step_count = plan.tiles = plan.blocks = 0;
    plan.message[0] = 0;
    require(uintptr_t(plan.workspace) % kWorkspaceAlignment == 0, "the workspace must be aligned to 256 bytes");
  }

  bool ok() const { return !plan_.message[0]; }

  // Only the first refusal is kept: later ones tend to follow from it.
  __attribute__((format(printf, 3, 4))) bool require(bool holds, char const* format, ...) {
    if (!holds && ok()) {
      va_list values;
      va_start(values, format);
      std::vsnprintf(plan_.message, sizeof plan_.message, format, values);
      va_end(values);
    }
    return holds;
  }

  template <class... Sizes> void require_sizes(int64_t limit, Sizes... sizes) {
    int64_t const all[]{sizes...};
    for (int64_t size : all) {
      require(size >= 0 && size <= limit, "sizes must be from 0 to %lld, got %lld", (long long)limit, (long long)size);
    }
  }

  // Reserves workspace. If the caller gave none, the address is a placeholder and finish() withholds the steps.
  template <class T = char> T* reserve(uint64_t count) {
    uintptr_t const start = base() + plan_.workspace_bytes;
    plan_.workspace_bytes += round_up(count * sizeof(T), kWorkspaceAlignment);
    return reinterpret_cast<T*>(start);
  }

  void clear(void const* reserved, uint64_t bytes) {
    if (cutgen_step* step = add(CUTGEN_STEP_CLEAR)) {
      step->clear_offset = uintptr_t(reserved) - base();
      step->clear_bytes = bytes;
    }
  }

  template <class Params> void run(char const* entry, Geometry const& geometry, Params const& params, bool pdl) {
    static_assert(sizeof params <= CUTGEN_MAX_PARAM_BYTES, "the kernel's parameters do not fit a step");
    // Only a kernel can be the predecessor of a dependent launch.
    bool const after_clear = plan_.step_count && plan_.steps[plan_.step_count - 1].kind == CUTGEN_STEP_CLEAR;
    if (cutgen_step* step = add(CUTGEN_STEP_LAUNCH)) {
      std::snprintf(step->entry, sizeof step->entry, "%s", entry);
      std::memcpy(step->grid, &geometry.grid, sizeof step->grid);
      std::memcpy(step->block, &geometry.block, sizeof step->block);
      std::memcpy(step->cluster, &geometry.cluster, sizeof step->cluster);
      std::memcpy(step->params, &params, sizeof params);
      step->smem_bytes = geometry.smem_bytes;
      step->param_bytes = sizeof params;
      step->pdl = pdl && !after_clear;
    }
  }

  // Returns how many clusters of this size the device holds at once, and refuses a size that it cannot hold.
  int resident_clusters(int size) {
    int const count = device.resident_clusters[size];
    require(count > 0, "this GPU cannot hold a cluster of %d blocks of this kernel; use a smaller cluster", size);
    return max(count, 1);
  }

  void report_work(int64_t tiles, int64_t blocks) {
    plan_.tiles = int32_t(tiles);
    plan_.blocks = int32_t(blocks);
  }

  cutgen_status finish() {
    cutgen_status status = ok() ? CUTGEN_OK : CUTGEN_REFUSED;
    uint64_t const capacity = plan_.workspace ? plan_.workspace_capacity : 0;
    if (ok() && !require(plan_.workspace_bytes <= capacity, "this call needs a workspace of %llu bytes",
                         (unsigned long long)plan_.workspace_bytes)) {
      status = CUTGEN_NEEDS_WORKSPACE;
    }
    if (status != CUTGEN_OK) plan_.step_count = 0;
    return status;
  }

 private:
  cutgen_plan& plan_;

  uintptr_t base() const { return plan_.workspace ? uintptr_t(plan_.workspace) : kWorkspaceAlignment; }

  cutgen_step* add(cutgen_step_kind kind) {
    if (!require(plan_.step_count < CUTGEN_MAX_STEPS, "this call needs too many steps; align its operands")) {
      return nullptr;
    }
    cutgen_step* step = &plan_.steps[plan_.step_count++];
    step->kind = kind;
    return step;
  }
};

}  // namespace cutgen
