// Finds each token's sequence and position, and from them its slot in the cache and its RoPE angles.
//
// Offsets and lengths may be anything, and are clamped as attention clamps them. A token that belongs to no sequence
// has position 0 and slot -1.
#pragma once

#include <cutgen/core/convert.cuh>
#include <cutgen/core/pdl.cuh>
#include <cutgen/positions/plan.hpp>

namespace cutgen::positions {

// Warp i takes token i, and the last row of sequence i.
CUTGEN_DEVICE void run(Kernel::Params const& params, char*) {
  allow_next_kernel();
  wait_for_previous_kernel();
  int const token = blockIdx.x * Kernel::kWarps + threadIdx.x / 32, lane = threadIdx.x % 32;
  auto const offset = [&](int i) {
    return min(max(*address<Type::int32>(params.q_offsets, 0, i, 0), 0), params.tokens);
  };
  if (token < params.sequences && lane == 0) {
    int const end = offset(token + 1);
    *address<Type::int32>(params.last_rows, token, 0, 0) = end > offset(token) ? end - 1 : -1;
  }
  if (token >= params.tokens) return;

  // The lanes search together for the first sequence that ends after the token, cutting the range 32 ways each time.
  int sequence = 0;
  for (int count = params.sequences; count > 1;) {
    int const part = ceil_div(count, 32), end = (lane + 1) * part;
    int const passed = __popc(__ballot_sync(~0u, end < count && offset(sequence + end) <= token));
    sequence += passed * part, count = min(part, count - passed * part);
  }
  int position = 0, slot = -1;
  bool is_long = false;
  if (params.sequences) {
    int const length = min(max(*address<Type::int32>(params.lengths, 0, sequence, 0), 0), params.most_tokens);
    int const begin = offset(sequence), end = offset(sequence + 1);
    if (token >= max(begin, end - length) && token < end) {
      position = length - end + token, is_long = length > params.long_after;
      int64_t const entry = *address<Type::int32>(params.table, sequence, position / params.page, 0);
      int64_t const wide = entry * params.page + position % params.page;
      if (entry >= 0 && wide <= INT32_MAX) slot = int(wide);
    }
  }
  float const magnitude = load<Type::fp32>(params.magnitude, 0, 0, 0);
  for (int i = lane; i < params.angles; i += 32) {
    float sine, cosine;
    sincosf(float(position) * load<Type::fp32>(params.frequencies, is_long, i, 0), &sine, &cosine);
    *address<Type::fp32>(params.cos_sin, token, i, 0) = magnitude * cosine;
    *address<Type::fp32>(params.cos_sin, token, params.angles + i, 0) = magnitude * sine;
  }
  if (lane == 0) {
    *address<Type::int32>(params.slots, token, 0, 0) = slot;
    *address<Type::int32>(params.every_row, token, 0, 0) = token;
  }
}

}  // namespace cutgen::positions
