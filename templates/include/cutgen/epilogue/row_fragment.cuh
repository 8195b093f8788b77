// What a step of row_steps.hpp sees: one thread's values within one span of one row.
#pragma once

#include <cutgen/core/packed.cuh>
#include <cutgen/epilogue/ops.hpp>
#include <cutgen/epilogue/reductions.cuh>
#include <cutgen/epilogue/row_steps.hpp>

namespace cutgen {

// Returns where an argument that has a row for each of the output's has this one.
template <Type T> CUTGEN_DEVICE Stored<T>* row_of(cutgen_tensor const& tensor, RowPlace const& place) {
  return address<T>(tensor, place.row, 0, place.batch);
}

// Returns an integer that sorts as the value does, with any NaN above infinity. No key is below that of -infinity.
CUTGEN_DEVICE uint32_t key_of(float value) {
  int const bits = __float_as_int(value + 0.0f);  // the sum makes -0 equal to 0
  return value != value ? ~0u : bits ^ (bits >> 31 | INT32_MIN);
}

CUTGEN_DEVICE float value_of_key(uint32_t key) { return __uint_as_float(int(key) < 0 ? key & INT32_MAX : ~key); }

// A span is `Pieces` pieces. In each, `Lanes` neighbouring lanes hold `Width` neighbouring columns apiece.
// With `kWarpAgrees`, a warp's lanes all hold the same span of their rows, and so take the same branches.
template <int Lanes, int Width, int Pieces, bool kWarpAgrees = Lanes == 32> struct RowFragment {
  static constexpr int kWidth = Width, kPieces = Pieces, kSize = Width * Pieces;
  static constexpr int kPieceCols = Lanes * Width, kSpan = kPieceCols * Pieces;

  // Narrow pieces are moved two at a time where they can be, which halves the requests to L2.
  template <int Cols> static constexpr bool kMovesPairs = Pieces > 1 && Cols % (2 * kPieceCols) == 0;

  int first;  // the span's first column
  int cols;   // how many of its columns exist, which may be none
  int own = threadIdx.x % Lanes * Width;
  float values[kSize];

  // Value i lies this far into the span.
  CUTGEN_DEVICE int offset(int i) const { return own + i / Width * kPieceCols + i % Width; }
  CUTGEN_DEVICE bool valid(int i) const { return offset(i) < cols; }
  CUTGEN_DEVICE bool is_whole() const { return cols >= kSpan; }
  CUTGEN_DEVICE bool leads() const { return own == 0; }

  template <int Limit> CUTGEN_DEVICE bool is_before(int i) const {
    int const piece = i / Width * kPieceCols;
    return piece + kPieceCols <= Limit || (piece < Limit && offset(i) < Limit);
  }

  // Every thread of the span calls these three.
  CUTGEN_DEVICE static float sum(float value) { return sum_lanes<Lanes, kWarpAgrees>(value); }

  CUTGEN_DEVICE static uint32_t largest(uint32_t key) {
    if constexpr (Lanes == 32) return __reduce_max_sync(kAllLanes, key);
    else return reduce_lanes<Lanes, kWarpAgrees>(key, [](uint32_t a, uint32_t b) { return max(a, b); });
  }

  // Returns the value `Distance` columns after value i, if that is among the first `Distance`; or else as far before.
  template <int Distance> CUTGEN_DEVICE float partner(int i) const {
    if constexpr (Distance % kPieceCols == 0) {
      constexpr int kApart = Distance / Lanes;
      return values[i < kApart ? i + kApart : i - kApart];
    } else {
      static_assert(Pieces == 1, "the partner would be in another lane's other piece");
      auto const from = [&](int column, int index) {
        return __shfl_sync(lane_mask<Lanes, kWarpAgrees>(), values[index], uint32_t(column) / Width, Lanes);
      };
      bool const is_first = offset(i) < Distance;
      if constexpr (Distance % Width == 0) return from(is_first ? own + Distance : own - Distance, i);
      float const after = from(offset(i) + Distance, (i + Distance) % Width);
      float const before = from(offset(i) - Distance, (i + Width - Distance % Width) % Width);
      return is_first ? after : before;
    }
  }

  // Loads a vector that runs along the span's first `Cols` columns, or else gives zeros. All of a warp calls it.
  template <Type T, int Cols>
  CUTGEN_DEVICE void load_in_pairs(Packed<T, Width> (&pieces)[Cols / kPieceCols], Stored<T> const* start,
                                   bool exists) const {
#pragma unroll
    for (int i = 0; i < Cols / kPieceCols; i += 2) {
      auto const both =
          exists ? *reinterpret_cast<Packed<T, 2 * Width> const*>(start + offset_of_pair(i)) : Packed<T, 2 * Width>{};
      memcpy(pieces + i, &both, sizeof both);
      trade(pieces[i], pieces[i + 1]);
    }
  }

  // Stores the span's first `Cols` values, rounded to a type. `start` must be aligned to 8 of them.
  template <Type T, int Cols> CUTGEN_DEVICE void store(Stored<T>* start, bool exists) const {
    constexpr int kCount = kMovesPairs<Cols> ? 2 : 1;
#pragma unroll
    for (int i = 0; i < Pieces; i += kCount) {
      Packed<T, Width> pieces[2]{Packed<T, Width>::of(values + i * Width)};
      if constexpr (kCount == 2) trade(pieces[0], pieces[1] = Packed<T, Width>::of(values + (i + 1) * Width));
      Packed<T, kCount * Width> vector;
      memcpy(&vector, pieces, sizeof vector);
      if (exists && is_before<Cols>(i * Width))
        *reinterpret_cast<decltype(vector)*>(start + (kCount == 2 ? offset_of_pair(i) : offset(i * Width))) = vector;
    }
  }

  // Leaves the values for a later launch, in an fp32 matrix with a row for each line.
  CUTGEN_DEVICE void hand_on(cutgen_tensor const& matrix, RowPlace const& place) const {
    float* const start = static_cast<float*>(matrix.data) + place.line * matrix.row_stride + first;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (place.exists && valid(i)) start[offset(i)] = values[i];
    }
  }

 private:
  // Of two pieces, an even lane moves its own and its neighbour's share of the first, and an odd lane of the second.
  CUTGEN_DEVICE int offset_of_pair(int piece) const { return (piece + threadIdx.x % 2) * kPieceCols + (own & ~Width); }

  template <class Piece> CUTGEN_DEVICE static void trade(Piece& first, Piece& second) {
    bool const is_odd = threadIdx.x % 2;
#pragma unroll
    for (int i = 0; i < int(sizeof first.words / sizeof *first.words); ++i) {
      uint32_t const other = __shfl_xor_sync(kAllLanes, uint32_t(is_odd ? first.words[i] : second.words[i]), 1);
      first.words[i] = is_odd ? other : first.words[i], second.words[i] = is_odd ? second.words[i] : other;
    }
  }
};

// A span that is held by blockDim.x threads, which are whole warps. Every thread of the block joins its reductions.
template <int Width> struct BlockFragment : RowFragment<32, Width, 1> {
  using Warp = RowFragment<32, Width, 1>;

  CUTGEN_DEVICE static constexpr bool is_whole() { return false; }

  CUTGEN_DEVICE static float sum(float value) {
    return over_warps(value, [](float own) { return Warp::sum(own); });
  }

  CUTGEN_DEVICE static uint32_t largest(uint32_t key) {
    return over_warps(key, [](uint32_t own) { return Warp::largest(own); });
  }

 private:
  template <class T, class Reduce> CUTGEN_DEVICE static T over_warps(T value, Reduce over_lanes) {
    __shared__ T of_warps[32];
    value = over_lanes(value);
    if (blockDim.x == 32) return value;
    uint32_t const warps = blockDim.x / 32, lane = threadIdx.x % 32;
    __syncthreads();  // the previous reduction has been read
    if (lane == 0) of_warps[threadIdx.y * warps + threadIdx.x / 32] = value;
    __syncthreads();
    return over_lanes(lane < warps ? of_warps[threadIdx.y * warps + lane] : T(0));
  }
};

// The largest key in a span, and the lowest offset that has it.
struct Winner {
  uint32_t key;
  int offset;

  // Joins each thread's own winner.
  template <class Fragment> CUTGEN_DEVICE Winner among() const {
    uint32_t const best = Fragment::largest(key);
    return {best, int(~Fragment::largest(key == best ? ~uint32_t(offset) : 0))};
  }

  // `key(i)` gives the key of a fragment's value i.
  template <class Fragment, class Key> CUTGEN_DEVICE static Winner of(Fragment const& fragment, Key key) {
    Winner own{key(0), fragment.offset(0)};
#pragma unroll
    for (int i = 1; i < Fragment::kSize; ++i) {
      if (key(i) > own.key) own = {key(i), fragment.offset(i)};
    }
    return own.among<Fragment>();
  }
};

// Makes the columns that do not exist -infinity, and returns the largest of this thread's values, or NaN if any is.
template <class Fragment> CUTGEN_DEVICE float mask_and_max(Fragment& fragment) {
  if (!fragment.is_whole()) {
#pragma unroll
    for (int i = 0; i < Fragment::kSize; ++i) fragment.values[i] = fragment.valid(i) ? fragment.values[i] : -INFINITY;
  }
  float most[2]{fragment.values[0], fragment.values[1]};
#pragma unroll
  for (int i = 2; i < Fragment::kSize; ++i) most[i % 2] = op::max(most[i % 2], fragment.values[i]);
  return op::max(most[0], most[1]);
}

// Replaces each value with exp(value - shift), and returns their sum over the span.
template <class Fragment> CUTGEN_DEVICE float exponentiate(Fragment& fragment, float shift) {
  float sums[2]{};
#pragma unroll
  for (int i = 0; i < Fragment::kSize; ++i)
    sums[i % 2] += fragment.values[i] = op::exp2_approx((fragment.values[i] - shift) * 1.442695041f);
  return Fragment::sum(sums[0] + sums[1]);
}

}  // namespace cutgen
