// What an exported library holds. The generated source defines these tables, and the rest of the runtime reads them.
//
// The runtime needs no C++ library, and everything in it is local, so that several exports link into one program.
#pragma once

#include <cutgen/core/abi.h>
#include <stddef.h>

// Places a file in the library. The zero after it ends PTX, which the driver reads as a string.
#define CUTGEN_EMBED(name, path)                                                                                   \
  asm(".pushsection .rodata\n.balign 16\n" #name ":\n.incbin \"" path "\"\n" #name "_end:\n.byte 0\n.popsection"); \
  extern "C" __attribute__((visibility("hidden"))) char const name[], name##_end[]

namespace cutgen::runtime {
namespace {

template <class T> struct List {
  T const* items;
  int size;

  template <int N> constexpr List(T const (&array)[N]) : items(array), size(N) {}
  T const* begin() const { return items; }
  T const* end() const { return items + size; }
};

struct Kernel {
  char const* name;
  int cuda_major;  // of the toolkit that compiled it
  char const *cubin, *ptx, *planner, *planner_end;
  List<char const*> entries;  // the main one first
};

// Serves every M from `first_m` until the next row's.
struct Row {
  int64_t first_m;
  int kernel;
  cutgen_launch launch;
};

// One chip's kernels for an operation.
struct Route {
  char const* arch;
  int major, minor;
  bool is_portable;           // whether it runs on later chips, as a cubin within its generation and as PTX beyond
  List<Row> rows, step_rows;  // for a lone call, and inside a model's step
};

// The value of a scalar that the caller has still to set: a NaN with a payload that no arithmetic gives.
constexpr float kUnset = __builtin_nanf("0x15e7");

struct Argument {
  char const* name;
  bool may_be_a_value;
};

struct Operation {
  char const* name;
  int sizes;
  uint64_t factors_of_m;  // a bit for each size in the product that picks a row
  uint64_t divisor_of_m;  // the bit of a size that divides it, as attention's batch does
  List<Argument> arguments;
  List<Route> routes;

  constexpr size_t bytes() const { return sizes * sizeof(int64_t) + arguments.size * sizeof(cutgen_tensor); }
};

}  // namespace
}  // namespace cutgen::runtime
