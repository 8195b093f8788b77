// The fp32 kernel's own instructions. Tests run the kernel on the host by replacing this header.
#pragma once

#include <cutgen/sm80/instructions.cuh>

namespace cutgen::simt {

// An offset in shared memory. A loop over generic pointers would count in 64 bits.
CUTGEN_DEVICE uint32_t shared_address(float const* at) { return uint32_t(__cvta_generic_to_shared(at)); }

CUTGEN_DEVICE float4 read_four(uint32_t address) {
  return *static_cast<float4 const*>(__cvta_shared_to_generic(address));
}

// Copies one element to shared memory if it is `present`. Otherwise it reads nothing, and writes zero.
CUTGEN_DEVICE void copy_element_async(float* to, float const* from, bool present) {
  asm volatile(
      "{ .reg .pred absent;\n"
      "  setp.eq.s32 absent, %2, 0;\n"
      "  cp.async.ca.shared.global.L2::128B [%0], [%1], 4, absent; }" ::"r"(shared_address(to)),
      "l"(from), "r"(int(present)));
}

}  // namespace cutgen::simt
