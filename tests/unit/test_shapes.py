"""Plans from lists of shapes."""

import json
from pathlib import Path

import pytest

from tests.configs import FP8_BLOCKS, LLAMA, write_model


@pytest.fixture
def read(cli):
    def run(content, *flags):
        Path("shapes.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
        return cli("plan", "shapes.txt", *flags, "--json")[1]

    return run


@pytest.mark.parametrize(
    "content",
    [
        "name,n,k\nqkv,6144,4096\nhead,128256,768\n",
        "\ufeffLayer;K;N\r\nqkv;4.096;6.144\r\n;;\r\nhead;768;128.256\r\n",
        'sep=,\nMy shapes\n\n"Name","N (out)","K (in)",Remark\n'
        'qkv,"6,144",4096.0,"a, b"\nhead,"128,256",768,\nTotal,134400,4864,\n',
        "name\tout_features\tin_features\nqkv\t6 144\t4096\nhead\t1.28256E+05\t768\n".encode("utf-16"),
        "# r\xe9sum\xe9\nname, shape\nqkv, 6144x4096\nhead, 128256 X 768\n".encode("cp1252"),
        "name;n;k\nqkv;6\xa0144;4\xa0096\nhead;128\xa0256;768\n".encode("cp1252"),
        "| name | N | K |\n|---|---:|---:|\n| qkv | 6144 | 4096 |\n| head | 128256 | 768 |\n",
        ",name,n,k\n0,qkv,6144,4096\n1,head,128256,768\n",
        "```csv\nname,n,k\nqkv,6144,4096\nhead,128256,768\n```\n",
        "qkv  6144 4096\nhead 128256 768\n",
        '[{"name": "qkv", "N": 6144, "K": "4096"}, {"name": "head", "shape": [128256, 768]}]',
        '{"shapes": [["qkv", 6144, 4096], ["head", "128256x768"]]}',
        '{"qkv": [6144, 4096], "head": "128256x768"}',
        '{"name": "qkv", "n": 6144, "k": 4096}\n{"name": "head", "n": 128256, "k": 768}\n',
    ],
)
def test_one_list_as_people_save_it(read, content):
    found = read(content)
    assert [(layer["name"], layer["n"], layer["k"]) for layer in found.get("layers", ())] == [
        ("qkv", 6144, 4096),
        ("head", 128256, 768),
    ], found


@pytest.mark.parametrize(
    ("names", "encoding"),
    [
        (["слой внимания", "выходной слой"], "cp1251"),
        (["注意力", "输出层"], "gbk"),
        (["Größe", "Schlüssel"], "cp1252"),
        *((["й", "层"], encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16")),
    ],
)
def test_names_keep_their_letters(read, names, encoding):
    text = "name,n,k\r\n" + "".join(f"{name},6144,4096\r\n" for name in names)
    assert [layer["name"] for layer in read(text.encode(encoding))["layers"]] == names


def test_a_letter_far_into_a_file_is_read(read):
    assert read("name,n,k\n" + "\n" * 300_000 + "é,64,32\n")["layers"][0]["name"] == "é"


def test_the_limits_are_named(read):
    assert "more than 10,000 rows" in read("n,k\n" + "64,32\n" * 30_000)["error"]
    assert "larger than 16 MiB" in read("n,k\n" + "64,32\n" * 3_500_000)["error"]


def test_rows_that_differ_in_m_are_one_layer_and_repeats_add_up(read):
    layers = read("16,64,32\n1,64,32\n16,64,32\n8,128,32\n")["layers"]
    assert [(layer["name"], layer["m"], layer["count"]) for layer in layers] == [
        ("64x32", [1, 16], 2),
        ("128x32", [8], 1),
    ]


@pytest.mark.parametrize(
    ("content", "skipped"),
    [
        (
            "name,n,k\n#1 qkv,6144,4096\nsum,4096,4096\nup proj,,\n//o,8,8\ndown,64,32\n",
            "line 2, '#1 qkv 6144 4096'; line 3, 'sum 4096 4096'; line 4, 'up proj'; line 5, '//o 8 8'",
        ),
        ("up,128,32\nname,n,k\n\n,,\nname,n,k\ndown,64,32\n", "line 1, 'up 128 32'"),
        ("up\n#o,8,8\ndown,64,32\n", "line 1, 'up'; line 2, '#o 8 8'"),
        ('{"layers": {"down": [64, 32]}, "shapes": [[8, 8]]}', "the key 'shapes'"),
    ],
)
def test_a_row_that_is_not_planned_is_named(read, content, skipped):
    plan = read(content)
    assert ([layer["name"] for layer in plan["layers"]], plan["notes"]) == (["down"], [f"Skipped: {skipped}."])


def test_names_are_distinct_from_each_other_and_from_calls(read):
    rows = "name,n,k,groups,runs_in,top_k\na,8,8\na_3,8,16\na,8,24\na,8,32\nmoe,8,8\nup,64,64,4,moe,2\n"
    assert [layer["name"] for layer in read(rows)["layers"]] == ["a", "a_3", "a_2", "a_4", "moe_2", "up"]


def test_kernel_options_are_columns(read):
    found = read("n,k,dtype,bias,activation,owner\n64,32,half,TRUE,GELU,me\n64,32,,no,,\n64,32,int8,,,\n")
    assert [(layer["name"], layer["dtype"], layer["epilogue"], layer["covered"]) for layer in found["layers"]] == [
        ("64x32", "fp16", "gelu(acc + bias)", True),
        ("64x32_2", "bf16", "acc", True),
        ("64x32_3", "int8", "acc", True),
    ]
    assert found["notes"] == ["These columns are ignored: owner."]


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"model_type": "gpt_oss", "num_local_experts": 4},
        *({"quantization_config": {"quant_method": method}} for method in ("fp8", "awq", "gptq", "bitsandbytes")),
        {"quantization_config": {"quant_algo": "FP8"}, "torch_dtype": "float16", "mlp_bias": True},
        *({"quantization_config": {"quant_algo": "NVFP4", "group_size": group}} for group in (16, 32)),
        *(
            {"model_type": "mixtral", "num_local_experts": 4, "intermediate_size": 96, "quantization_config": own}
            for own in (FP8_BLOCKS, {"quant_algo": "fp8_pb_wo"}, {"quant_algo": "FP8"}, {"quant_algo": "NVFP4"})
        ),
    ],
)
def test_a_plan_reads_back(cli, read, more):
    planned = cli("plan", write_model(LLAMA | more), "--json")[1]
    assert read(json.dumps(planned))["layers"] == [layer | {"note": ""} for layer in planned["layers"]]


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("", "lists no shapes"),
        ("n,k\n64,\n", "in line 2, there is no K"),
        ("n,k\n64,32\n64,-8\n", "in line 3, K is '-8'"),
        ("n,k\n64,4.5\n", "whole number"),
        ("n;k\n32.000;64\n", "may mean 32 or 32000"),
        ("n,k\n1.28E+05,64\n", "may have rounded"),
        ("n,k\n6,144,4,096\n", "more cells than the header"),
        ("n,k,N\n1,2,3\n", "two columns for n"),
        ("rows,cols\n64,32\n", "neither a shape nor a header"),
        ("n,k,batch\n64,32,4\n", "no batch"),
        ("n,k,activation\n63,32,swiglu\n", "must be even"),
        ("n,k,epilogue\n64,32,gleu(acc)\n", "gelu"),
        ('[{"n": 64, "k": true}]', "in entry 1, K is True"),
        ('{"up": [64, 32], "up": [8, 8]}', "the key 'up' twice"),
        ("name,n,k\nsum,64,32\n", "no shapes. Skipped: line 2, 'sum 64 32'."),
        ("[[64, 32],", "not valid JSON"),
        (b"PK\3\4\0\0", "as CSV first"),
    ],
)
def test_refusals(read, content, complaint):
    assert complaint in read(content)["error"]


def test_tp_is_refused(read):
    assert "--tp applies to a model" in read("64,32", "--tp", "2")["error"]
