// The mma.sync kernel. A block computes one tile over one split of K. Its accumulators pass through shared memory, in
// a patch of 16 rows for each warp, so that every thread ends up with 16 contiguous bytes of output.
#pragma once

#include <cutgen/gemm/sm80/epilogue.cuh>
#include <cutgen/sm80/mainloop.cuh>

namespace cutgen::gemm {

template <class Kernel> struct MmaBlock {
  using Params = typename Kernel::Params;
  using Wide = typename Kernel::Wide;
  using Mainloop = sm80::Mainloop<Kernel>;
  using Acc = typename Mainloop::Acc;
  using Run = AccRun<Kernel>;

  static constexpr int kWarpCols = Kernel::kWarpN / Kernel::kHalves, kSliceWarps = Kernel::kWarpsM * Kernel::kWarpsN;

  // `kRowLanes` lanes share a row of a patch. That is a power of two, so some may idle. A pass covers `kPassRows` rows.
  static constexpr int kRuns = kWarpCols / Kernel::kRun;
  static constexpr int kRowLanes = kRuns <= 2 ? 2 : kRuns <= 4 ? 4 : kRuns <= 8 ? 8 : kRuns <= 16 ? 16 : 32;
  static constexpr int kPassRows = 32 / kRowLanes, kPasses = 16 / kPassRows;
  // The passes whose inputs are fetched together. The output may be an input, so the compiler would not overlap them.
  static constexpr int kMatrices = count_inputs<typename Kernel::Spec>(Axes::mn);
  static constexpr int kAhead = min(kPasses, kMatrices <= 1 ? 4 : kMatrices == 2 ? 2 : 1);

  // Orders a patch's writes and reads. Warps read each other's patches only when they slice K.
  CUTGEN_DEVICE static void sync_patch() {
    if constexpr (Kernel::kSlices > 1) __syncthreads();
    else __syncwarp();
  }

  CUTGEN_DEVICE static void write_patch(Acc const& acc, int block, Wide* patch) {
    int const lane = threadIdx.x % 32;
    Wide* const first = patch + lane / 4 * Kernel::kPatchPitch + lane % 4 * 2;
#pragma unroll
    for (int n = 0; n < Kernel::kWarpN / 8; ++n) {
      Wide* const to = first + n % Kernel::kHalves * kWarpCols + n / Kernel::kHalves * 8;
      *reinterpret_cast<Packet<Wide, 2>*>(to) = {acc[block][n][0], acc[block][n][1]};
      *reinterpret_cast<Packet<Wide, 2>*>(to + 8 * Kernel::kPatchPitch) = {acc[block][n][2], acc[block][n][3]};
    }
  }

  // `from` is this lane's first run in the patch, and `row` is that run's in the output.
  template <class Sink> CUTGEN_DEVICE static void store_patch(Wide const* from, Sink const& sink, int row) {
#pragma unroll 1
    for (int pass = 0; pass < kPasses && row < sink.params.rows; pass += kAhead) {
      typename Sink::Inputs inputs[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) inputs[i] = sink.read(row + i * kPassRows);
#pragma unroll
      for (int i = 0; i < kAhead; ++i, row += kPassRows, from += kPassRows * Kernel::kPatchPitch) {
        Run run = Run::read(from, kWarpCols);
#pragma unroll
        for (int slice = 1; slice < Kernel::kSlices; ++slice) {
          run += Run::read(from + slice * kSliceWarps * Kernel::kPatchWords, kWarpCols);
        }
        if (row < sink.params.rows) sink.write(row, inputs[i], run);
      }
    }
  }

  // Passes all of a warp's accumulators to `sink`. `row` is the warp's first row in the output.
  template <class Sink> CUTGEN_DEVICE static void drain(Acc const& acc, Sink const& sink, int row, char* smem) {
    int const warp = threadIdx.x / 32, down = threadIdx.x % 32 / kRowLanes, run = threadIdx.x % kRowLanes;
    Wide* const patch = reinterpret_cast<Wide*>(smem) + warp * Kernel::kPatchWords;
    bool const stores = warp < kSliceWarps && run < kRuns && sink.col < sink.params.cols;
#pragma unroll
    for (int block = 0; block < Mainloop::kBlocksM; ++block) {
      if (block) sync_patch();
      write_patch(acc, block, patch);
      sync_patch();
      if (stores) store_patch(patch + down * Kernel::kPatchPitch + run * Kernel::kRun, sink, row + 16 * block + down);
    }
  }

  CUTGEN_DEVICE static void run(Params const& params, char* smem) {
    using LoaderA = typename Mainloop::LoaderA;
    using LoaderB = typename Mainloop::LoaderB;
    TileCoord const tile = params.scheduler[blockIdx.x];
    int const row = tile.row * Kernel::kTileRows, col = tile.col * Kernel::kOutCols, split = blockIdx.y;
    int const warp = threadIdx.x / 32, warp_k = warp / kSliceWarps * Kernel::kWarpK;
    int const warp_row = warp % Kernel::kWarpsM * Kernel::kWarpM;
    int const warp_col = warp % kSliceWarps / Kernel::kWarpsM * kWarpCols;

    int64_t const k_tiles = ceil_div(params.depth, Kernel::kTileK);
    int const k = int(k_tiles * split / params.splits) * Kernel::kTileK;
    int const end_k = min(int(k_tiles * (split + 1) / params.splits) * Kernel::kTileK, params.depth);
    bool const plain =
        LoaderA::is_plain(params.a, row, params.rows) && LoaderB::is_plain(params.b[0], col, params.cols);

    Acc acc;
    Mainloop mainloop{smem,
                      {params.a, tile.batch, row, params.rows, k, end_k},
                      {},
                      {warp_row, warp_k},
                      {warp_col, warp_k / Kernel::kPacking},
                      {params.scales, {row, col, k, tile.batch}, {warp_row, warp_col, warp_k}}};
    int const end_b = Kernel::kPacked ? round_up(end_k, 32) / Kernel::kPacking : end_k;  // the last 16 bytes are whole
#pragma unroll
    for (int h = 0; h < Kernel::kHalves; ++h)
      mainloop.load_b[h] = {params.b[h], tile.batch, col, params.cols, k / Kernel::kPacking, end_b};
    mainloop.multiply(acc, ceil_div(end_k - k, Kernel::kTileK), plain ? (end_k - k) / Kernel::kTileK : 0);

    int const own_col = col + warp_col + threadIdx.x % kRowLanes * Kernel::kRun;
    if (params.splits > 1) drain(acc, PartialStore<Kernel>{params, own_col, tile.batch, split}, row + warp_row, smem);
    else drain(acc, Results<Kernel>(params, own_col, tile.batch), row + warp_row, smem);
  }

  // Adds the splits in order, so that the result is deterministic. Each thread handles one run of columns.
  CUTGEN_DEVICE static void reduce(Params const& params) {
    int const runs = params.partial_pitch / Kernel::kRun;
    int64_t const index = int64_t(blockIdx.x) * Kernel::kReduceThreads + threadIdx.x, line = index / runs;
    if (line >= int64_t(params.batches) * params.rows) return;
    int const col = int(index - line * runs) * Kernel::kRun, batch = int(line / params.rows);
    int const row = int(line - int64_t(batch) * params.rows);
    auto const part = [&](int split) {
      return Run::read(PartialStore<Kernel>{params, col, batch, split}.address(row), params.partial_pitch);
    };
    Results<Kernel> const results(params, col, batch);
    auto const inputs = results.read(row);
    Run acc = part(0);
#pragma unroll 4
    for (int split = 1; split < params.splits; ++split) acc += part(split);
    results.write(row, inputs, acc);
  }
};

}  // namespace cutgen::gemm
