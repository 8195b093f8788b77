// Copies scattered keys into a stage with cp.async, and lays them out as TMA would.
#pragma once

#include <cutgen/attention/shared.cuh>

namespace cutgen::attention {

// Copies 16 bytes, or writes zeros if they are padding. A copy holds its address's registers for a while, so the
// offsets are in the instruction.
template <int To, int From> CUTGEN_DEVICE void copy_chunk(uint32_t to, uint64_t from, bool is_wanted, bool is_padding) {
  if (is_wanted && !is_padding) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0 + %2], [%1 + %3], 16;" ::"r"(to), "l"(from), "n"(To),
                 "n"(From));
  }
  if (is_wanted && is_padding) asm volatile("st.shared.v4.b32 [%0 + %1], {0, 0, 0, 0};" ::"r"(to), "n"(To) : "memory");
}

// The lanes have `found` 32 keys for the rows from `first` on, and `live` has a bit for each that is to be copied. The
// addresses of `Together` copies are fetched at once.
template <class Kernel, Side S, int Together, bool kAllAreLive>
CUTGEN_DEVICE void copy_keys(char const* found, uint32_t live, char* stage, int first) {
  using Head = typename Kernel::template HeadOf<S>;
  constexpr int kSize = size_of(Kernel::Spec::kTypeCache), kLine = Head::kLoadBytes;
  constexpr int kLanes = kLine % 128 ? 4 : 8, kRows = 32 / kLanes, kSpan = 16 * kLanes;  // of one instruction
  constexpr int kTogether = min(max(Together, 8 / kRows), 32 / kRows);
  int const own_row = threadIdx.x % 32 / kLanes, chunk = threadIdx.x % kLanes;
#pragma unroll 1
  for (int done = 0; done < 32; done += kTogether * kRows) {
    uint64_t from[kTogether];
#pragma unroll
    for (int i = 0; i < kTogether; ++i) {
      from[i] = __shfl_sync(kAllLanes, uint64_t(found), done + i * kRows + own_row) + 16 * chunk;
    }
    uint32_t const own_live = live >> done + own_row,
                   rows = cute::cast_smem_ptr_to_uint(stage) + (first + done) * kLine;
    static_for<kTogether>([&](auto i) {
      constexpr int kRow = i * kRows, kInEight = kRow % 8;  // the swizzle repeats after eight rows
      int const row = kInEight + own_row;
      uint32_t const to = rows + (Kernel::kWidens ? row * kLine + 16 * chunk : chunk_at<8, 16 * kLanes>(row, chunk));
      static_for<ceil_div(Head::kPadded * kSize, kSpan)>([&](auto part) {
        constexpr int kByte = part * kSpan,
                      kTo = (kByte / kLine * Kernel::kTileKeys + kRow - kInEight) * kLine + kByte % kLine;
        bool const is_inside = kByte + kSpan <= Head::kPadded * kSize || kByte + 16 * chunk < Head::kPadded * kSize;
        bool const is_padding = Head::kPadded > Head::kDim && kByte + kSpan > Head::kDim * kSize &&
                                kByte + 16 * chunk >= Head::kDim * kSize;
        copy_chunk<kTo, Head::loaded_in(kByte / kSize) * kSize>(
            to, from[i], is_inside && (kAllAreLive || own_live >> kRow & 1), is_padding);
      });
    });
  }
}

}  // namespace cutgen::attention
