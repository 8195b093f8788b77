// The positions kernel's parameters and planner. Plain C++; kernel.cuh is the kernel.
#pragma once

#include <cutgen/core/arguments.hpp>

namespace cutgen::positions {

struct Kernel {
  static constexpr int kWarps = 4, kThreads = 32 * kWarps, kMinBlocks = 1, kSmemBytes = 0, kStages = 1;
  static constexpr int64_t kSizeLimit = int64_t(1) << 30;  // positions and their differences fit 32 bits

  struct Params {
    cutgen_tensor q_offsets, lengths, table, frequencies, magnitude, cos_sin, slots, every_row, last_rows;
    int tokens, sequences, most_tokens, page, angles, long_after;
  };

  // `Arguments` is the generated cutgen_arguments.
  template <class Arguments> static void plan(Planner& planner, Arguments const& args) {
    planner.require_sizes(kSizeLimit, args.tokens, args.batch, args.max_pages, args.page, args.angles, args.long_after);
    planner.require(args.page > 0, "a page must hold at least one token");
    planner.require(double(args.page) * args.max_pages <= kSizeLimit,
                    "a row of the table names more than %lld tokens; narrow it", (long long)kSizeLimit);
    int64_t const warps = max(args.tokens, args.batch);
    if (!planner.ok() || !warps) return;

    Written written;
    auto const write = [&](char const* name, cutgen_tensor const& tensor, Type type, int64_t rows, int64_t cols) {
      if (rows && cols) written.add(planner, name, View::of(tensor, type, rows, cols, 1));
    };
    auto const read = [&](char const* name, cutgen_tensor const& tensor, Type type, int64_t rows, int64_t cols) {
      if (rows && cols) written.check_input(planner, name, View::of(tensor, type, rows, cols, 1));
    };
    write("cos_sin", args.cos_sin, Type::fp32, args.tokens, 2 * args.angles);
    write("slots", args.slots, Type::int32, args.tokens, 1);
    write("every_row", args.every_row, Type::int32, args.tokens, 1);
    write("last_rows", args.last_rows, Type::int32, args.batch, 1);
    read("q_offsets", args.q_offsets, Type::int32, 1, args.batch + 1);
    read("lengths", args.lengths, Type::int32, 1, args.batch);
    read("table", args.table, Type::int32, args.batch, args.max_pages);
    read("frequencies", args.frequencies, Type::fp32, 2, args.angles);
    if (args.in_magnitude.data) read("magnitude", args.in_magnitude, Type::fp32, 1, 1);

    Params params{args.q_offsets, args.lengths, args.table,     args.frequencies, args.in_magnitude,
                  args.cos_sin,   args.slots,   args.every_row, args.last_rows};
    params.tokens = int(args.tokens), params.sequences = int(args.batch);
    params.most_tokens = int(args.page * args.max_pages), params.page = int(args.page);
    params.angles = int(args.angles), params.long_after = int(args.long_after);
    uint32_t const blocks = uint32_t(ceil_div(warps, kWarps));
    planner.run("cutgen_main", {{blocks}, {kThreads}}, params, planner.launch.pdl);
    planner.report_work(blocks, blocks);
  }
};

}  // namespace cutgen::positions
