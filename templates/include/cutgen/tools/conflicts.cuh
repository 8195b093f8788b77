// Kernels whose only reads of shared memory are the ones whose bank conflicts are predicted. Each takes the function
// that gives an element's offset. With `repeats`, every warp then makes its reads again and again, against the clock.
#pragma once

#include <cstdint>

namespace cutgen::conflicts {

struct Params {
  void const* tile;   // row-major, in global memory
  void const* extra;  // the product's B, or each lane's row and column
  uint32_t* out;
  long long* cycles;
  int repeats;
  uint32_t zero;  // unknown to the compiler, so that it cannot merge repeated reads
};

constexpr int kUnroll = 8;

extern __shared__ __align__(128) char smem[];

__device__ inline uint32_t address_of(int byte) { return uint32_t(__cvta_generic_to_shared(smem)) + byte; }

// One lane's part of a plain load of `Bytes`, or of an ldmatrix of `Matrices`.
template <int Bytes, int Matrices = 0> struct Read {
  uint32_t word[4]{};

  __device__ explicit Read(uint32_t address) {
#define CUTGEN_READ(instruction)                                            \
  asm volatile(instruction ", [%4];"                                        \
               : "+r"(word[0]), "+r"(word[1]), "+r"(word[2]), "+r"(word[3]) \
               : "r"(address)                                               \
               : "memory")
    if constexpr (Matrices == 4) CUTGEN_READ("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}");
    else if constexpr (Matrices == 2) CUTGEN_READ("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}");
    else if constexpr (Matrices == 1) CUTGEN_READ("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}");
    else if constexpr (Bytes == 16) CUTGEN_READ("ld.shared.v4.b32 {%0, %1, %2, %3}");
    else if constexpr (Bytes == 8) CUTGEN_READ("ld.shared.v2.b32 {%0, %1}");
    else if constexpr (Bytes == 4) CUTGEN_READ("ld.shared.b32 %0");
    else if constexpr (Bytes == 2) CUTGEN_READ("ld.shared.u16 %0");
    else CUTGEN_READ("ld.shared.u8 %0");
#undef CUTGEN_READ
  }
};

template <class T, int Rows, int Cols, class Offset> __device__ void fill(Params const& params, Offset offset) {
  for (int i = threadIdx.x; i < Rows * Cols; i += blockDim.x) {
    reinterpret_cast<T*>(smem)[offset(i / Cols, i % Cols)] = static_cast<T const*>(params.tile)[i];
  }
  __syncthreads();  // the tile is written before any warp reads it
}

// A block of 32 warps saturates shared memory, which then serves one wavefront a cycle.
template <class Load> __device__ void time_reads(Params const& params, uint32_t address, bool active = true) {
  if (!params.repeats) return;
  __syncthreads();  // the clock starts with every warp ready
  long long const start = clock64();
  uint32_t seen = 0;
#pragma unroll 1
  for (int i = 0; active && i < params.repeats; i += kUnroll) {
#pragma unroll
    for (int j = 0; j < kUnroll; ++j, address += params.zero) {
      Load const got(address);
      seen ^= got.word[0] ^ got.word[1] ^ got.word[2] ^ got.word[3];
    }
  }
  bool const impossible = __syncthreads_or(seen & params.zero);  // and stops once every warp has its last word
  if (threadIdx.x == 0 && !impossible) *params.cycles = clock64() - start;
}

// Of a 32 x 32 tile of fp32. Warp w writes row w, and reads column w.
template <class Offset> __device__ void transpose(Params const& params, Offset offset) {
  fill<uint32_t, 32, 32>(params, offset);
  uint32_t const address = address_of(4 * offset(threadIdx.x % 32, threadIdx.x / 32));
  params.out[threadIdx.x] = Read<4>(address).word[0];
  time_reads<Read<4>>(params, address);
}

// One warp multiplies a 16 x Depth tile of fp16 by a Depth x 8 B, whose columns are contiguous. Other warps copy it.
template <int Depth, class Offset> __device__ void product(Params const& params, Offset offset) {
  fill<uint16_t, 16, Depth>(params, offset);
  int const lane = threadIdx.x % 32;
  auto const address = [&](int k) { return address_of(2 * offset(lane % 16, k + lane / 16 * 8)); };
  uint32_t const* const b = static_cast<uint32_t const*>(params.extra) + lane / 4 * Depth / 2 + lane % 4;
  float sum[4]{};
#pragma unroll
  for (int k = 0; k < Depth; k += 16) {
    Read<16, 4> const a(address(k));
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
        : "r"(a.word[0]), "r"(a.word[1]), "r"(a.word[2]), "r"(a.word[3]), "r"(b[k / 2]), "r"(b[k / 2 + 4]));
  }
  for (int i = 0; i < 4 && threadIdx.x < 32; ++i) {
    params.out[(lane / 4 + i / 2 * 8) * 8 + lane % 4 * 2 + i % 2] = __float_as_uint(sum[i]);
  }
  time_reads<Read<16, 4>>(params, address(threadIdx.x / 32 * 16 % Depth));
}

// One instruction of any access. Each lane stores the four words that it got; a lane whose row is negative is idle.
template <class T, int Rows, int Cols, int Bytes, int Matrices, class Offset>
__device__ void gather(Params const& params, Offset offset) {
  fill<T, Rows, Cols>(params, offset);
  int2 const place = static_cast<int2 const*>(params.extra)[threadIdx.x % 32];
  uint32_t const address = address_of(place.x < 0 ? 0 : sizeof(T) * offset(place.x, place.y));
  bool const active = Matrices || place.x >= 0;  // every lane runs an ldmatrix
  if (active) {
    Read<Bytes, Matrices> const got(address);
    for (int i = 0; i < 4 && threadIdx.x < 32; ++i) params.out[4 * threadIdx.x + i] = got.word[i];
  }
  time_reads<Read<Bytes, Matrices>>(params, address, active);
}

}  // namespace cutgen::conflicts
