// Programmatic dependent launch. Both calls do nothing before sm_90, or in a kernel that was launched without it.
#pragma once

#include <cutgen/core/types.hpp>

namespace cutgen {

// Returns once the previous kernel has ended and its writes are visible.
CUTGEN_DEVICE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel start, once one thread of every block has called this.
CUTGEN_DEVICE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

}  // namespace cutgen
