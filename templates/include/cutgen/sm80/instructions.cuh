// The instructions of the mma.sync mainloop. Everything above this header is index arithmetic, which tests run on
// the host by replacing it.
#pragma once

#include <cuda_fp16.h>

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm80.hpp>
#include <cute/arch/mma_sm80.hpp>
#include <cute/arch/mma_sm89.hpp>
#include <cutgen/core/types.hpp>

namespace cutgen::sm80 {

// If `line` is below `lines`, copies 16 bytes from that line to shared memory, past L1. As one statement it costs a
// compare and a multiply; written in C++, each line's address and predicate would be kept in registers.
CUTGEN_DEVICE void copy_line_async(char* to, char const* first, int pitch, int line, int lines) {
  asm volatile(
      "{ .reg .pred inside; .reg .b64 from;\n"
      "  setp.lt.s32 inside, %3, %4;\n"
      "  mad.wide.s32 from, %2, %3, %1;\n"
      "  @inside cp.async.cg.shared.global.L2::128B [%0], [from], 16; }" ::"r"(cute::cast_smem_ptr_to_uint(to)),
      "l"(first), "r"(pitch), "r"(line), "r"(lines));
}

// Fills 16 bytes of shared memory, of which `bytes` are copied and the rest are zeros.
CUTGEN_DEVICE void copy_async(char* to, char const* from, int bytes) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(cute::cast_smem_ptr_to_uint(to)),
               "l"(from), "r"(bytes));
}

CUTGEN_DEVICE void copy_word_async(char* to, void const* from) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(cute::cast_smem_ptr_to_uint(to)), "l"(from));
}

CUTGEN_DEVICE void commit_copies() { cute::cp_async_fence(); }

// Returns once only this thread's last `Pending` groups of copies can still be in flight.
template <int Pending> CUTGEN_DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Four matrices of 8 rows by 16 bytes. Each lane names one row.
template <bool kTransposed> CUTGEN_DEVICE void load_matrices(char const* row, uint32_t (&words)[4]) {
  using Load = std::conditional_t<kTransposed, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
  Load::copy(*reinterpret_cast<cute::uint128_t const*>(row), words[0], words[1], words[2], words[3]);
}

// Rounds to nearest, where the tensor cores alone would truncate.
CUTGEN_DEVICE uint32_t round_to_tf32(uint32_t bits) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(__uint_as_float(bits)));
  return bits;
}

template <Type A, Type B> constexpr auto instruction_for() {
  constexpr Type e4m3 = Type::e4m3, e5m2 = Type::e5m2;
  if constexpr (A == Type::bf16) return cute::SM80_16x8x16_F32BF16BF16F32_TN{};
  else if constexpr (A == Type::fp16) return cute::SM80_16x8x16_F32F16F16F32_TN{};
  else if constexpr (A == Type::tf32) return cute::SM80_16x8x8_F32TF32TF32F32_TN{};
  else if constexpr (A == Type::int8) return cute::SM80_16x8x32_S32S8S8S32_TN{};
  else if constexpr (A == e4m3 && B == e4m3) return cute::SM89_16x8x32_F32E4M3E4M3F32_TN{};
  else if constexpr (A == e4m3 && B == e5m2) return cute::SM89_16x8x32_F32E4M3E5M2F32_TN{};
  else if constexpr (A == e5m2 && B == e4m3) return cute::SM89_16x8x32_F32E5M2E4M3F32_TN{};
  else return cute::SM89_16x8x32_F32E5M2E5M2F32_TN{};
}

// One lane's four accumulators of a 16 x 8 MMA: columns 2c and 2c + 1 of rows r and r + 8, for lane 4r + c.
// Every instruction takes 32 bytes of K.
template <Type A, Type B, Type Accumulator> struct Product {
  using Instruction = decltype(instruction_for<A, B>());

  typename Instruction::CRegisters c{};

  CUTGEN_DEVICE void add(uint32_t const (&a)[4], uint32_t b0, uint32_t b1) {
    Instruction::fma(c[0], c[1], c[2], c[3], a[0], a[1], a[2], a[3], b0, b1, c[0], c[1], c[2], c[3]);
  }
  CUTGEN_DEVICE auto operator[](int i) const {
    return std::conditional_t<Accumulator == Type::int32, int32_t, float>(c[i]);
  }
};

template <> struct Product<Type::fp16, Type::fp16, Type::fp16> {
  uint32_t c[2]{};

  CUTGEN_DEVICE void add(uint32_t const (&a)[4], uint32_t b0, uint32_t b1) {
    cute::SM80_16x8x16_F16F16F16F16_TN::fma(c[0], c[1], a[0], a[1], a[2], a[3], b0, b1, c[0], c[1]);
  }
  CUTGEN_DEVICE float operator[](int i) const { return __half2float(__ushort_as_half(c[i / 2] >> i % 2 * 16)); }
};

}  // namespace cutgen::sm80
