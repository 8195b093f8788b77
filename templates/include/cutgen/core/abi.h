// The C interface of a launch planner. Stored planners are called through it, so a change needs a new version.
#pragma once

#include <stdint.h>

#define CUTGEN_ABI_VERSION 2
#define CUTGEN_MAX_STEPS 16
#define CUTGEN_MAX_PARAM_BYTES 2048
#define CUTGEN_MAX_CLUSTER 8
#define CUTGEN_EXPORT extern "C" __attribute__((visibility("default")))

enum cutgen_status { CUTGEN_OK, CUTGEN_REFUSED, CUTGEN_NEEDS_WORKSPACE };
enum cutgen_raster { CUTGEN_RASTER_AUTO, CUTGEN_RASTER_M, CUTGEN_RASTER_N };
enum cutgen_step_kind { CUTGEN_STEP_CLEAR, CUTGEN_STEP_LAUNCH };

// Strides count elements, and are 0 along an axis that the argument lacks. A scalar with no `data` is `value`.
typedef struct {
  void* data;
  int64_t row_stride, col_stride, batch_stride;
  float value;
} cutgen_tensor;

// A `swizzle` or `split_k` of 0 leaves the choice to the planner. `constant_b` promises that no kernel in flight writes
// the weights, which are then read before the dependency wait. A planner of version 1 has that choice compiled in, and
// does not read the field.
typedef struct {
  int32_t raster, swizzle, split_k, pdl, constant_b;
} cutgen_launch;

typedef struct {
  int32_t sm_count;
  int32_t resident_clusters[CUTGEN_MAX_CLUSTER + 1];  // of the main entry point, indexed by cluster size
  void* encode_tensor_map;                            // the driver's cuTensorMapEncodeTiled
} cutgen_device;

typedef struct {
  int32_t abi_version, threads, smem_bytes, stages;
} cutgen_info;

typedef struct {
  int32_t kind, pdl;
  uint64_t clear_offset, clear_bytes;
  char entry[32];
  uint32_t grid[3], block[3], cluster[3], smem_bytes;
  uint64_t param_bytes;
  unsigned char params[CUTGEN_MAX_PARAM_BYTES];
} cutgen_step;

// The caller fills in the first two fields, and the planner the rest.
typedef struct {
  void* workspace;
  uint64_t workspace_capacity;
  uint64_t workspace_bytes;
  int32_t step_count;
  int32_t tiles, blocks;  // units of work in the main launch, and the blocks that share them
  char message[500];
  cutgen_step steps[CUTGEN_MAX_STEPS];
} cutgen_plan;
