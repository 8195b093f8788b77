// Barriers for a cluster whose blocks read each other's shared memory. Every thread of the cluster calls each one.
#pragma once

#include <cute/arch/cluster_sm90.hpp>
#include <cutgen/core/types.hpp>

namespace cutgen::sm90 {

// Orders each block's writes to its own shared memory before the others' reads. The plain barrier also waits for
// global memory, but compilers before 12.8 have nothing else.
CUTGEN_DEVICE void share_with_cluster() {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  asm volatile("fence.release.sync_restrict::shared::cta.cluster;" ::: "memory");
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
  cute::cluster_sync();
#endif
}

// No block leaves while another may still read its memory. Those reads have returned, so nothing needs flushing.
CUTGEN_DEVICE void leave_cluster() {
  __syncwarp();
  cute::cluster_arrive_relaxed();
  cute::cluster_wait();
}

}  // namespace cutgen::sm90
