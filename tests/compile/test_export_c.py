"""The C library: its files, its symbols, and its calls on a stand-in driver."""

import ctypes.util
import json
import re
import shlex
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import cutgen
from cutgen import export
from cutgen.jit.render import INCLUDE
from cutgen.jit.toolchain import toolkit_root
from cutgen.store import runs
from tests.exports import build_example, named, sh, write_tuned
from tests.simulation import VERIFICATION

SMALL = "--mainloop cute --swap on --tile 64x16x128 --constant-b"
LARGE = "--mainloop cute --tile 128x256x64 --cluster 2x1 --constant-b"
STRICT = ("-Wall", "-Wextra", "-Werror", "-pedantic")

no_driver = pytest.mark.skipif(bool(ctypes.util.find_library("cuda")), reason="needs a machine with no NVIDIA driver")


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"needs {program}")


@pytest.fixture(scope="module")
def tuned(built, tmp_path_factory):
    small, large = built(SMALL), built(LARGE)
    rows = {1: small.with_options(split_k=4), 17: small.with_options(split_k=2, pdl=False), 33: large}
    return write_tuned(tmp_path_factory.mktemp("tuned"), {"up": (1024, 4096, rows), "*/ 3rd\n": (64, 64, {1: large})})


@pytest.fixture(scope="module")
def net(tuned, tmp_path_factory):
    """Moved after the export, into a path with a space."""
    root = tmp_path_factory.mktemp("net")
    return export.to_c(tuned, "net", root / "first").folder.rename(root / "the library")


@pytest.fixture(scope="module")
def caller(net, recording_driver, tmp_path_factory):
    def build(*flags):
        program, driver = tmp_path_factory.mktemp("caller") / "caller", recording_driver / "libcuda.so.1"
        source = Path(__file__).with_name("caller.cpp")
        sh(
            "g++",
            f"-I{net}/include",
            "-fPIC",  # so that it shares the driver's counters, and does not copy them
            source,
            *flags,
            driver,
            f"-Wl,-rpath,{recording_driver}",
            "-pthread",
            "-o",
            program,
            cwd=net / "src",
        )
        return program

    return build


@pytest.fixture(scope="module")
def linked(caller, net):
    return caller("-std=c++14", *STRICT, net / "lib/libnet.a", "-ldl")


def test_each_m_gets_its_rows_kernel_and_launch(linked, built):
    small, large = (built(flags).artifact.report.smem_bytes for flags in (SMALL, LARGE))
    first, second = f"blocks=64 smem={small} cluster=4 pdl=1", f"blocks=64 smem={small} cluster=2 pdl=0"
    third = f"blocks={{}} smem={large} cluster=2 pdl=1".format
    expected = [first, first, first, second, second, third(8), third(132), third(8)]
    assert sh(linked, "dispatch").splitlines() == [f"cutgen_main cubin gpu=0 {launch}" for launch in expected]


def test_kernels_load_once_for_each_context_and_inside_a_capture(linked):
    assert sh(linked, "loading", FAKE_QUIET=1) == ""


def test_a_call_runs_on_its_streams_gpu_or_is_refused(linked):
    assert re.findall(r"gpu=(\d)", sh(linked, "devices", FAKE_CHIPS="90,90,86")) == ["1", "0", "1"]


def test_bad_arguments_get_a_status_and_print_nothing(linked):
    assert sh(linked, "refusals") == ""


def test_the_workspace_is_the_callers(linked):
    steps = [line.split()[0] for line in sh(linked, "workspace").splitlines()]
    assert steps == ["cutgen_copy", "cutgen_main"] * 2 + ["clear", "clear", "cutgen_main"]


def test_one_workspace_size_covers_fewer_tokens_that_need_more(built, recording_driver, tmp_path):
    splitting = built("mma_default").with_options(split_k=4)
    tuned = write_tuned(
        tmp_path / "tuned", {"up": (1024, 4096, {1: splitting, 100: built("mma_default").with_options(split_k=1)})}
    )
    export.to_c(tuned, "net", tmp_path / "net", verify=False)
    (tmp_path / "net/example/main.c").write_text("""#include <stdio.h>
#include "net.h"
int main(void) {
  net_up_args many = net_up_packed(300), few = net_up_packed(99);
  size_t bytes[3];
  net_up_workspace_size(&many, bytes, NULL);
  net_up_workspace_size(&few, bytes + 1, NULL);
  net_up_workspace_size_up_to(&many, bytes + 2, NULL);
  return printf("%zu %zu %zu", bytes[0], bytes[1], bytes[2]) < 0;
}""")
    many, few, most = map(int, sh(build_example(tmp_path / "net"), LD_LIBRARY_PATH=recording_driver).split()[-3:])
    assert many < few == most


@pytest.mark.parametrize("sanitizer", ["thread", "address,undefined"])
def test_threads_share_the_library(caller, sanitizer):
    program = caller("-std=c++17", "-O1", f"-fsanitize={sanitizer}", "-Iinclude", "net.cpp", "-ldl")
    # ThreadSanitizer cannot start under the widest address randomisation.
    run = ["setarch", "-R"] * (sanitizer == "thread" and shutil.which("setarch") is not None)
    assert sh(*run, program, "threads", FAKE_CHIPS="90,90", FAKE_QUIET=1, ASAN_OPTIONS="detect_leaks=0") == ""


def test_the_runtimes_idea_of_the_driver_is_cuda_hs(toolchain, tmp_path):
    pairs = {
        "kNoDevice": "CUDA_ERROR_NO_DEVICE",
        "kSmCount": "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT",
        "kMajor": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
        "kMinor": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
        "kReadsPageableMemory": "CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS",
        "kMemoryType": "CU_POINTER_ATTRIBUTE_MEMORY_TYPE",
        "kIsManaged": "CU_POINTER_ATTRIBUTE_IS_MANAGED",
        "kOrdinal": "CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL",
        "kDeviceMemory": "CU_MEMORYTYPE_DEVICE",
        "kSmemLimit": "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN",
        "kStaticSmem": "CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES",
        "kMaxDynamicSmem": "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES",
        "kClusterDimension": "CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION",
        "kDependentLaunch": "CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION",
        "kRelaxedCapture": "CU_STREAM_CAPTURE_MODE_RELAXED",
        "sizeof(LaunchAttribute)": "sizeof(CUlaunchAttribute)",
        "offsetof(LaunchAttribute, value)": "offsetof(CUlaunchAttribute, value)",
        "sizeof(LaunchConfig)": "sizeof(CUlaunchConfig)",
        "offsetof(LaunchConfig, stream)": "offsetof(CUlaunchConfig, hStream)",
        "offsetof(LaunchConfig, attribute_count)": "offsetof(CUlaunchConfig, numAttrs)",
    }
    lines = ["#include <cutgen/runtime/driver.hpp>", "#include <cuda.h>", "using namespace cutgen::runtime;"]
    (tmp_path / "same.cpp").write_text("\n".join(lines + [f"static_assert({a} == {b});" for a, b in pairs.items()]))
    cuda = toolkit_root(toolchain.nvcc) / "include"
    assert sh("g++", "-std=c++17", "-fsyntax-only", f"-I{INCLUDE}", f"-I{cuda}", tmp_path / "same.cpp") == ""


@pytest.mark.parametrize("language", [("c", "-std=c99"), ("c++", "-std=c++14")])
def test_the_header_stands_alone(net, language):
    assert sh("g++", "-x", *language, *STRICT, "-fsyntax-only", net / "include/net.h") == ""


def test_only_its_own_symbols_are_visible_and_it_needs_only_libc(net):
    calls = [
        f"net_{name}{end}"
        for name in ("up", "layer_3rd")
        for end in ("", "_packed", "_workspace_size", "_workspace_size_up_to")
    ]
    for flag, library in (("-D", "libnet.so"), ("-g", "libnet.a")):
        symbols = re.findall(r"^\w+ \w (\S+)$", sh("nm", flag, "--defined-only", net / "lib" / library), re.MULTILINE)
        assert sorted(symbols) == sorted(["net_init", "net_last_error", *calls])
    needed = re.findall(r"NEEDED.*\[(\w+)", sh("readelf", "-d", net / "lib/libnet.so"))
    assert set(needed) <= {"libc", "ld", "libdl", "libpthread"}


def test_two_libraries_share_a_program_and_keep_their_own_planners(built, recording_driver, tmp_path):
    calls, smem = "", []
    for name, flags in (("one", SMALL), ("two", LARGE)):
        export.to_c(built(flags), name, tmp_path / name, verify=False)
        smem.append(str(built(flags).artifact.report.smem_bytes))
        calls += f"""{{ {name}_run_args args = {name}_run_packed(16, 64, 64);
            args.a.data = gpu, args.b.data = gpu + 99984, args.out.data = gpu + 999984;
            if ({name}_run(&args, 0, 0, 0)) return 1; }}"""
    includes = '#include "one/include/one.h"\n#include "two/include/two.h"\n'
    (tmp_path / "both.c").write_text(f"{includes}int main(void) {{ char* gpu = (char*)(1L << 56); {calls} }}")
    for suffix in ("a", "so"):
        libraries = [tmp_path / name / f"lib/lib{name}.{suffix}" for name in ("one", "two")]
        sh("gcc", tmp_path / "both.c", *libraries, "-ldl", "-lpthread", "-o", tmp_path / "both")
        path = f"{recording_driver}:{tmp_path}/one/lib:{tmp_path}/two/lib"
        assert re.findall(r"smem=(\d+)", sh(tmp_path / "both", LD_LIBRARY_PATH=path)) == smem


@pytest.fixture(scope="module")
def example(net, tmp_path_factory):
    program = tmp_path_factory.mktemp("example") / "main"
    sh(
        "gcc",
        "-std=c99",
        *STRICT,
        "-Iinclude",
        "example/main.c",
        "lib/libnet.a",
        "-ldl",
        "-lpthread",
        "-o",
        program,
        cwd=net,
    )
    return program


@pytest.mark.parametrize(
    ("machine", "status", "message"),
    [
        ({"FAKE_CHIPS": ""}, 3, "sees no GPU"),
        ({"FAKE_DRIVER": 12020}, 3, "supports CUDA 12.2"),
        ({"FAKE_CHIPS": "80"}, 4, "has kernels for sm_90a, and GPU 0 is Fake 80 (sm_80)"),
    ],
)
def test_a_machine_that_cannot_run_it_gets_a_message(example, recording_driver, machine, status, message):
    assert message in sh(example, status=status, LD_LIBRARY_PATH=recording_driver, **machine)


@no_driver
def test_no_driver_is_a_status(example):
    assert "no NVIDIA driver was found" in sh(example, status=3)


@needs("pkg-config")
def test_pkg_config_finds_it(net, tmp_path):
    flags = shlex.split(sh("pkg-config", "--cflags", "--libs", "net", PKG_CONFIG_PATH=net / "lib/pkgconfig"))
    assert sh("gcc", net / "example/main.c", *flags, "-ldl", "-o", tmp_path / "main") == ""


def test_its_sources_build_it_again(net, tmp_path):
    copy = shutil.copytree(net, tmp_path / "copy")
    for library in copy.glob("lib/libnet.*"):
        library.unlink()
    for command in re.findall(r"^//   (.+)$", (copy / "src/net.cpp").read_text(), re.MULTILINE):
        sh(*shlex.split(command), cwd=copy / "src")
    assert (copy / "lib/libnet.so").read_bytes() == (net / "lib/libnet.so").read_bytes()
    assert {cutgen.load(folder).config.swap for folder in (copy / "src/kernels").iterdir()} == {False, True}


def test_every_kind_of_input_and_a_builder_kernel_export(built, recording_driver, tmp_path):
    kernels = [named(built("cute_every_input"), "int"), named(built("builder_default"), "init")]
    assert export.to_c(kernels, "Mixed", tmp_path, verify=False).operations == ["int", "init_2"]
    (tmp_path / "main.c").write_text(
        """#include "include/Mixed.h"
        int main(void) {
          Mixed_int_args every = Mixed_int_packed(8, 64, 32);
          Mixed_init_2_args plain = Mixed_init_2_packed(8, 64, 32);
          char* gpu = (char*)(1L << 56);
          plain.a.data = gpu, plain.b.data = gpu + 99984, plain.out.data = gpu + 999984;
          return every.in_row.row_stride != 1 || every.in_row.col_stride || every.in_bias.col_stride != 1 ||
                 every.in_c.row_stride != 64 || every.in_alpha.value != 1 || Mixed_init_2(&plain, 0, 0, 0);
        }"""
    )
    sh("gcc", "main.c", "lib/libMixed.a", "-ldl", "-lpthread", "-o", "main", cwd=tmp_path)
    assert sh(tmp_path / "main", LD_LIBRARY_PATH=recording_driver).startswith("cutgen_main cubin")


def test_each_gpu_gets_the_newest_code_that_it_can_run(built, recording_driver, tmp_path):
    flags = {"sm_80": "--arch sm_80 --tile 64x64x32 --stages 3", "sm_86": "--arch sm_86 --tile 64x64x32 --stages 4"}
    kernels = {arch: built(f"{own} --constant-b").with_options(split_k=1) for arch, own in flags.items()}
    kernels["sm_90a"] = built(LARGE)
    assert export.to_c(list(kernels.values()), "net", tmp_path, verify=False).operations == ["run"]
    (tmp_path / "main.c").write_text(
        """#include "include/net.h"
        int main(void) {
          net_run_args args = net_run_packed(8, 64, 32);
          char* gpu = (char*)(1L << 56);
          args.a.data = gpu, args.b.data = gpu + 99984, args.out.data = gpu + 999984;
          return net_run(&args, 0, 0, 0);
        }"""
    )
    sh("gcc", "main.c", "lib/libnet.a", "-ldl", "-lpthread", "-o", "main", cwd=tmp_path)
    runs_as = {80: "sm_80 cubin", 86: "sm_86 cubin", 87: "sm_86 ptx", 89: "sm_86 cubin", 90: "sm_90a cubin"}
    for chip, (arch, code) in ((chip, text.split()) for chip, text in (runs_as | {120: "sm_86 ptx"}).items()):
        printed = sh(tmp_path / "main", LD_LIBRARY_PATH=recording_driver, FAKE_CHIPS=chip)
        assert re.search(rf"{code} .* smem={kernels[arch].artifact.report.smem_bytes} ", printed), chip
    assert sh(tmp_path / "main", status=4, LD_LIBRARY_PATH=recording_driver, FAKE_CHIPS=75) == ""


def evidence(folder):
    return json.loads(Path(folder, "evidence.json").read_text())


def test_evidence_of_a_tune(net, built):
    found = evidence(net)
    assert (found["verified"], found["timed"], list(found["not_tuned"])) == (True, False, ["experts"])
    assert found["summary"] == ["sm_90a: 2 kernels; all verified on Pretend; nothing was timed."]
    rows = found["operations"]["up"]["chips"]["sm_90a"]["rows"]
    assert [(row["first_m"], row["launch"]["split_k"]) for row in rows] == [(1, 4), (17, 2), (33, None)]
    assert found["kernels"][rows[0]["kernel"]]["toolchain"] == built(SMALL).artifact.toolchain


def test_evidence_belongs_to_the_code_and_launch_that_ran(cli, built):
    def exported(*flags):
        status, result = cli("export", "k", "--no-run", "-o", "out", "--json", *flags)
        return status, result.get("verified"), result.get("summary", [result.get("error")])[0]

    kernel = cutgen.load(built(SMALL).save("k"))
    assert exported()[:2] == (0, False)
    assert "Nothing was verified or timed" in evidence("out")["summary"][0]
    runs.record(kernel.artifact, kernel.problem, "verification", VERIFICATION)
    runs.record(kernel.artifact, kernel.problem, "profile", {"card": "Pretend", "seconds": 1e-5})
    assert exported() == (0, True, "sm_90a: 1 kernel; all verified on Pretend; 1 size timed on Pretend.")
    assert exported("--split-k", "2")[:2] == (0, False)
    other = kernel.with_options(split_k=2)
    runs.record(other.artifact, other.problem, "verification", {"error": "planted."}, passed=False)
    assert exported()[0] == 1
    assert "planted" in exported()[2]
    built(LARGE).save("k")
    assert exported()[:2] == (0, False)


def test_a_kernel_rebuilt_inside_a_tuned_folder_is_not_called_verified(tuned, built, tmp_path):
    artifact = built(LARGE).artifact
    copy = shutil.copytree(tuned, tmp_path / "tuned")
    replace(artifact, toolchain={**artifact.toolchain, "id": "other"}).save(copy / "kernels" / artifact.name)
    assert "2 kernels; 1 verified" in export.to_c(copy, "net", tmp_path / "out", verify=False).evidence["summary"][0]


def test_a_second_export_replaces_only_its_own_unedited_files(cli, built):
    built(SMALL).save("small"), built(LARGE).save("large")
    again = ("export", "--name", "net", "-o", "out", "--no-run")
    assert cli(*again, "small")[0] == 0
    Path("out/notes.txt").write_text("mine")
    assert cli(*again, "large")[0] == 0
    assert [path.name for path in Path("out/src/kernels").iterdir()] == [built(LARGE).artifact.name]
    Path("out/example/main.c").write_text("edited")
    before = {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    for flags, complaint in ((["small"], "main.c was edited"), (["large", "--to", "torch"], "holds another export")):
        status, text = cli(*again, *flags)
        assert (status, complaint in text) == (2, True), text
    assert before == {path: path.read_bytes() for path in Path("out").rglob("*") if path.is_file()}
    assert before[Path("out/notes.txt")] == b"mine"


def test_options_are_built_and_exported(cli):
    status, result = cli("export", *shlex.split(SMALL), "--name", "decode", "--no-run", "--json")
    assert (status, result["dir"], result["operations"]) == (0, "generated/decode-c", ["run"])
    assert "decode_run_packed(int64_t m, int64_t n, int64_t k)" in Path(result["dir"], "include/decode.h").read_text()


def test_layers_that_cannot_be_one_operation_are_refused(cli, tuned, built, tmp_path):
    other = write_tuned(tmp_path / "other", {"up": (8, 8, {1: built(SMALL)})})
    for arguments, complaint in (
        ([tuned, shutil.copytree(tuned, tmp_path / "copy")], "given twice for sm_90a"),
        ([tuned, other], "they differ"),
        ([tuned, "--split-k", "2"], "Drop --split-k"),
    ):
        status, text = cli("export", *arguments)
        assert (status, complaint in text) == (2, True), text
