// An attention block's shared memory: its tiles, and the pipelines between its warps.
#pragma once

#include <cutgen/attention/kernel.hpp>
#include <cutgen/core/convert.cuh>
#include <cutgen/sm80/instructions.cuh>
#include <cutgen/sm90/mainloop.cuh>

namespace cutgen::attention {

using sm90::uniform;

template <int Stages> using Pipeline = sm90::Pipeline<Stages, sm90::ClusterGrid<1, 1>>;

constexpr int kQueueDepth = 4;

// Returns two 16-bit elements in one register, as the tensor cores take them.
template <Type T> CUTGEN_DEVICE uint32_t packed(float first, float second) {
  auto const pair = to_pair<T>(first, second);
  return reinterpret_cast<uint32_t const&>(pair);
}

// Converts two FP8 elements to 16 bits. Every FP8 value is exact in both 16-bit types.
template <class Spec, Type To = Spec::kType> CUTGEN_DEVICE uint32_t widened(uint16_t two) {
  __half2 const halves = __nv_cvt_fp8x2_to_halfraw2(two, Spec::kTypeCache == Type::e4m3 ? __NV_E4M3 : __NV_E5M2);
  if constexpr (To == Type::fp16) return reinterpret_cast<uint32_t const&>(halves);
  else return packed<To>(__low2float(halves), __high2float(halves));
}

// The byte at which a 16-byte chunk of a row lies in a tile of swizzled slabs.
template <int Rows, int SlabBytes = sm90::kSwizzleBytes> CUTGEN_DEVICE int chunk_at(int row, int chunk) {
  constexpr int kChunks = SlabBytes / 16;
  return (chunk / kChunks * Rows + row) * SlabBytes + (chunk % kChunks ^ row % 8 * kChunks / 8) * 16;
}

template <class Kernel> struct Shared {
  struct Control {
    Work work[kQueueDepth], guessed;
    Pipeline<kQueueDepth> queue;  // from the warp that loads K to every other
    Pipeline<1> q;
    Pipeline<Kernel::kCacheStages> cache[Kernel::kSides];
    Pipeline<Kernel::kWidens ? Kernel::kStages : 1> narrow[Kernel::kSides];
    Pipeline<1> handed[4];  // from each warp that scores to its partner with the other columns
  };
  static_assert(sizeof(Control) <= Kernel::kSmemBytes - Kernel::kControlOffset);

  char* base;

  CUTGEN_DEVICE Control& control() const { return *reinterpret_cast<Control*>(base + Kernel::kControlOffset); }
  CUTGEN_DEVICE Control* operator->() const { return &control(); }
  CUTGEN_DEVICE char* q() const { return base; }
  template <Side S> CUTGEN_DEVICE auto& stages() const { return control().cache[S % Kernel::kSides]; }
  template <Side S> CUTGEN_DEVICE char* cache(int stage) const {
    return base + Kernel::kCacheOffset + S % Kernel::kSides * Kernel::kCacheStages * Kernel::Keys::kStageBytes +
           stage * Kernel::template HeadOf<S>::kStageBytes;
  }
  template <Side S> CUTGEN_DEVICE char* narrow(int stage) const {
    return base + Kernel::kExtraOffset + S * Kernel::kStages * Kernel::Keys::kNarrowBytes +
           stage * Kernel::template HeadOf<S>::kNarrowBytes;
  }
  CUTGEN_DEVICE float* acc(int warp, int row) const {
    return reinterpret_cast<float*>(base + Kernel::kExtraOffset) +
           (warp * Kernel::kJoinedRows + row) * Kernel::kAccPitch;
  }

  // Called by one warp.
  CUTGEN_DEVICE void init() const {
    control().queue.init(Kernel::kConsumerWarps + Kernel::kSides * (1 + Kernel::kWideningWarps));
    control().q.init(Kernel::kScoringWarps);
    for (int side = 0; side < Kernel::kSides; ++side) {
      int const readers = side + 1 < Kernel::kSides ? Kernel::kScoringWarps : Kernel::kConsumerWarps;
      control().cache[side].init(readers, Kernel::kWidens ? Kernel::kWideningWarps : 1);
      if (Kernel::kWidens) control().narrow[side].init(Kernel::kWideningWarps);
    }
    for (int warp = 0; warp < 4 * (Kernel::kColumnParts - 1); ++warp) control().handed[warp].init(1);
  }

  // Reads 16 rows of Q, as a tensor core's A operand.
  CUTGEN_DEVICE void read_q(int row, uint32_t (&words)[Kernel::Keys::kPadded / 16][4]) const {
    int const lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < Kernel::Keys::kPadded / 16; ++i) {
      sm80::load_matrices<false>(q() + chunk_at<Kernel::kTileRows>(row + lane % 16, 2 * i + lane / 16), words[i]);
    }
  }

  // A barrier's wait does not tell the compiler that memory has changed. The warp's own synchronisation does.
  CUTGEN_DEVICE Work const& await_work(sm90::PipelineState<kQueueDepth> at) const {
    control().queue.wait(at);
    __syncwarp();
    return control().work[at.stage];
  }

  CUTGEN_DEVICE void release_work(int stage) const {
    __syncwarp();  // every lane has read the entry
    control().queue.release(stage, {});
    __syncwarp();  // a loop goes on as one warp, which keeps its descriptors in uniform registers
  }

  // A whole warp calls `visit` on each piece of work that the block claims.
  template <class Visit> CUTGEN_DEVICE void for_each_work(Visit visit) const {
    for (sm90::PipelineState<kQueueDepth> at; uniform(await_work(at).kv_tiles); at.advance()) {
      visit(control().work[at.stage]);
      release_work(at.stage);
    }
  }
};

}  // namespace cutgen::attention
