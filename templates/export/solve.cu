// C = alpha * A * B + beta * C, in place, on tensor cores. A is M x K, B is K x N and C is M x N, all row-major fp16 in
// device memory. It accumulates in fp32, and each result is rounded once. Any sizes work, and any alignment of whole
// elements. As in BLAS, C is not read when beta is 0, nor A and B when alpha is.
//
// `solve` queues its work on the default stream, and leaves a failure for cudaGetLastError.
//
// Made by: cutgen export --to leetgpu
// Compile: nvcc -O3 -arch=sm_75 -c solve.cu, or for any newer chip. It needs only the CUDA toolkit.
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>

namespace {

// From sm_80 on, copies into shared memory need no registers, so several steps of K can be in flight.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr bool kHasAsyncCopies = false;
#else
constexpr bool kHasAsyncCopies = true;
#endif

// A block computes M x N of C, K deep at a time, and each of its warps computes WarpM x WarpN.
template <int M, int N, int K, int WarpM, int WarpN, int Stages, int BlocksPerSm> struct Tiling {
  static constexpr int kM = M, kN = N, kK = K, kWarpM = WarpM, kWarpN = WarpN;
  static constexpr int kThreads = 32 * (M / WarpM) * (N / WarpN), kBlocksPerSm = BlocksPerSm;
  static constexpr int kAsyncStages = Stages, kStageBytes = 2 * (M + N) * K;
};

using Large = Tiling<128, 256, 32, 64, 64, 4, 1>;
using Medium = Tiling<64, 128, 64, 32, 64, 4, 2>;
using Small = Tiling<64, 64, 64, 32, 32, 4, 3>;
// Rows that are not 16-byte aligned come through registers, which leaves fewer for the accumulators.
using LargeOdd = Tiling<128, 128, 32, 64, 32, 2, 1>;
using SmallOdd = Tiling<64, 64, 32, 32, 32, 2, 3>;

struct Gemm {
  half const *a, *b;
  half* c;
  int m, n, k;
  float alpha, beta;
};

// ---- Instructions ----

// Shared memory is addressed by 32-bit offsets, because every integer instruction in the loop delays an mma.
// This copies 16 bytes from `row` of a matrix, or writes zeros if that is not below `rows`.
__device__ __forceinline__ void copy_async(uint32_t to, half const* from, uint32_t pitch_bytes, int row, int rows) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "{ .reg .pred outside; .reg .b64 from;\n"
      "  setp.ge.s32 outside, %3, %4;\n"
      "  mad.wide.u32 from, %2, %3, %1;\n"
      "  cp.async.cg.shared.global.L2::128B [%0], [from], 16, outside; }" ::"r"(to),
      "l"(from), "r"(pitch_bytes), "r"(row), "r"(rows));
#endif
}

__device__ __forceinline__ void end_copy_group() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;");
#endif
}

template <int kPending> __device__ __forceinline__ void wait_for_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

// Four 8 x 8 matrices, spread over the warp as mma wants them. Each lane names one of their 32 rows.
template <bool kTransposed> __device__ __forceinline__ void load_matrices(uint32_t from, uint32_t (&to)[4]) {
  if (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(from));
  }
}

// Adds the product of a 16 x 16 and a 16 x 8 matrix to `acc`. Turing takes half of that depth at a time.
__device__ __forceinline__ void multiply(float (&acc)[4], uint32_t const* a, uint32_t const* b) {
#if __CUDA_ARCH__ >= 800
  asm volatile(
      "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, "
      "%3};"
      : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]));
#else
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
        : "+f"(acc[0]), "+f"(acc[1]), "+f"(acc[2]), "+f"(acc[3])
        : "r"(a[2 * i]), "r"(a[2 * i + 1]), "r"(b[i]));
  }
#endif
}

// ---- Operands ----

// Moves a kRows x kCols window of a matrix into shared memory, in chunks of 8 elements, with zeros past its edges.
// `kAligned` says that every row of the matrix starts on a 16-byte boundary.
template <int kRows, int kCols, int kThreads, bool kAligned> class Window {
  static constexpr int kAcross = kCols / 8, kDown = kThreads / kAcross;
  static constexpr bool kAsync = kAligned && kHasAsyncCopies;

 public:
  static constexpr int kOwn = kRows / kDown;  // chunks for each thread

  // XOR-swizzled, so that the eight rows of an ldmatrix lie in different banks.
  __device__ static uint32_t offset(uint32_t row, uint32_t chunk) {
    return 16 * (row * kAcross + (chunk ^ (kAcross < 8 ? row / 2 % 4 : row % 8)));
  }

  __device__ Window(half const* matrix, int rows, int cols, int top, int left)
      : begin_(matrix),
        end_(matrix + int64_t(rows) * cols),
        pitch_(cols),
        rows_left_(rows - top - row()),
        cols_left_(cols - left - 8 * chunk()),
        from_(matrix + (int64_t(top) + row()) * cols + left + 8 * chunk()) {}

  __device__ void move(int rows, int cols) {
    from_ += int64_t(rows) * pitch_ + cols;
    rows_left_ -= rows;
    cols_left_ -= cols;
  }

  // Starts to fetch this thread's chunk `i`.
  __device__ void request(int i, uint32_t stage) {
    half const* const from = from_ + int64_t(i * kDown) * pitch_;
    bool const present = i * kDown < rows_left_ && cols_left_ > 0;
    if (kAsync) {
      copy_async(stage + own_offset(i), from_, 2u * pitch_, i * kDown, cols_left_ > 0 ? rows_left_ : 0);
    } else if (kAligned) {
      low_[i] = present ? __ldg(reinterpret_cast<uint4 const*>(from)) : uint4{};
    } else if (present && cols_left_ >= 8 && from - begin_ >= 8 && end_ - from >= 16) {
      // The two aligned chunks that it straddles, both within the matrix.
      skip_[i] = int(uintptr_t(from) % 16 / 2);
      low_[i] = __ldg(reinterpret_cast<uint4 const*>(from - skip_[i]));
      high_[i] = __ldg(reinterpret_cast<uint4 const*>(from - skip_[i] + 8));
    } else {
      uint32_t words[4]{};
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        if (present && e < cols_left_) words[e / 2] |= uint32_t(__half_as_ushort(from[e])) << e % 2 * 16;
      }
      skip_[i] = 0;
      low_[i] = make_uint4(words[0], words[1], words[2], words[3]);
    }
  }

  // Stores the chunks that came through registers.
  __device__ void land(uint32_t stage) const {
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (!kAsync)
        *static_cast<uint4*>(__cvta_shared_to_generic(stage + own_offset(i))) = kAligned ? low_[i] : shifted(i);
    }
  }

 private:
  half const *const begin_, *const end_;
  int const pitch_;
  int rows_left_, cols_left_;
  half const* from_;
  uint4 low_[kOwn], high_[kOwn]{};
  int skip_[kOwn];

  __device__ static int row() { return threadIdx.x / kAcross; }
  __device__ static int chunk() { return threadIdx.x % kAcross; }
  __device__ static uint32_t own_offset(int i) {
    return offset(row() + i * kDown % 8, chunk()) + i * kDown / 8 * 16 * kCols;
  }

  __device__ uint4 shifted(int i) const {
    uint32_t words[]{low_[i].x, low_[i].y, low_[i].z, low_[i].w, high_[i].x, high_[i].y, high_[i].z, high_[i].w};
#pragma unroll
    for (int w = 0; w < 6; ++w) words[w] = skip_[i] & 4 ? words[w + 2] : words[w];
#pragma unroll
    for (int w = 0; w < 5; ++w) words[w] = skip_[i] & 2 ? words[w + 1] : words[w];
#pragma unroll
    for (int w = 0; w < 4; ++w) words[w] = __funnelshift_r(words[w], words[w + 1], skip_[i] % 2 * 16);
    return make_uint4(words[0], words[1], words[2], words[3]);
  }
};

// ---- The kernel ----

// Writes a warp's 16 x kCols accumulators, whose corner is (top, left), to C. They pass through `patch`, in shared
// memory, so that neighbouring lanes write neighbouring elements.
template <int kCols, bool kAligned>
__device__ __forceinline__ void store(Gemm const& gemm, float const (&acc)[kCols / 8][4], float* patch, int64_t top,
                                      int64_t left) {
  constexpr int kPitch = kCols + 8, kWidth = kAligned ? 4 : 1, kOwn = 16 * kCols / (32 * kWidth);
  struct alignas(2 * kWidth) Run {
    half values[kWidth];
  };
  int const lane = threadIdx.x % 32;
#pragma unroll
  for (int j = 0; j < kCols / 8; ++j) {
    float* const own = patch + lane / 4 * kPitch + j * 8 + lane % 4 * 2;
    *reinterpret_cast<float2*>(own) = make_float2(acc[j][0], acc[j][1]);
    *reinterpret_cast<float2*>(own + 8 * kPitch) = make_float2(acc[j][2], acc[j][3]);
  }
  __syncwarp();  // the patch is whole before it is read
#pragma unroll 1
  for (int first = 0; first < kOwn; first += 4) {
    Run runs[4]{};
    // Four runs of C are read before any is written, so that their loads overlap.
#pragma unroll
    for (int pass = 0; pass < 8; ++pass) {
      int const index = ((first + pass % 4) * 32 + lane) * kWidth, row = index / kCols, col = index % kCols;
      if (top + row >= gemm.m || left + col >= gemm.n) continue;
      Run &run = runs[pass % 4], &in_c = *reinterpret_cast<Run*>(gemm.c + (top + row) * gemm.n + left + col);
      if (pass < 4) {
        if (gemm.beta != 0) run = in_c;
        continue;
      }
#pragma unroll
      for (int e = 0; e < kWidth; ++e) {
        run.values[e] =
            __float2half(fmaf(gemm.alpha, patch[row * kPitch + col + e], gemm.beta * __half2float(run.values[e])));
      }
      in_c = run;
    }
  }
  __syncwarp();  // and read before the next replaces it
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(T::kThreads, T::kBlocksPerSm) gemm_kernel(Gemm const gemm) {
  using WindowA = Window<T::kM, T::kK, T::kThreads, kAligned>;
  using WindowB = Window<T::kK, T::kN, T::kThreads, kAligned>;
  constexpr bool kAsync = kAligned && kHasAsyncCopies;
  constexpr int kStages = kAsync ? T::kAsyncStages : 2, kStageBytes = T::kStageBytes, kBytesOfA = 2 * T::kM * T::kK;
  constexpr int kSlices = T::kK / 16, kDown = T::kWarpM / 16, kAcross = T::kWarpN / 16;
  extern __shared__ __align__(128) float shared[];
  uint32_t const stages = uint32_t(__cvta_generic_to_shared(shared));

  // Tiles are walked in bands eight tall, so that the blocks in flight share their operands in L2.
  int const tiles_down = (gemm.m - 1) / T::kM + 1, tiles_across = (gemm.n - 1) / T::kN + 1;
  int const band = blockIdx.x / (8 * tiles_across), in_band = blockIdx.x % (8 * tiles_across);
  int const height = min(8, tiles_down - 8 * band);
  int const top = (8 * band + in_band % height) * T::kM, left = in_band / height * T::kN;
  unsigned const warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  unsigned const warp_top = warp / (T::kN / T::kWarpN) * T::kWarpM, warp_left = warp % (T::kN / T::kWarpN) * T::kWarpN;

  WindowA window_a(gemm.a, gemm.m, gemm.k, top, 0);
  WindowB window_b(gemm.b, gemm.k, gemm.n, 0, left);
  // One of `shares` even shares of the next step's chunks. The last share moves on to the step after.
  auto const request = [&](uint32_t stage, int share, int shares) {
    constexpr int kOwn = WindowA::kOwn + WindowB::kOwn;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      if (i * shares / kOwn != share) continue;
      if (i < WindowA::kOwn) window_a.request(i, stage);
      else window_b.request(i - WindowA::kOwn, stage + kBytesOfA);
    }
    if (share != shares - 1) return;
    end_copy_group();
    window_a.move(0, T::kK);
    window_b.move(T::kK, 0);
  };
  auto const land = [&](uint32_t stage) {
    window_a.land(stage);
    window_b.land(stage + kBytesOfA);
  };

  // Two slices of K, 16 deep, are in registers: one is multiplied while the next arrives.
  uint32_t a[2][kDown][4], b[2][kAcross][4];
  uint32_t from_a[kSlices], from_b[kAcross];
#pragma unroll
  for (int i = 0; i < kSlices; ++i) from_a[i] = WindowA::offset(warp_top + lane % 16, 2 * i + lane / 16);
#pragma unroll
  for (int j = 0; j < kAcross; ++j) from_b[j] = WindowB::offset(lane % 16, warp_left / 8 + 2 * j + lane / 16);
  auto const read = [&](uint32_t stage, int slice) {
#pragma unroll
    for (int i = 0; i < kDown; ++i) load_matrices<false>(stage + from_a[slice] + 32 * i * T::kK, a[slice % 2][i]);
#pragma unroll
    for (int j = 0; j < kAcross; ++j) {
      load_matrices<true>(stage + kBytesOfA + from_b[j] + 32 * slice * T::kN, b[slice % 2][j]);
    }
  };

#pragma unroll
  for (int stage = 0; stage < kStages - 1; ++stage) {
    request(stages + stage * kStageBytes, 0, 1);
    land(stages + stage * kStageBytes);
  }
  wait_for_copies<kStages - 2>();
  __syncthreads();  // every thread's part of the first step has landed
  read(stages, 0);

  float acc[kDown][2 * kAcross][4]{};
  uint32_t reading = stages, filling = stages + (kStages - 1) * kStageBytes;
  // Asynchronous copies are spread over a step. Those that come through registers need all of it to arrive.
  constexpr int kShares = kAsync ? kSlices : 1;
  request(filling, 0, kShares);
#pragma unroll 1
  for (int k_left = gemm.k; k_left > 0; k_left -= T::kK) {
#pragma unroll
    for (int slice = 0; slice < kSlices; ++slice) {
      if (slice == kSlices - 1) {
        land(filling);
        wait_for_copies<kStages - 2>();
        __syncthreads();  // the next step has landed, and this one's last slice is in registers
        filling = reading;
        reading = reading == stages + (kStages - 1) * kStageBytes ? stages : reading + kStageBytes;
      }
      read(reading, (slice + 1) % kSlices);
      if ((slice + 1) % kSlices < kShares) request(filling, (slice + 1) % kSlices, kShares);
#pragma unroll
      for (int n = 0; n < 2 * kAcross * kDown; ++n) {
        int const i = n / (2 * kAcross), j = i % 2 ? 2 * kAcross - 1 - n % (2 * kAcross) : n % (2 * kAcross);
        multiply(acc[i][j], a[slice % 2][i], b[slice % 2][j / 2] + j % 2 * 2);
      }
    }
  }
  end_copy_group();  // the last slice began one, and only ended groups are waited for
  wait_for_copies<0>();
  __syncthreads();  // no copy or read of a stage is left when the patches take their place

  float* const patch = shared + warp * 16 * (T::kWarpN + 8);
  static_assert(T::kThreads / 32 * 16 * (T::kWarpN + 8) * 4 <= 2 * T::kStageBytes, "the patches fit two stages");
#pragma unroll
  for (int i = 0; i < kDown; ++i) {
    store<T::kWarpN, kAligned>(gemm, acc[i], patch, int64_t(top) + warp_top + 16 * i, int64_t(left) + warp_left);
  }
}

// ---- The launch ----

template <class T> int64_t tiles(Gemm const& gemm) {
  return int64_t((gemm.m - 1) / T::kM + 1) * ((gemm.n - 1) / T::kN + 1);
}

// The outputs of the busiest SM.
template <class T> int64_t load(Gemm const& gemm, int sms) { return (tiles<T>(gemm) + sms - 1) / sms * T::kM * T::kN; }

template <class T, bool kAligned> void launch(Gemm const& gemm, cudaStream_t stream) {
  // What matters is the chip that the code was compiled for, which may be older than the one that runs it.
  cudaFuncAttributes compiled;
  if (cudaFuncGetAttributes(&compiled, gemm_kernel<T, kAligned>) != cudaSuccess) return;
  int const bytes = (kAligned && compiled.ptxVersion >= 80 ? T::kAsyncStages : 2) * T::kStageBytes;
  if (cudaFuncSetAttribute(gemm_kernel<T, kAligned>, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes) != cudaSuccess)
    return;
  gemm_kernel<T, kAligned><<<unsigned(tiles<T>(gemm)), T::kThreads, bytes, stream>>>(gemm);
}

void run(Gemm gemm, cudaStream_t stream) {
  if (gemm.m <= 0 || gemm.n <= 0) return;
  if (gemm.k <= 0 || gemm.alpha == 0) gemm.k = 0, gemm.alpha = 0;
  int device, sms;
  if (cudaGetDevice(&device) != cudaSuccess) return;
  if (cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, device) != cudaSuccess) return;

  // A larger tile is faster for each output, by about these weights, but may leave SMs idle.
  if ((uintptr_t(gemm.a) | uintptr_t(gemm.b) | uintptr_t(gemm.c)) % 16 || (gemm.n | gemm.k) % 8) {
    if (3 * load<LargeOdd>(gemm, sms) < 4 * load<SmallOdd>(gemm, sms)) return launch<LargeOdd, false>(gemm, stream);
    return launch<SmallOdd, false>(gemm, stream);
  }
  int64_t const large = 4 * load<Large>(gemm, sms), medium = 5 * load<Medium>(gemm, sms),
                small = 6 * load<Small>(gemm, sms);
  if (large <= medium && large <= small) return launch<Large, true>(gemm, stream);
  if (medium <= small) return launch<Medium, true>(gemm, stream);
  launch<Small, true>(gemm, stream);
}

}  // namespace

extern "C" void solve(const half* A, const half* B, half* C, int M, int N, int K, float alpha, float beta) {
  run({A, B, C, M, N, K, alpha, beta}, nullptr);
}
