// The kernel behind staging.hpp: a copy between two strided views.
#pragma once

#include <cutgen/core/staging.hpp>

namespace cutgen {

// Loads 16 bytes from any address, by reading the aligned vectors on either side of it.
CUTGEN_DEVICE uint4 load_unaligned(char const* from) {
  int const offset = uintptr_t(from) % 16;
  auto const* aligned = reinterpret_cast<uint4 const*>(from - offset);
  uint4 const low = aligned[0];
  if (offset == 0) return low;
  uint4 const high = aligned[1];
  uint32_t words[]{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = offset & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = offset & 4 ? words[i + 1] : words[i];
  int const bits = offset % 4 * 8;
  return {__funnelshift_r(words[0], words[1], bits), __funnelshift_r(words[1], words[2], bits),
          __funnelshift_r(words[2], words[3], bits), __funnelshift_r(words[3], words[4], bits)};
}

// Each thread writes aligned 16-byte vectors. A row's ends go a Word at a time, so nothing outside it is touched.
template <class Word> CUTGEN_DEVICE void copy_rows(CopyParams const& params, int64_t batch) {
  auto const& [from, to, ids] = params;
  int64_t const row = int64_t(blockIdx.x) * blockDim.y + threadIdx.y;
  if (row >= to.rows) return;
  int const size = size_of(to.type);
  int64_t const picked =
      ids.data ? static_cast<int const*>(ids.data)[row * ids.row_stride + batch * ids.batch_stride] : row;
  bool const exists = picked >= 0 && picked < from.rows;
  char const* __restrict__ source = from.data + (picked * from.row_stride + batch * from.batch_stride) * size;
  char* __restrict__ target = to.data + (row * to.row_stride + batch * to.batch_stride) * size;
  int64_t const bytes = to.cols * size, stride = int64_t(gridDim.y) * blockDim.x * 16;
  int64_t const first = (int64_t(blockIdx.y) * blockDim.x + threadIdx.x) * 16 - int64_t(uintptr_t(target) % 16);
  for (int64_t start = first; start < bytes; start += kCopyVectorsPerThread * stride) {
    auto const inside = [&](int64_t at) { return at >= 16 && at + 32 <= bytes; };
    uint4 vectors[kCopyVectorsPerThread];
#pragma unroll
    for (int i = 0; i < kCopyVectorsPerThread; ++i) {
      if (inside(start + i * stride)) vectors[i] = exists ? load_unaligned(source + start + i * stride) : uint4{};
    }
#pragma unroll
    for (int i = 0; i < kCopyVectorsPerThread; ++i) {
      int64_t const at = start + i * stride;
      if (inside(at)) {
        *reinterpret_cast<uint4*>(target + at) = vectors[i];
        continue;
      }
#pragma unroll 1
      for (int64_t byte = max(at, int64_t(0)); byte < min(at + 16, bytes); byte += int(sizeof(Word))) {
        *reinterpret_cast<Word*>(target + byte) = exists ? *reinterpret_cast<Word const*>(source + byte) : 0;
      }
    }
  }
}

// Reads down the columns and writes along the rows, which coalesces both sides of a transpose.
template <class Word>
CUTGEN_DEVICE void copy_tiles(View const& from, View const& to, int64_t batch, uint32_t (*tile)[kCopyTile + 1]) {
  Word const* source = reinterpret_cast<Word const*>(from.data) + batch * from.batch_stride;
  Word* target = reinterpret_cast<Word*>(to.data) + batch * to.batch_stride;
  int64_t const row = int64_t(blockIdx.x) * kCopyTile;
  for (int64_t col = blockIdx.y * kCopyTile; col < to.cols; col += gridDim.y * kCopyTile) {
#pragma unroll
    for (int c = 0; c < kCopyTile; c += kCopyThreads / kCopyTile) {
      int64_t const r_at = row + threadIdx.x, c_at = col + c + threadIdx.y;
      if (r_at < to.rows && c_at < to.cols) {
        tile[c + threadIdx.y][threadIdx.x] = source[r_at * from.row_stride + c_at * from.col_stride];
      }
    }
    __syncthreads();  // the tile is full before it is read
#pragma unroll
    for (int r = 0; r < kCopyTile; r += kCopyThreads / kCopyTile) {
      int64_t const r_at = row + r + threadIdx.y, c_at = col + threadIdx.x;
      if (r_at < to.rows && c_at < to.cols) target[r_at * to.row_stride + c_at] = tile[threadIdx.x][r + threadIdx.y];
    }
    __syncthreads();  // the tile has been read before it is filled again
  }
}

// `Word` is as wide as the narrowest element that the kernel has.
template <class Word = uint16_t> CUTGEN_DEVICE void copy_view(CopyParams const& params) {
  __shared__ uint32_t tile[kCopyTile][kCopyTile + 1];
  for (int64_t batch = blockIdx.z; batch < params.to.batch; batch += gridDim.z) {
    if (params.from.cols == 1 || params.from.col_stride == 1) copy_rows<Word>(params, batch);
    else if (sizeof(Word) == 1 && size_of(params.to.type) == 1) copy_tiles<Word>(params.from, params.to, batch, tile);
    else if (size_of(params.to.type) == 2) copy_tiles<uint16_t>(params.from, params.to, batch, tile);
    else copy_tiles<uint32_t>(params.from, params.to, batch, tile);
  }
}

}  // namespace cutgen
