"""What `layout --kernel` shows, against the C++ types in the kernels' own sources."""

import json
import os
import re

import numpy as np
import pytest

from cutgen import cute
from cutgen.core.files import sealed_json
from cutgen.cute.kernels import layouts_of
from cutgen.families.gemm import GEMM
from cutgen.families.gemm.kernels.sm90 import wgmma
from tests import catalog
from tests.examples import examples
from tests.host_cute import run_on_host

# In the first, the barriers end exactly where the epilogue's buffers may start.
MORE = {
    "builder_tight": "--mainloop builder --tile 64x16x64 --cluster 1x1 --stages 11",
    "blackwell_transposed": "--arch sm_100a --mainloop builder --dtype tf32 --layout crc --tile 128x64x32",
    "simt_plain": "--dtype fp32 --layout ccc --tile 48x96x8 --warp-tile 48x32x8 --stages 2",
    "simt_gated": "--dtype fp32 --activation swiglu --tile 64x256x16 --warp-tile 32x128x16",
}
KERNELS = catalog.VALID | MORE


def kernels(kind, *few):
    """Each builder kernel takes seconds, so only a few are tried, unless CUTGEN_ALL_KERNELS is set."""
    every = not few or os.environ.get("CUTGEN_ALL_KERNELS")
    return [name for name in KERNELS if name.startswith(f"{kind}_") and (every or name.partition("_")[2] in few)]


BUILDER, BLACKWELL = kernels("builder", "ccr", "rcc", "ccc", "tight"), kernels("blackwell", "transposed", "half_pair_c")
QUANTISED = "stored", "blocks", "int8_sums", "stages", "decode_blocks"
CUTE, MMA, SIMT = [*(f"cute_{name}" for name in (*catalog.CUTE, *QUANTISED))], kernels("mma"), kernels("simt")

# Device functions are compiled as host functions. Only those that do arithmetic are called.
FLAGS = ["-fpermissive", "-fno-access-control", "-ffunction-sections", "-Wl,--gc-sections"]
PROLOGUE = r"""
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include <cstdio>
#include <cuda_runtime.h>
#include <cutgen/core/types.hpp>
#define CUTGEN_DEVICE inline
#define CUTLASS_SM90_COLLECTIVE_BUILDER_SUPPORTED
namespace cute { void prefetch_tma_descriptor(void const*); }
namespace cutlass::arch { int SmId(); }
uint3 threadIdx, blockIdx, blockDim;
dim3 gridDim;
template <class T> T __shfl_sync(unsigned, T value, int) { return value; }
template <class T> T __shfl_xor_sync(unsigned, T, int);
int __float_as_int(float), __float2int_rn(float), __reduce_max_sync(unsigned, int), atomicMax(int*, int);
unsigned __float_as_uint(float);
float __uint_as_float(unsigned);
void __syncwarp();
void __syncthreads();
"""

SHOW_BUILDER = r"""
template <class T> void line(char const* name, T const& value) { printf("%s ", name), cute::print(value), puts(""); }
template <class Gemm> auto const& storage() {
  alignas(1024) static char bytes[Gemm::SharedStorageSize];
  return *reinterpret_cast<typename Gemm::SharedStorage*>(bytes);
}
template <class Gemm> int at(void const* member) { return (char const*)member - (char const*)&storage<Gemm>(); }
template <class Gemm> void show_mainloop(void const* last_barrier) {
  auto const& tensors = storage<Gemm>().tensors;
  int const end = at<Gemm>(last_barrier) + 16;
  line("sizes", cute::make_tuple(int(Gemm::SharedStorageSize), int(Gemm::MaxThreadsPerBlock), end));
  line("offsets", cute::make_tuple(at<Gemm>(&tensors.mainloop.smem_A), at<Gemm>(&tensors.mainloop.smem_B),
                                   at<Gemm>(&tensors.epilogue.collective.smem_C),
                                   at<Gemm>(&tensors.epilogue.collective.smem_D), at<Gemm>(&tensors.epilogue.thread)));
  line("first", typename Gemm::CollectiveMainloop::SmemLayoutA{});
  line("second", typename Gemm::CollectiveMainloop::SmemLayoutB{});
}
template <class Gemm> void show_blackwell() {
  show_mainloop<Gemm>(&storage<Gemm>().tmem_base_ptr);
  using Warp = typename Gemm::WarpCategory;
  line("warps", cute::make_tuple(int(Warp::MMA), int(Warp::Sched), int(Warp::MainloopLoad), int(Warp::EpilogueLoad),
                                 int(Warp::Epilogue)));
}
template <class Gemm> void show_builder() {
  using namespace cute;
  using Mainloop = typename Gemm::CollectiveMainloop;
  using Epilogue = typename Gemm::CollectiveEpilogue;
  show_mainloop<Gemm>(&storage<Gemm>().scheduler);
  line("source", typename Epilogue::SmemLayoutC{});
  line("out", typename Epilogue::SmemLayoutD{});
  line("acc", decltype(typename Mainloop::TiledMma{}.thrfrg_C(make_layout(take<0, 2>(typename Gemm::TileShape{})))){});
}
"""

SHOW_CUTE = r"""
template <class Tile> void boxes(char const* name) {
  typename Tile::Maps maps{};
  printf("%s [", name);
  for (int share = 0; share < Tile::kMulticast; ++share) {
    cutgen::sm90::Source<Tile> const source{maps, {}, 0, 0, {}, share};
    source.for_each_box(source.boxes(false), 0, [&](auto map, int offset, int inner, int outer) {
      int const row = (map - maps.half) * Tile::kHalfRows + (Tile::kKMajor ? outer : inner);
      printf("(%d,%d,%d,%d,%d),", offset, row, Tile::kKMajor ? inner : outer, Tile::kBoxRows, Tile::kBoxDepth);
    });
  }
  puts("]");
}
template <class Block, class Kernel, class Instruction, class X, class Y> void show_block() {
  using namespace cute;
  line("sizes", make_tuple(Kernel::kSmemBytes, Kernel::kThreads, Kernel::kBarrierOffset, Block::Mainloop::kStageBytes,
                           X::kBytes, Block::kGroupRows, int(X::kKMajor), int(Y::kKMajor)));
  line("atom", typename MMA_Traits<Instruction>::CLayout{});
  boxes<X>("first"), boxes<Y>("second");
}
template <class Kernel, class Instruction> void showPersistent() {
  using Block = cutgen::gemm::PersistentBlock<Kernel, Instruction>;
  show_block<Block, Kernel, Instruction, typename Kernel::TileA, typename Kernel::TileB>();
  line("results", cute::make_tuple(Kernel::kStoreOffset, Kernel::kWarpStoreBytes, Kernel::kChunkCols));
}
template <class Kernel, class Instruction> void showSplit() {
  using Block = cutgen::gemm::SplitBlock<Kernel, Instruction>;
  show_block<Block, Kernel, Instruction, typename Kernel::Weights, typename Kernel::Tokens>();
  line("results", Kernel::kAccPitch);
}
"""

SHOW_MMA = r"""
template <class Tile> void offsets(char const* name) {
  printf("%s [", name);
  for (int k = 0; k < Tile::kDepth; ++k) {
    for (int row = 0; row < Tile::kRows; ++row) {
      printf("%d,", Tile::kKMajor ? Tile::offset(row, k * Tile::kSize) : Tile::offset(k, row * Tile::kSize));
    }
  }
  puts("]");
}
template <class Kernel> void show_mma() {
  printf("sizes (%d,%d,%d,%d,%d,%d)\n", Kernel::kSmemBytes, Kernel::kThreads, Kernel::kStageBytes,
         Kernel::TileA::kBytes, Kernel::TileB::kBytes, Kernel::kPatchPitch);
  offsets<typename Kernel::TileA>("A"), offsets<typename Kernel::TileB>("B");
}
template <class Kernel> void show_simt() {
  printf("sizes (%d,%d,%d,%d,%d,%d)\n", Kernel::kSmemBytes, Kernel::kThreads, Kernel::kStageFloats, Kernel::kPitchA,
         Kernel::kPitchB, Kernel::kPatchPitch);
}
"""


def call_for(name, text):
    if name in BUILDER + BLACKWELL:
        return f"show_{name.partition('_')[0]}<{name}::Gemm>();"
    if name not in CUTE:
        return f"show_{name.partition('_')[0]}<{name}::Kernel>();"
    kind = re.search(r"cutgen::gemm::(\w+)Block<", text)[1]
    widest = re.findall(r"gmma::MMA_\w+(?:<[^>]*>)?", text)[-1]
    return f"show{kind}<{name}::Kernel, {widest}>();"


@pytest.fixture(scope="module")
def printed(toolchain, tmp_path_factory):
    """Each kernel's source, up to its entry point, goes in a namespace of its own in one program."""
    texts = {name: GEMM.source(catalog.recipe(KERNELS[name])).text for name in BUILDER + BLACKWELL + CUTE + MMA + SIMT}
    includes = [
        line for text in texts.values() for line in re.findall(r"#include <cutgen/(?:gemm/|formats/|epilogue/).*", text)
    ]
    body = re.compile(r"^namespace {(.*?)^}  // namespace", re.DOTALL | re.MULTILINE)
    types = [f"namespace {name} {{{body.search(text)[1]}}}" for name, text in texts.items()]
    calls = [f'puts("kernel {name}"); {call_for(name, text)}' for name, text in texts.items()]
    program = [
        PROLOGUE,
        *(line for line in dict.fromkeys(includes) if not re.search(r"(mma|fma)\.cuh", line)),
        "namespace gmma = cute::SM90::GMMA;",
        *types,
        SHOW_BUILDER + SHOW_CUTE + SHOW_MMA,
        "int main() {",
        *calls,
        "}",
    ]
    found = {}
    folder = tmp_path_factory.mktemp("kernels")
    for line in run_on_host(toolchain, folder, "\n".join(program), *FLAGS):
        key, _, value = line.partition(" ")
        current = found.setdefault(value, {}) if key == "kernel" else found[next(reversed(found))]
        current[key] = value
    return found


def numbers(text):
    return [int(number) for number in re.findall(r"\d+", text)]


def described(name):
    recipe = catalog.recipe(KERNELS[name])
    found = layouts_of(recipe)
    return recipe, found, [found.buffer(operand) for operand in ("BA" if recipe.config.swap else "AB")]


@pytest.mark.parametrize("name", BUILDER)
def test_builder_kernels(printed, name):
    real, (recipe, found, (first, second)) = printed[name], described(name)
    total, threads, barriers = numbers(real["sizes"])
    assert (found.smem_bytes, found.threads, found.buffer("barriers").bytes) == (total, threads, barriers)
    offsets = dict(zip(("first", "second", "source", "out", "vectors"), numbers(real["offsets"]), strict=True))
    shown = {"first": first, "second": second}
    shown |= {"source" if each.name.startswith("input") else each.name: each for each in found.buffers}
    for key in offsets.keys() & shown.keys():
        assert shown[key].offset == offsets[key], key
        assert key == "vectors" or shown[key].layout == cute.evaluate(real[key]), key
    if any(item.shape == "mn" for item in recipe.spec.inputs) and "source" not in shown:
        assert offsets["source"] == offsets["out"]
    assert np.array_equal(found.accumulators.layout.indices(), cute.evaluate(real["acc"]).indices())


@pytest.mark.parametrize("name", CUTE)
def test_cute_kernels(printed, name):
    real, (recipe, found, operands) = printed[name], described(name)
    total, threads, barriers, stage, second_offset, group_rows, *k_majors = numbers(real["sizes"])
    assert (found.smem_bytes, found.threads, found.stage_bytes) == (total, threads, stage)
    assert found.buffer("barriers").offset == barriers

    # TMA writes a box as lines of 128 bytes, and swizzles their addresses.
    for buffer, key, start, k_major in zip(operands, ("first", "second"), (0, second_offset), k_majors, strict=True):
        size, layout = buffer.element.bits // 8, buffer.layout
        expected = np.full(layout.indices().shape[:2], -1)
        for offset, row, k, rows, depth in np.reshape(numbers(real[key]), (-1, 5)):
            lines = np.arange(rows * depth).reshape((rows, depth), order="C" if k_major else "F")
            expected[row : row + rows, k : k + depth] = start + offset + size * lines
        expected = cute.Swizzle(3, 4, 3)(expected[:, :, None] + stage * np.arange(found.stages))
        assert np.array_equal(buffer.offset + size * layout.indices(), expected)
        assert buffer.address(5, 9, 1) == expected[5, 9, 1]

    if wgmma.is_split(recipe.config):
        assert found.buffer("partial sums").layout.stride == (*numbers(real["results"]), 1)
    else:
        out = found.buffer("out")
        of_a_warp = (out.address(0, 0, 0, 1) - out.offset) // (4 if recipe.config.swap else 1)
        assert [out.offset, of_a_warp, out.layout[1].size] == numbers(real["results"])

    # A warpgroup has `group_rows` rows in a run, as blocks of 64. Side by side, it has half of the columns.
    m, n, _ = recipe.config.tile
    cols, rows = np.divmod(cute.evaluate(real["atom"]).indices(), 64)
    group_cols, width = n // wgmma.column_groups(recipe.spec, recipe.config), cols.max() + 1
    half = m // (recipe.spec.halves if recipe.config.swap and not wgmma.is_split(recipe.config) else 1)
    tops = [top + start for top in range(0, group_rows, 64) for start in range(0, m, half)]  # of gate, and then of up
    corners = [top + m * left for top in tops for left in range(0, group_cols, width)]
    expected = [
        [first + m * (start + cols) + rows + corner for corner in corners]
        for first in range(0, half, group_rows)
        for start in range(0, n, group_cols)
    ]
    assert np.array_equal(found.accumulators.layout.indices(), np.block(expected))


@pytest.mark.parametrize("name", BLACKWELL)
def test_blackwell_kernels(printed, name):
    real, (_, found, operands) = printed[name], described(name)
    assert [found.smem_bytes, found.threads, found.buffer("barriers").bytes] == numbers(real["sizes"])
    assert [buffer.offset for buffer in (*operands, found.buffer("epilogue"))] == numbers(real["offsets"])[:3]
    assert [role.first // 32 for role in found.roles] == numbers(real["warps"])
    for buffer, key in zip(operands, ("first", "second"), strict=True):
        # CUTLASS's modes are ((rows, K of an instruction), 1, instructions, stage), which is the same order.
        assert np.array_equal(*(each.indices().ravel("F") for each in (buffer.layout, cute.evaluate(real[key]))))


@pytest.mark.parametrize("name", MMA)
def test_mma_kernels(printed, name):
    real, (recipe, found, (a, b)) = printed[name], described(name)
    total, threads, stage, a_bytes, b_bytes, pitch = numbers(real["sizes"])
    assert (found.smem_bytes, found.threads, found.stage_bytes) == (total, threads, stage)
    assert found.buffer("patches").layout.stride[0] == pitch
    for buffer, starts in ((a, [0]), (b, range(a_bytes, stage, b_bytes))):
        tile = np.reshape(numbers(real[buffer.name]), (-1, recipe.config.tile[2]), order="F")
        expected = np.concatenate([tile + start for start in starts])[:, :, None] + stage * np.arange(found.stages)
        assert np.array_equal(buffer.offset + buffer.element.bits // 8 * buffer.layout.indices(), expected)
        assert buffer.address(5, 7, 1) == expected[5, 7, 1]


@pytest.mark.parametrize("name", SIMT)
def test_simt_kernels(printed, name):
    (total, threads, stage, *pitches), (recipe, found, (a, b)) = numbers(printed[name]["sizes"]), described(name)
    assert (found.smem_bytes, found.threads, found.stage_bytes) == (total, threads, 4 * stage)
    assert [a.layout.stride[1], b.layout.stride[1], found.buffer("patches").layout.stride[0]] == pitches
    assert b.offset == 4 * recipe.config.tile[2] * pitches[0]
    held = found.accumulators
    assert np.array_equal(np.sort(held.layout.indices(), axis=None), np.arange(np.prod(held.shape)))
    assert [held.elements(lane)[0] for lane in (1, 2, 16)] == [(4, 0), (0, 4), (8, 0)]
    assert "the warp of each 16" in cute.draw(found).text()


def test_a_built_folder(built, cli):
    folder = built("cute_decode").save("decode")
    status, shown = cli("layout", "--kernel", folder, "--thread", 5, "--svg", "kernel.svg", "--json")
    assert (status, shown["smem_bytes"]) == (0, built("cute_decode").artifact.report.smem_bytes)
    assert shown["accumulators"]["elements"][:3] == [[1, 2], [1, 3], [9, 2]]
    assert "Sw<3,4,3> o smem_ptr[16b](unset) o (64,(64,2)," in cli("layout", "--kernel", folder)[1]

    manifest = folder / "manifest.json"
    document = json.loads(manifest.read_text())
    manifest.write_bytes(sealed_json(document | {"report": document["report"] | {"smem_bytes": 1024}}))
    status, text = cli("layout", "--kernel", folder)
    assert status == 2
    assert "compiled with smem_bytes 1,024" in text


def test_the_manuals_example_is_current(built, cli):
    built("cute_default").save("large")
    [(args, pattern)] = [example for example in examples() if "--kernel" in example[0]]
    assert re.match(pattern, cli(*args)[1])
