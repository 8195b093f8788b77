// The header of the same name, for the host.
#pragma once

#include <cmath>
#include <cutgen/sm80/instructions.cuh>

namespace cutgen::simt {

inline uint32_t shared_address(float const* at) { return reinterpret_cast<char const*>(at) - smem; }

inline float4 read_four(uint32_t address) {
  sm80::check_chunk(smem + address);
  return *reinterpret_cast<float4 const*>(smem + address);
}

// It lands at once, the other extreme from sm80::copy_async, and so spoils a stage that is still being read.
inline void copy_element_async(float* to, float const* from, bool present) {
  assert(shared_address(to) < host::smem_bytes);
  *to = present ? *from : 0;
}

}  // namespace cutgen::simt
