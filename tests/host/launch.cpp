// A kernel.cu as a host library: its planner, and its entry points behind one function.
#include "threads.hpp"
// The kernel needs those names first.
#include "kernel.cu"

#ifdef FAMILY_NORM
CUTGEN_EXPORT bool host_launch(cutgen_step const* step) {
#ifdef HAS_MERGE
  if (!strcmp(step->entry, "cutgen_merge")) return host::launch(cutgen_merge, *step);
#endif
  return host::launch(strcmp(step->entry, "cutgen_main") ? cutgen_norm : cutgen_main, *step);
}
#else
CUTGEN_EXPORT bool host_launch(cutgen_step const* step) {
  if (!strcmp(step->entry, "cutgen_copy")) return host::launch(cutgen_copy, *step);
  return host::launch(strcmp(step->entry, "cutgen_main") ? cutgen_reduce : cutgen_main, *step);
}

CUTGEN_EXPORT long host_bank_conflicts() { return cutgen::sm80::bank_conflicts; }
#endif
