// Programmatic dependent launch. Both calls do nothing in a kernel that was launched without it.
#pragma once

#include <cutgen/core/types.hpp>

namespace cutgen {

// Returns once the previous kernel has ended and its writes are visible.
CUTGEN_DEVICE void wait_for_previous_kernel() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

// Lets the next kernel start, once one thread of every block has called this.
CUTGEN_DEVICE void allow_next_kernel() { asm volatile("griddepcontrol.launch_dependents;"); }

}  // namespace cutgen
