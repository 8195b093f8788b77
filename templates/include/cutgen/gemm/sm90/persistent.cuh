// The CuTe kernel for large M. Each block stays resident and works through output tiles. One thread loads, and two
// warpgroups multiply. They share each tile's rows (cooperative), or take alternate tiles (pingpong).
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include <cutgen/gemm/sm90/persistent.hpp>
#include <cutgen/sm90/promoted.cuh>
#include <cutgen/sm90/row_norm.cuh>
#include <cutgen/sm90/tile_epilogue.cuh>

namespace cutgen::gemm {

template <class Kernel, class Instruction,
          template <class, class, class, class, int, class, class, bool> class Loop = sm90::MainloopFor>
struct PersistentBlock {
  using Spec = typename Kernel::Spec;
  using Config = typename Kernel::Config;
  using Params = typename Kernel::Params;
  using TileA = typename Kernel::TileA;
  using TileB = typename Kernel::TileB;
  using Cluster = sm90::ClusterGrid<Config::kClusterM, Config::kClusterN>;
  using Mainloop =
      Loop<Spec, Instruction, TileA, TileB, Kernel::kStages, Cluster, typename Kernel::Scales, Kernel::kSwap>;

  static constexpr bool kPingpong = Config::kPingpong;
  static constexpr bool kSideBySide = Kernel::kColumnGroups == 2;
  static constexpr int kGroupRows = Kernel::kGroupRows, kAccCols = Kernel::kGroupCols * kHalves<Spec>;

  // Cooperative warpgroups finish together, which would idle the tensor cores while they store. Where registers allow,
  // they keep the rounded results instead, and store one subtile during each of the next tile's first K tiles.
  static constexpr int kLiveRegisters =
      kGroupRows * (kAccCols * 4 + Kernel::kGroupCols * max(size_of(Spec::kTypeOut), 2)) / 512 + Mainloop::kPartialAccs;
  // An 8-bit output's chunk is twice as wide, and all of it waits in fp32 for its scale.
  static constexpr int kEpilogueRegisters =
      8 * (kInputCount<Spec> + Kernel::kRowHalves - 1) + (size_of(Spec::kTypeOut) == 1 ? 32 : 0);
  static constexpr int kRegisterBudget = sm90::kConsumerRegisters - 32;  // the rest are for addresses and counters
  static constexpr bool kDeferStores = !kPingpong && !Spec::kNormalises && Spec::RowSteps::kIsEmpty &&
                                       kLiveRegisters + kEpilogueRegisters <= kRegisterBudget;
  // A staged input holds up the next tile's loads, so the whole epilogue reads it before anything is stored.
  static constexpr bool kHoldsBriefly = !kDeferStores && !Spec::kNormalises && Config::kStagedInput >= 0;
  static constexpr bool kHoldsResults = kDeferStores || kHoldsBriefly;
  // Nothing hides a block's last stores, and with one buffer each would wait for the one before.
  static constexpr bool kBorrowsBuffer = kPingpong && !Spec::kNormalises && Config::kStoreBuffers == 1;
  static constexpr int kFinishedBarrier = 2;  // the first two order the warpgroups

  using Staged = sm90::StagedInput<typename Kernel::InputTile, Mainloop, Kernel::kStages, Kernel::kSwap>;
  template <class Of, int Halves, class Input>
  using EpilogueOf = sm90::TileEpilogue<Of, typename Kernel::Output, kGroupRows / 64, Kernel::kGroupCols, Halves,
                                        Kernel::kSwap, Input>;
  using Store = sm90::WarpStore<Spec::kTypeOut, Config::kStoreBuffers, Kernel::kSwap>;
  using Acc = sm90::Accumulators<kGroupRows / 64, kAccCols, typename Mainloop::ElementAcc>;
  using Norm = sm90::RowNorm<Spec::kCentres, kGroupRows / 64, Kernel::kOutCols, Cluster>;

  CUTGEN_DEVICE static auto& mailbox(char* smem, int warp) {
    return *reinterpret_cast<typename Norm::Mailbox*>(smem + Kernel::kMailboxOffset + warp * Kernel::kMailboxBytes);
  }

  CUTGEN_DEVICE static uint32_t first_tile() { return blockIdx.x / Cluster::kSize; }
  CUTGEN_DEVICE static uint32_t tile_stride() { return gridDim.x / Cluster::kSize; }

  CUTGEN_DEVICE static auto work_at(Params const& params, Cluster const& cluster, uint32_t index) {
    int const cols = params.output.width() * Kernel::kColumnGroups;
    return params.scheduler.work(index, cluster, Kernel::kTileRows, cols, params.k_tiles);
  }

  CUTGEN_DEVICE static void produce(Params const& params, Mainloop& mainloop) {
    Cluster const& cluster = mainloop.cluster;
    using sm90::CacheHint;
    CacheHint const weights = params.weights_are_read_once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    CacheHint const a_hint = Kernel::kSwap ? weights : CacheHint::EVICT_NORMAL;
    CacheHint const b_hint = Kernel::kSwap ? CacheHint::EVICT_NORMAL : weights;
    sm90::Extent const a_extent{params.output.rows},
        b_extent{params.output.cols, params.output.width() * Kernel::kColumnGroups};
    for (uint32_t index = first_tile(); index < params.scheduler.count; index += tile_stride()) {
      auto const work = work_at(params, cluster, index);
      sm90::Source<TileA> const a{params.a, a_extent, work.row, work.batch, a_hint, cluster.col, cluster.row_mask()};
      sm90::Source<TileB> const b{params.b, b_extent, work.col, work.batch, b_hint, cluster.row, cluster.column_mask()};
      int k_tile = 0;
      if (index == first_tile()) {
        k_tile = params.early_k_tiles;
        mainloop.template start<Kernel::kSwap>(a, b, work.first_k_tile, k_tile, [&] {
          if constexpr (Kernel::kSwap) sm90::prefetch_to_l2(a, k_tile, params.prefetch_end);
          else sm90::prefetch_to_l2(b, k_tile, params.prefetch_end);
        });
        allow_next_kernel();  // its blocks find no room on these SMs, but are ready when they come free
      }
      mainloop.load(a, b, work.first_k_tile, k_tile, work.k_tiles, [](int) {});
      Staged(params.input_map, params.input, mainloop).load(work);
    }
    if constexpr (Cluster::kSize > 1) mainloop.pipeline.drain(mainloop.state);
  }

  CUTGEN_DEVICE static void produce_scales(Params const& params, Mainloop& mainloop) {
    wait_for_previous_kernel();
    for (uint32_t index = first_tile(); index < params.scheduler.count; index += tile_stride()) {
      auto const work = work_at(params, mainloop.cluster, index);
      mainloop.load_scales(params.scales, Kernel::kSwap ? work.col : work.row, Kernel::kSwap ? work.row : work.col,
                           work.batch, work.first_k_tile, work.k_tiles);
      mainloop.skip_scales(Staged(params.input_map, params.input, mainloop).stages());
    }
    mainloop.finish_scales();
  }

  // Finishes a tile whose rows are normalised: runs the epilogue, normalises, applies the norm's weight and stores.
  template <class Epilogue>
  CUTGEN_DEVICE static void normalise(Params const& params, Epilogue& before, Staged& staged, Acc const& acc,
                                      Norm& norm, Store& store, TileCoord work) {
    using After = EpilogueOf<typename Spec::After, 1, sm90::NoStagedInput>;
    sm90::NoStagedInput const none;
    After after(params.output, none, work.row, work.col, work.batch);
    float const eps = load<Type::fp32>(params.output.inputs[Spec::kEps], 0, 0, work.batch);
    sm90::Accumulators<Acc::kBlocks, Kernel::kOutCols> values;
    static_for<Epilogue::kSubtiles>([&](auto subtile) { before.template keep<subtile>(acc, values, store); });
    staged.release();
    norm.apply(values, params.output.cols, eps);
    typename After::Results results;
    static_for<After::kSubtiles>([&](auto subtile) {
      after.template compute<subtile>(values, results);
      results.template send<subtile>(params.output, store);
    });
  }

  CUTGEN_DEVICE static void consume(Params const& params, Mainloop& mainloop, char* smem, int warp) {
    using First = std::conditional_t<Spec::kNormalises, typename Spec::Before, Spec>;
    using Epilogue = EpilogueOf<First, kHalves<Spec>, Staged>;
    using OrderBarrier = cutlass::arch::NamedBarrier;
    constexpr int kPrefetchLead = 1024 / (Config::kTileK * size_of(Spec::kTypeA));
    int const group = warp / 4, row = kPingpong || kSideBySide ? 0 : group * kGroupRows;
    int const col = mainloop.first_column = kSideBySide ? group * params.output.width() : 0;
    Store store(smem + Kernel::kStoreOffset, warp);
    Staged staged(params.input_map, params.input, mainloop, row + warp % 4 * 16, col);
    Norm norm(mailbox(smem, warp), mainloop.cluster);
    typename Epilogue::Results results;
    int unsent = Epilogue::kSubtiles;  // the first subtile of the previous tile that is still in registers
    auto const send_until = [&](int end) {
      static_for<kHoldsResults ? Epilogue::kSubtiles : 0>([&](auto subtile) {
        if (unsent == subtile && subtile < end) results.template send<subtile>(params.output, store), ++unsent;
      });
    };
    bool has_borrowed = false;
    uint32_t index = first_tile();
    if (kPingpong && group == 1) index += tile_stride();
    wait_for_previous_kernel();

    for (; index < params.scheduler.count; index += (kPingpong ? 2 : 1) * tile_stride()) {
      auto const work = work_at(params, mainloop.cluster, index);
      Epilogue epilogue(params.output, staged, work.row + row + warp % 4 * 16, work.col + col, work.batch);
      Acc acc;
      // wgmma ignores these zeros, but ptxas reserves unset registers for the whole kernel. These epilogues need them.
      if constexpr (Spec::kNormalises || kExtraCount<Spec> || size_of(Spec::kTypeOut) == 1 || kHoldsBriefly ||
                    !Spec::RowSteps::kIsEmpty) {
        acc.for_each([](auto& value) { value = 0; });
        if constexpr (kPingpong) acc.fence();  // before this warpgroup's turn, and not during it
      }
      if (kPingpong && index != first_tile()) {
        // The other warpgroup has issued all of the previous tile, so the stages that follow are this one's.
        OrderBarrier::sync(256, group);
        mainloop.state.skip(work.k_tiles + staged.stages());
      }
      if constexpr (Kernel::kNarrows)
        mainloop.columns = min(params.output.width(), params.output.cols - work.col - col);
      mainloop.multiply(acc, row, work.k_tiles, [&](int k_tile) {
        if constexpr (kDeferStores) send_until(k_tile + 1);
        if (k_tile == max(work.k_tiles - kPrefetchLead, 0)) epilogue.prefetch();
        if (kPingpong && k_tile == work.k_tiles - 1 && index + tile_stride() < params.scheduler.count) {
          staged.wait(1);  // a barrier's parity tells only two phases apart, so the other must not skip an open one
          OrderBarrier::arrive(256, group ^ 1);
        }
      });
      if constexpr (kDeferStores) send_until(Epilogue::kSubtiles);
      staged.wait();
      if constexpr (Spec::kNormalises) {
        normalise(params, epilogue, staged, acc, norm, store, {work.row + row + warp % 4 * 16, work.col, work.batch});
      } else {
        bool const is_last = index + tile_stride() >= params.scheduler.count;
        if constexpr (kBorrowsBuffer) {
          if (is_last) OrderBarrier::sync(256, kFinishedBarrier), store.borrow(), has_borrowed = true;
        }
        unsent = 0;
        static_for<Epilogue::kSubtiles>([&](auto subtile) {
          epilogue.template compute<subtile>(acc, results, store);
          bool const is_urgent = is_last && (subtile == 0 || Staged::kInput >= 0);  // no later tile waits for these
          if (!kHoldsResults || is_urgent) results.template send<subtile>(params.output, store), ++unsent;
        });
        staged.release();
        if constexpr (!kDeferStores) send_until(Epilogue::kSubtiles);
      }
    }
    if constexpr (kDeferStores) send_until(Epilogue::kSubtiles);
    store.finish();
    __syncwarp();
    if (kBorrowsBuffer && !has_borrowed) OrderBarrier::arrive(256, kFinishedBarrier);
  }

  CUTGEN_DEVICE static void run(Params const& params, char* smem) {
    Mainloop mainloop(smem, *reinterpret_cast<typename Mainloop::Barriers*>(smem + Kernel::kBarrierOffset));
    int const warp = sm90::warp_index();
    if (warp == 0) mainloop.pipeline.init(kPingpong ? 4 : 8, Mainloop::kProducers);
    if (Spec::kNormalises && warp == 2 && threadIdx.x % 32 < Kernel::kConsumerWarps)
      mailbox(smem, threadIdx.x % 32).init();
    if (threadIdx.x == 32) {
      sm90::Source<TileA>::prefetch_maps(params.a, params.output.rows);
      sm90::Source<TileB>::prefetch_maps(params.b, params.output.cols);
      int const width = params.output.stores(0) ? params.output.width() : 0;
      if (width >= Kernel::kChunkCols) cute::prefetch_tma_descriptor(&params.output.chunk);
      if (width % Kernel::kChunkCols) cute::prefetch_tma_descriptor(&params.output.tail);
    }
    sm90::publish_barriers<Cluster::kSize>();

    if (warp >= Kernel::kConsumerWarps) {
      cutlass::arch::warpgroup_reg_dealloc<sm90::kProducerRegisters>();
      if (warp == Kernel::kConsumerWarps && cute::elect_one_sync()) produce(params, mainloop);
      if constexpr (Kernel::Scales::kAny) {
        if (warp == Kernel::kConsumerWarps + 1) produce_scales(params, mainloop);
      }
    } else {
      cutlass::arch::warpgroup_reg_alloc<sm90::kConsumerRegisters>();
      consume(params, mainloop, smem, warp);
    }
  }
};

}  // namespace cutgen::gemm
