// Sends one warp's 16 rows of results out through shared memory and TMA, a chunk of columns at a time.
// Each warp has its own buffers and issues its own stores, so no warp waits for another. In a kernel that transposes,
// one warp's rows would be a quarter of a cache line, so there a warpgroup shares its buffers and stores 64 rows at
// once.
#pragma once

#include <cutlass/arch/barrier.h>

#include <cute/arch/copy_sm90.hpp>
#include <cute/swizzle.hpp>
#include <cutgen/core/convert.cuh>
#include <cutgen/sm90/tensor_map.hpp>

namespace cutgen::sm90 {

template <Type T, int Buffers, bool Transposes = false> class WarpStore {
 public:
  static constexpr int kChunkCols = kSwizzleBytes / size_of(T), kWarps = Transposes ? 4 : 1;
  static constexpr int kRows = 16 * kWarps, kBufferBytes = kRows * kSwizzleBytes;
  static constexpr int kFirstBarrier = 3;  // the kernel's own named barriers come before these

  // `buffers` are those of every warp.
  CUTGEN_DEVICE WarpStore(char* buffers, int warp)
      : buffers_(buffers + warp / kWarps * Buffers * kBufferBytes), group_(warp / 4) {}

  // `pairs[j][h]` is this thread's two columns of the j-th group of 8, in row lane / 4 + 8 * h.
  // A chunk of another type `U` may go through the same buffers, if it is no wider in bytes.
  // `map` has boxes of `kRows` by `Groups` * 8 columns, or their transpose if `Transposes`.
  template <int Groups, Type U = T>
  CUTGEN_DEVICE void send(Pair<U> const (*pairs)[2], CUtensorMap const& map, int row, int col, int batch) {
    int const lane = threadIdx.x % 32;
    char* const buffer = buffers_ + next_ * (Buffers == 1 ? borrowed_ : kBufferBytes);
    next_ = next_ + 1 == max(Buffers, 2) ? 0 : next_ + 1;
    if (is_sender()) borrowed_ ? cute::tma_store_wait<1>() : cute::tma_store_wait<Buffers - 1>();
    sync();  // TMA has finished reading this buffer
    write<Groups, U>(pairs, buffer, lane);
    cute::tma_store_fence();
    sync();  // every thread's writes are visible to TMA
    if (is_sender()) {
      cute::SM90_TMA_STORE_3D::copy(&map, buffer, Transposes ? row : col, Transposes ? col : row, batch);
      cute::tma_store_arrive();
    }
  }

  // Takes the other warpgroup's buffer as a second one. That warpgroup must have finished.
  CUTGEN_DEVICE void borrow() {
    static_assert(Buffers == 1);
    borrowed_ = (group_ ? -64 : 64) * kSwizzleBytes, next_ = 1;
  }

  // Shared memory must outlive the stores that read it.
  CUTGEN_DEVICE void finish() {
    if (is_sender()) cute::tma_store_wait<0>();
  }

 private:
  char* buffers_;
  int group_, next_ = 0;
  int borrowed_ = 0;  // the bytes from this buffer to the other warpgroup's, once that is free

  CUTGEN_DEVICE static bool is_sender() { return threadIdx.x % (32 * kWarps) == 0; }

  CUTGEN_DEVICE void sync() const {
    if constexpr (Transposes) cutlass::arch::NamedBarrier::sync(32 * kWarps, kFirstBarrier + group_);
    else __syncwarp();
  }

  // If it `Transposes`, each of the chunk's columns becomes a line of `kRows` elements.
  template <int Groups, Type U> CUTGEN_DEVICE static void write(Pair<U> const (*pairs)[2], char* buffer, int lane) {
    auto const at = [&](int r, int col) {
      constexpr int kPitch = (Transposes ? kRows : Groups * 8) * size_of(U);
      int const byte =
          Transposes ? col * kPitch + (threadIdx.x / 32 % kWarps * 16 + r) * size_of(U) : r * kPitch + col * size_of(U);
      return reinterpret_cast<Stored<U>*>(buffer +
                                          (kPitch == kSwizzleBytes ? cute::Swizzle<3, 4, 3>::apply(byte) : byte));
    };
    if constexpr (size_of(U) == 2) {
      using StoreFour = std::conditional_t<Transposes, cute::SM90_U16x8_STSM_T, cute::SM90_U32x4_STSM_N>;
      using StoreTwo = std::conditional_t<Transposes, cute::SM90_U16x4_STSM_T, cute::SM90_U32x2_STSM_N>;
      auto const word = [&](int j, int h) { return reinterpret_cast<uint32_t const&>(pairs[j][h]); };
      auto const line = [&](int j) {
        return reinterpret_cast<cute::uint128_t*>(Transposes ? at(lane & 8, 8 * j + lane % 8) : at(lane % 16, 8 * j));
      };
#pragma unroll
      for (int j = 0; j + 1 < Groups; j += 2) {
        StoreFour::copy(word(j, 0), word(j, 1), word(j + 1, 0), word(j + 1, 1), *line(j + lane / 16));
      }
      if constexpr (Groups % 2) StoreTwo::copy(word(Groups - 1, 0), word(Groups - 1, 1), *line(Groups - 1));
    } else {
#pragma unroll
      for (int i = 0; i < 2 * Groups; ++i) {
        Stored<U>* const first = at(lane / 4 + i % 2 * 8, i / 2 * 8 + lane % 4 * 2);
        if constexpr (Transposes) first[0] = pairs[i / 2][i % 2].x, first[kRows] = pairs[i / 2][i % 2].y;
        else *reinterpret_cast<Pair<U>*>(first) = pairs[i / 2][i % 2];
      }
    }
  }
};

}  // namespace cutgen::sm90
