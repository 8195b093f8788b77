// Sends one warp's 16 rows of results out through shared memory and TMA, a chunk of columns at a time.
// Each warp has its own buffers and issues its own stores, so no warp waits for another.
#pragma once

#include <cute/arch/copy_sm90.hpp>
#include <cute/swizzle.hpp>
#include <cutgen/core/convert.cuh>
#include <cutgen/sm90/tensor_map.hpp>

namespace cutgen::sm90 {

template <Type T, int Buffers, bool Transposes = false> class WarpStore {
 public:
  static constexpr int kChunkCols = kSwizzleBytes / size_of(T), kBufferBytes = 16 * kSwizzleBytes;

  CUTGEN_DEVICE explicit WarpStore(char* buffers) : buffers_(buffers) {}

  // `pairs[j][h]` is this thread's two columns of the j-th group of 8, in row lane / 4 + 8 * h.
  // A chunk of another type `U` may go through the same buffers, if it is no wider in bytes.
  // `map` has boxes of 16 rows by `Groups` * 8 columns, or their transpose if `Transposes`.
  template <int Groups, Type U = T>
  CUTGEN_DEVICE void send(Pair<U> const (*pairs)[2], CUtensorMap const& map, int row, int col, int batch) {
    int const lane = threadIdx.x % 32;
    char* const buffer = buffers_ + next_ * kBufferBytes;
    next_ = next_ + 1 == Buffers ? 0 : next_ + 1;
    if (lane == 0) cute::tma_store_wait<Buffers - 1>();
    __syncwarp();  // TMA has finished reading this buffer
    write<Groups, U>(pairs, buffer, lane);
    cute::tma_store_fence();
    __syncwarp();  // every lane's writes are visible to TMA
    if (lane == 0) {
      cute::SM90_TMA_STORE_3D::copy(&map, buffer, Transposes ? row : col, Transposes ? col : row, batch);
      cute::tma_store_arrive();
    }
  }

  // Shared memory must outlive the stores that read it.
  CUTGEN_DEVICE void finish() {
    if (threadIdx.x % 32 == 0) cute::tma_store_wait<0>();
  }

 private:
  char* buffers_;
  int next_ = 0;

  // If it `Transposes`, each of the chunk's columns becomes a line of 16 elements.
  template <int Groups, Type U> CUTGEN_DEVICE static void write(Pair<U> const (*pairs)[2], char* buffer, int lane) {
    auto const at = [&](int r, int col) {
      constexpr int kPitch = Groups * 8 * size_of(U);
      constexpr bool kIsSwizzled = !Transposes && kPitch == kSwizzleBytes;
      int const byte = r * kPitch + col * size_of(U);
      auto* const plain =
          reinterpret_cast<Stored<U>*>(buffer + (kIsSwizzled ? cute::Swizzle<3, 4, 3>::apply(byte) : byte));
      return Transposes ? reinterpret_cast<Stored<U>*>(buffer) + col * 16 + r : plain;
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
        if constexpr (Transposes) first[0] = pairs[i / 2][i % 2].x, first[16] = pairs[i / 2][i % 2].y;
        else *reinterpret_cast<Pair<U>*>(first) = pairs[i / 2][i % 2];
      }
    }
  }
};

}  // namespace cutgen::sm90
