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
    if constexpr (Transposes) write_transposed<Groups, U>(pairs, buffer, lane);
    else write<Groups, U>(pairs, buffer, lane);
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

  template <int Groups, Type U> CUTGEN_DEVICE static void write(Pair<U> const (*pairs)[2], char* buffer, int lane) {
    auto const at = [&](int r, int byte) {
      constexpr int kPitch = Groups * 8 * size_of(U);
      return buffer + (kPitch == kSwizzleBytes ? cute::Swizzle<3, 4, 3>::apply(r * kPitch + byte) : r * kPitch + byte);
    };
    if constexpr (size_of(U) == 2) {
      auto const word = [&](int j, int h) { return reinterpret_cast<uint32_t const&>(pairs[j][h]); };
      auto const line = [&](int j) { return reinterpret_cast<cute::uint128_t*>(at(lane % 16, j * 16)); };
#pragma unroll
      for (int j = 0; j + 1 < Groups; j += 2) {
        cute::SM90_U32x4_STSM_N::copy(word(j, 0), word(j, 1), word(j + 1, 0), word(j + 1, 1), *line(j + lane / 16));
      }
      if constexpr (Groups % 2)
        cute::SM90_U32x2_STSM_N::copy(word(Groups - 1, 0), word(Groups - 1, 1), *line(Groups - 1));
    } else {
#pragma unroll
      for (int i = 0; i < 2 * Groups; ++i) {
        *reinterpret_cast<Pair<U>*>(at(lane / 4 + i % 2 * 8, (i / 2 * 8 + lane % 4 * 2) * size_of(U))) =
            pairs[i / 2][i % 2];
      }
    }
  }

  // Each of the chunk's columns becomes a line of 16 elements.
  template <int Groups, Type U>
  CUTGEN_DEVICE static void write_transposed(Pair<U> const (*pairs)[2], char* buffer, int lane) {
    auto const at = [&](int r, int col) { return reinterpret_cast<Stored<U>*>(buffer) + col * 16 + r; };
    if constexpr (size_of(U) == 2) {
      auto const word = [&](int j, int h) { return reinterpret_cast<uint32_t const&>(pairs[j][h]); };
      auto const line = [&](int j) { return reinterpret_cast<cute::uint128_t*>(at(lane & 8, 8 * j + lane % 8)); };
#pragma unroll
      for (int j = 0; j + 1 < Groups; j += 2) {
        cute::SM90_U16x8_STSM_T::copy(word(j, 0), word(j, 1), word(j + 1, 0), word(j + 1, 1), *line(j + lane / 16));
      }
      if constexpr (Groups % 2)
        cute::SM90_U16x4_STSM_T::copy(word(Groups - 1, 0), word(Groups - 1, 1), *line(Groups - 1));
    } else {
#pragma unroll
      for (int i = 0; i < 2 * Groups; ++i) {
        Stored<U>* const first = at(lane / 4 + i % 2 * 8, i / 2 * 8 + lane % 4 * 2);
        first[0] = pairs[i / 2][i % 2].x, first[16] = pairs[i / 2][i % 2].y;
      }
    }
  }
};

}  // namespace cutgen::sm90
