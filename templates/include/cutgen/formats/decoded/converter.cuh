// What a kernel asks of a 4-bit format's device code.
#pragma once

#include <cutgen/formats/decoded/instructions.cuh>

namespace cutgen::decoded {

// Converts one span of one row to T. Each format specialises it, with these members:
//   Converter(entry, zero)   takes the span's entry in the table of scales, and its zero point
//   pair<P>(word, k)         returns pair P of a word's four; the word's 32 of K start at `k` within the span
//   kFactor                  the power of two by which the results are too small; the kernel scales its accumulators
template <class Format, Type T> class Converter;

template <class Format> using Entry = std::conditional_t<Format::kEntryBytes == 2, uint16_t, uint32_t>;

constexpr uint32_t kBoth = 0x10001, kNegative = 0x8000 * kBoth;

template <Type T> CUTGEN_DEVICE uint32_t times(uint32_t a, uint32_t b) { return fma_pair<T>(a, b, kNegative); }

}  // namespace cutgen::decoded
