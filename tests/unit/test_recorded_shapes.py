"""Plans from a CUTLASS profiler's report, and from the files of PyTorch's TunableOp."""

import json
from pathlib import Path

import pytest

import cutgen
from cutgen import models
from cutgen.export import untuned

KERNEL = {
    "Problem": 1,
    "Provider": "CUTLASS",
    "OperationKind": "gemm",
    "Operation": "cutlass_gemm",
    "Disposition": "passed",
    "Status": "success",
    "gemm_kind": "universal",
    "m": 48,
    "n": 1024,
    "k": 512,
    "A": "f16:row",
    "B": "f16:column",
    "C": "f16:row",
    "D": "f16:row",
    "alpha": 1,
    "beta": 0,
    "batch_count": 1,
    "runtime_input_datatype_a": "",
    "runtime_input_datatype_b": "",
    "op_class": "tensorop",
    "accum": "f32",
    "cta_m": 128,
    "Runtime": 0.25,
}
FP32 = dict.fromkeys("ABCD", "f32:column")
FP8 = {"A": "fe4m3:row", "B": "fe4m3:column"}
INT8 = {"A": "s8:row", "B": "s8:column", "C": "s32:row", "D": "s32:row", "accum": "s32"}
BLOCKWISE = FP8 | {"OperationKind": "blockwise_gemm", "Operation": "gemm_1x128f32xe4m3_128x128f32xe4m3_f32_void_f16"}
LINEAR = "GemmTunableOp_Half_TN,tn_1024_48_512_ld_512_512_1024\n"
SCALED = "ScaledGemmTunableOp_Float8_{}_TN,tn_1024_48_512_ld_512_512_1024_rw_{}\n"
PLAIN = {"m": [48], "n": 1024, "k": 512, "count": 1, "dtype": "fp16", "layout": "rcr", "epilogue": "acc"}


def report(*changes):
    """Returns a report with a row for each set of changes to KERNEL. None removes a column."""
    rows = [{key: cell for key, cell in (KERNEL | own).items() if cell is not None} for own in changes or [{}]]
    return "".join(",".join(map(str, cells)) + "\n" for cells in (rows[0], *(row.values() for row in rows)))


@pytest.fixture
def read(cli):
    def run(text, *flags):
        Path("shapes.csv").write_text(text, newline="")
        return cli("plan", "shapes.csv", *flags, "--json")[1]

    return run


def assert_one_layer(plan, expected):
    assert len(plan.get("layers", ())) == 1, plan
    wanted = PLAIN | {"covered": True} | expected
    assert {key: plan["layers"][0][key] for key in wanted} == wanted


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (report(), {"name": "1024x512_fp16_rcr", "out_dtype": "fp16", "accumulate": None}),
        (report(FP32 | {"op_class": "simt"}), {"dtype": "fp32", "out_dtype": "fp32", "layout": "ccc"}),
        (report(FP32 | {"Operation": "cutlass_tensorop_s1688tf32gemm"}), {"dtype": "tf32", "layout": "ccc"}),
        (report({"C": "f32:column", "D": None}), {"out_dtype": "fp32", "layout": "rcc"}),
        (report({"accum": "f16"}), {"accumulate": "fp16"}),
        (report({"alpha": 0.5}, {"alpha": 2}), {"epilogue": "alpha * acc"}),
        (report({"beta": 1, "C": "f32:row"}), {"epilogue": "alpha * acc + beta * c", "input": ["c:mn:fp32"]}),
        (report({"beta": 1, "C": "void:column"}), {}),
        (report(INT8), {"dtype": "int8", "out_dtype": "int32"}),
        (report(INT8 | {"alpha": 2}), {"dtype": "int8", "epilogue": "alpha * acc", "covered": False}),
        (report({"accum": "f16", "D": "fe4m3:row"}), {"out_dtype": "e4m3"}),
        (
            report(FP8 | {"B": "fe5m2:column", "Operation": "gemm_pingpong_fp8_fastaccum"}),
            {"dtype": "e4m3", "b_dtype": "e5m2", "out_dtype": "fp16", "accumulate": "fast", "scale_a": None},
        ),
        (report(FP8 | {"A": "f8:row", "runtime_input_datatype_a": "e5m2"}), {"dtype": "e5m2", "b_dtype": "e4m3"}),
        (report(BLOCKWISE), {"dtype": "e4m3", "scale_a": "1x128", "scale_b": "128x128"}),
        (report({}, {"cta_m": 64}, {"m": 7, "Disposition": "incorrect"}), {"m": [7, 48]}),
        (report({"name": "qkv", "count": 32}, {"name": "qkv", "count": 32}), {"name": "qkv", "count": 32}),
        (LINEAR * 2 + LINEAR.replace("_48_", "_7_"), {"m": [7, 48], "name": "1024x512_fp16_rcr"}),
        ("GemmTunableOp_float_NN,nn_1024_48_512_ld_1024_512_1024", {"dtype": "fp32", "layout": "rrr"}),
        ("GemmTunableOp_tf32_NT,nt_1024_48_512_ld_1024_48_1024", {"dtype": "tf32", "layout": "crr"}),
        ("GemmTunableOp_BFloat16_TT,tt_1024_48_512", {"dtype": "bf16", "layout": "ccr"}),
        (LINEAR.replace("Gemm", "GemmAndBias"), {"epilogue": "acc + bias"}),
        ("GemmStridedBatchedTunableOp_Half_TN,tn_1024_48_512_B_1_ld_512_512_1024", {}),
        (f"Validator,PT_VERSION,2.9.0\n{LINEAR.strip()},Default,0.01,BLAS_PARAMS: {{ M: 1024, N: 48 }}\n", {}),
        (
            SCALED.format("e5m2_Float8_e4m3fn_BFloat16", "1_bias_None"),
            {"dtype": "e5m2", "b_dtype": "e4m3", "out_dtype": "bf16", "scale_a": "row", "scale_b": "col"},
        ),
        (
            SCALED.format("e4m3fn_Float8_e4m3fn_Float8_e4m3fn", "0_bias_Half"),
            {"dtype": "e4m3", "epilogue": "acc + bias", "input": ["bias:n:fp16"]}
            | {"out_dtype": "e4m3", "scale_a": "tensor", "scale_b": "tensor", "scale_out": "tensor"},
        ),
    ],
)
def test_a_row_is_planned_as_what_it_is(read, text, expected):
    plan = read(text)
    assert_one_layer(plan, expected)
    assert read(json.dumps(plan))["layers"] == plan["layers"]


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (report({}, {"batch_count": 8}), "no batch"),
        (report({}, dict.fromkeys("ABCD", "f64:row")), "type 'f64'"),
        (report({}, dict.fromkeys("ABCD", "cf32:row")), "complex"),
        (report({}, FP32), "emulates fp32"),
        (report({}, {"B": "s4:column"}), "'f16' times 's4'"),
        (report({}, INT8 | {"A": "s8:nk32"}), "not 'nk32'"),
        (report({}, {"beta": 1, "C": "f16:column"}), "layout of D"),
        (report({}, {"gemm_kind": "planar_complex"}), "planar_complex"),
        (report({}, {"Operation": "cutlass3x_sm90_tensorop_spgemm_f16"}), "sparse operand is A"),
        (report({}, {"OperationKind": "grouped_gemm", "m": "[8x8x8,16x8x8]"}), "groups"),
        (report({}, {"OperationKind": "rank_k"}), "'rank_k'"),
        (report({}, BLOCKWISE | {"Operation": "gemm_64x128f32xe4m3_1x128f32xe4m3"}), "block scales are"),
        (report({}, {"Disposition": "failed", "A": ""}), "kernel failed"),
        (LINEAR * 2 + "GemmStridedBatchedTunableOp_Half_TN,tn_64_64_64_B_12_ld_64_64_64", "no batch"),
        (LINEAR * 2 + LINEAR.replace("Half", "c10::complex<float>"), "complex"),
        (LINEAR * 2 + LINEAR.replace("Gemm", "Conv"), "operator 'Conv'"),
        (LINEAR * 2 + SCALED.format("e4m3fnuz_Float8_e4m3fnuz_Half", "0_bias_None"), "'Float8_e4m3fnuz'"),
        (LINEAR * 2 + SCALED.format("e4m3fn_Float8_e4m3fn_Half", "0"), "newer PyTorch"),
    ],
)
def test_any_other_row_is_skipped_with_the_reason(read, text, reason):
    plan = read(text)
    assert_one_layer(plan, {})
    assert plan["notes"][0].startswith("Skipped line 3: ")
    assert reason in plan["notes"][0]


@pytest.mark.parametrize("clean", [report({"B": "f16:row"}), "GemmTunableOp_Half_NN,nn_1024_48_512,Default,0.25\n"])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace(".", ",").replace("\n", ";;\n"),
        lambda text: "".join('"' + line.replace(",", '"\t"') + '"\n' for line in text.splitlines()),
        lambda text: f"{text}\n\ufeff{text}",
        lambda text: "  Runtime: 0.25 ms\n" * 80 + "CSV Results:\n\n" + text,
        str.upper,
    ],
)
def test_files_as_people_save_them(read, clean, save):
    assert_one_layer(read(save(clean)), {"layout": "rrr"})


def test_joined_reports_keep_their_own_headers(read):
    conv = "OperationKind,n,h,w,c,k,Activation,Filter\nconv2d,8,56,56,64,128,f16:nhwc,f16:nhwc\n"
    plan = read(conv + report() + report({"m": 7, "gemm_kind": None, "D": None}))
    assert_one_layer(plan, {"m": [7, 48]})
    assert plan["notes"] == ["Skipped line 2: cutgen has no kernels for the operation kind 'conv2d'."]


def test_only_distinct_gemms_count_towards_the_limit(read):
    assert_one_layer(read(report(*({"cta_m": tile} for tile in range(10_100)))), {})


def test_dtype_replaces_types_and_scales_but_not_layouts_or_epilogues(read):
    rows = [dict.fromkeys("ABCD", f"{name}:column") | {"beta": 1, "accum": name} for name in ("f16", "f64")]
    expected = {"dtype": "bf16", "out_dtype": "bf16", "accumulate": None, "scale_a": None, "input": []}
    assert_one_layer(
        read(report(*rows), "--dtype", "bf16"), expected | {"layout": "ccc", "epilogue": "alpha * acc + beta * c"}
    )
    scaled = SCALED.format("e4m3fnuz_Float8_e4m3fnuz_Half", "1_bias_Half")
    assert_one_layer(read(scaled, "--dtype", "bf16"), expected | {"epilogue": "acc + bias"})


@pytest.mark.parametrize("text", ["m,n,k,A,B\n48,1024,512,x,w\n", "name,m,n,k\nGemmTunableOp_Half_TN,48,1024,512\n"])
def test_a_plain_list_is_not_mistaken_for_a_record(read, text):
    assert_one_layer(read(text), {"dtype": "bf16"})


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (report({"A": "f16"}), "in line 2, A is 'f16', but must be a type and a layout"),
        (report({"beta": "x"}), "beta is 'x'"),
        (report({"k": "1.28E+05"}), "may have rounded"),
        (report({"A": None}), "no column A"),
        (report({"C": None, "D": None}), "no column C or D"),
        (report({}, {"Runtime": "1,2"}), "line 3 has more cells"),
        (report().partition(",f16:row,1")[0], "cut short"),
        (report({"batch_count": 2}), "none of its rows can be planned. Skipped line 2: a tuned layer"),
        (report().splitlines()[0], "cutlass_profiler"),
        (LINEAR + "GemmTunableOp_Half_TN,tn_1024_48", "in line 2, 'GemmTunableOp_Half_TN,tn_1024_48' is not"),
        (LINEAR.replace("_TN", "_NN"), "is not an operator and its parameters"),
        ("Validator,PT_VERSION,2.9.0\n", "PYTORCH_TUNABLEOP_RECORD_UNTUNED=1"),
    ],
)
def test_refusals(read, text, complaint):
    assert complaint in read(text)["error"]


@pytest.mark.parametrize(
    ("text", "types"),
    [
        (report(FP32 | {"op_class": "simt", "beta": 1}, INT8 | {"alpha": 2}), ("fp32", "fp32", "ccc")),
        (SCALED.format("e5m2_Float8_e4m3fn_Half", "1_bias_Half"), ("e5m2", "fp16", "rcr")),
    ],
)
def test_tune_and_export_use_a_rows_types_and_layout(cli, read, executor, monkeypatch, text, types):
    planned = read(text)["layers"][0]
    status, result = cli("tune", "shapes.csv", "--top", "2", "-o", "out", "--json")
    assert status == 0, result
    monkeypatch.setattr(untuned, "build_in_order", lambda recipes, *_: list(map(executor.build, recipes)))
    exported = untuned.of_model(models.plan("shapes.csv"), "sm_90a", None)
    assert list(cutgen.load("out")) == [planned["name"]]
    assert len(exported.operations) == 1
    specs = {recipe.spec for recipe in executor.built}
    assert {(spec.dtype, spec.out_dtype, spec.layout, spec.epilogue) for spec in specs} == {
        (*types, planned["epilogue"])
    }
