// The header of the same name, as the PTX manual describes its instructions. Whatever they forbid aborts.
#pragma once

#include <cassert>
#include <cutgen/core/types.hpp>
#include <deque>
#include <vector>

namespace cutgen::sm80 {

struct Copy {
  char* to;
  char const* from;
  int bytes, filled = 16;
};

static std::vector<Copy> open_group[host::kMostThreads];
static std::deque<std::vector<Copy>> groups[host::kMostThreads];
static int exchanges[host::kMostThreads];
static long bank_conflicts;

inline void check_chunk(char const* chunk) {
  assert(uintptr_t(chunk) % 16 == 0 && chunk >= smem && chunk + 16 <= smem + host::smem_bytes);
}

// A copy spoils its target at once, and lands as late as it may.
inline void copy_async(char* to, char const* from, int bytes) {
  check_chunk(to);
  assert(uintptr_t(from) % 16 == 0 && bytes >= 0 && bytes <= 16);
  memset(to, 0xff, 16);
  open_group[host::thread].push_back({to, from, bytes});
}

inline void copy_line_async(char* to, char const* first, int pitch, int line, int lines) {
  if (line < lines) copy_async(to, first + int64_t(line) * pitch, 16);
}

inline void copy_word_async(char* to, void const* from) {
  check_chunk(to - uintptr_t(to) % 16);
  assert(uintptr_t(to) % 4 == 0 && uintptr_t(from) % 4 == 0);
  memset(to, 0xff, 4);
  open_group[host::thread].push_back({to, static_cast<char const*>(from), 4, 4});
}

inline void commit_copies() { groups[host::thread].push_back(std::exchange(open_group[host::thread], {})); }

template <int Pending> void wait_for_copies() {
  for (auto& own = groups[host::thread]; own.size() > Pending; own.pop_front()) {
    for (Copy const& copy : own.front()) memcpy(memset(copy.to, 0, copy.filled), copy.from, copy.bytes);
  }
}

// What a warp's lanes show each other. There are two, because a lane may fill the next before the last has read this.
template <class Board> Board& next_board() {
  static Board boards[2];
  return boards[exchanges[host::thread]++ % 2];
}

template <bool kTransposed> void load_matrices(char const* row, uint32_t (&words)[4]) {
  struct Row {
    uint16_t at[8];
    int bank;
  };
  auto& rows = next_board<Row[4][8]>();
  int const lane = host::thread % 32, r = lane / 4, c = lane % 4 * 2;
  check_chunk(row);
  memcpy(rows[lane / 8][lane % 8].at, row, 16);
  rows[lane / 8][lane % 8].bank = uintptr_t(row) % 128;
  __syncwarp();
  for (int other = 0; other < lane % 8; ++other)
    bank_conflicts += rows[lane / 8][other].bank == int(uintptr_t(row) % 128);
  for (int i = 0; i < 4; ++i) {
    auto const element = [&](int col) -> uint32_t { return kTransposed ? rows[i][col].at[r] : rows[i][r].at[col]; };
    words[i] = element(c) | element(c + 1) << 16;
  }
}

inline uint32_t round_to_tf32(uint32_t bits) { return (bits >> 23 & 0xff) == 0xff ? bits : (bits + 0x1000) & ~0x1fff; }

template <Type T> float value_of_bits(uint32_t bits) {
  if (T == Type::bf16) return __uint_as_float(bits << 16);
  if (T == Type::fp16) return __half(__half_raw{uint16_t(bits)});
  if (T == Type::tf32) return __uint_as_float(bits & ~0x1fff);
  if (T == Type::int8) return int8_t(bits);
  return __half(__nv_cvt_fp8_to_halfraw(uint8_t(bits), T == Type::e4m3 ? __NV_E4M3 : __NV_E5M2));
}

// FP8 on Ada is reported to be as on Hopper: all terms are aligned to the largest, and cut after its 14th bit.
inline float short_sum(float sum, float const* a, float const* b) {
  float largest = fabsf(sum);
  for (int k = 0; k < 32; ++k) largest = std::max(largest, fabsf(a[k] * b[k]));
  float const bit = largest > 0 && std::isfinite(largest) ? ldexpf(1, ilogbf(largest) - 13) : 1, inverse = 1 / bit;
  float total = truncf(sum * inverse);
  for (int k = 0; k < 32; ++k) total += truncf(a[k] * b[k] * inverse);
  return total * bit;
}

template <Type A, Type B, Type Sum> struct Product {
  using Wide = std::conditional_t<Sum == Type::int32, int32_t, float>;
  static constexpr int kPerWord = 4 / size_of(A), kDepth = 8 * kPerWord;

  Wide c[4]{};

  template <Type T> static void unpack(uint32_t word, Wide* to) {
    for (int i = 0; i < kPerWord; ++i) to[i] = Wide(value_of_bits<T>(word >> 8 * size_of(T) * i));
  }

  void add(uint32_t const (&a)[4], uint32_t b0, uint32_t b1) {
    auto& lines = next_board<Wide[16 + 8][kDepth]>();  // A's rows, then B's columns
    int const r = host::thread % 32 / 4, quad = host::thread % 4;
    for (int i = 0; i < 4; ++i) unpack<A>(a[i], lines[r + i % 2 * 8] + (i / 2 * 4 + quad) * kPerWord);
    unpack<B>(b0, lines[16 + r] + quad * kPerWord);
    unpack<B>(b1, lines[16 + r] + (4 + quad) * kPerWord);
    __syncwarp();
    for (int i = 0; i < 4; ++i) {
      Wide const *row = lines[r + i / 2 * 8], *col = lines[16 + 2 * quad + i % 2];
      if constexpr (A == Type::e4m3 || A == Type::e5m2) c[i] = short_sum(c[i], row, col);
      else
        for (int k = 0; k < kDepth; ++k) c[i] += row[k] * col[k];
      if constexpr (Sum == Type::fp16) c[i] = float(__half(c[i]));
    }
  }

  Wide operator[](int i) const { return c[i]; }
};

}  // namespace cutgen::sm80
