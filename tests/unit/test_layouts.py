"""The layout algebra, its notation and its pictures. tests/compile/test_cute.py holds the results to C++."""

import random
import re
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from cutgen import Refused, check, cute
from cutgen.core.spec import Recipe
from cutgen.cute import functions
from cutgen.cute.kernels import layouts_of
from cutgen.cute.tuples import show
from tests import catalog
from tests.host_cute import random_layout


def values(layout):
    return layout.indices().ravel(order="F").tolist()


@pytest.mark.parametrize(
    ("text", "result"),
    [
        ("composition((6,2):(8,2), (4,3):(3,1))", "((2,2),3):((24,2),8)"),
        ("(6,2):(8,2) o (4,3):(3,1)", "((2,2),3):((24,2),8)"),
        ("(_4,_8):(_8,_1)", "(4,8):(8,1)"),
        (" ( 4, (2, 4) ) ", "(4,(2,4)):(1,(4,8))"),
        ("(_4):(_-1)", "(4):(-1)"),
        ("cute::Layout<cute::Shape<_4, Int<8>>, Stride<_8,_1>>{};", "(4,8):(8,1)"),
        ("make_layout(make_shape(4, 8), LayoutRight{})", "(4,8):(8,1)"),
        ("Layout((4,8), (8,1))(2, 3)", "19"),
        ("(4,8):(8,1)(2,3)", "19"),
        ("((3,(2,3)):(3,(12,1)))(1,(1,2))", "17"),
        ("((3,(2,3)):(3,(12,1)))(16)", "17"),
        ("((3,(2,3)):(3,(12,1)))(_,(1,_))", "(3,3):(3,1)"),
        ("crd2idx((1,5), (3,(2,3)), (3,(12,1)))", "17"),
        ("(4,8):(8,1)[1]", "8:1"),
        ("size((4,8):(16,1))", "32"),
        ("cosize((4,8):(16,1))", "56"),
        ("shape((4,8):(16,1))", "(4,8)"),
        ("coalesce((2,(1,6)):(1,(6,2)))", "12:1"),
        ("complement(4:2, 24)", "(2,3):(1,8)"),
        ("logical_divide((4,2,3):(2,1,8), 4:2)", "((2,2),(2,3)):((4,1),(2,8))"),
        (
            "zipped_divide((9,(4,8)):(59,(13,1)), <3:3, (2,4):(1,8)>)",
            "((3,(2,4)),(3,(2,2))):((177,(13,2)),(59,(26,1)))",
        ),
        ("logical_product((2,2):(4,1), 6:1)", "((2,2),(2,3)):((4,1),(2,8))"),
        ("composition(Swizzle<3,3,3>, (8,64):(64,1))(1,0)", "72"),
        ("Swizzle<3,3,3>{}(64)", "72"),
        ("Swizzle<0,0,0>(5)", "5"),
        ("(Sw<3,3,3> o _0 o (_8,_64):(_64,_1))(7,8)", "496"),
        ("(S<3,3,3> o 64 o 8:1)(0)", "72"),
        # pycute gets each of these wrong.
        ("logical_product(4:1, 3)", "(4,3):(1,4)"),
        ("cosize(4:-2)", "7"),
        ("right_inverse((4,2):(1,0))", "4:1"),
        ("left_inverse((4,4):(1,5))", "(5,4):(1,4)"),
        ("composition((4,1):(1,9), 8:1)", "(4,2):(1,9)"),
    ],
)
def test_results(text, result):
    assert show(cute.evaluate(text)) == result


def test_a_swizzle_on_a_pointer_counts_bytes():
    plain = cute.evaluate("Sw<3,3,3> o (8,64):(64,1)")
    for text in ("Sw<3,4,3> o smem_ptr[16b](unset)", "Sw<3,4,3>_smem_ptr[16b](0x7f0c00000400)"):
        assert values(cute.evaluate(f"{text} o (_8,_64):(_64,_1)")) == values(plain)
    assert cute.evaluate("gmem_ptr[32b](0x7f0c00000400) o (_8,4):(_1,8)") == cute.Layout((8, 4))


def test_python_gives_what_the_notation_does():
    outer, inner = cute.Layout((6, 2), (8, 2)), cute.Layout([4, 3], tuple(np.array([3, 1])))
    assert cute.composition(outer, inner) == cute.evaluate("((2,2),3):((24,2),8)")
    tile = cute.local_tile(cute.Layout((8, 8)), (4, 4), (1, 1))
    assert (str(tile), tile.offset, tile(0, 1), tile(None, 2).offset) == ("(4,4):(1,8)", 36, 44, 52)
    assert cute.evaluate(tile.plain.cpp) == tile.plain


@pytest.mark.parametrize(
    ("text", "condition"),
    [
        ("composition((4,6,8):(2,3,5), 4:6)", "stride divisibility"),
        ("composition((4,3):(1,10), 4:3)", "stride divisibility.*maps 2 to 10, not 12"),
        ("composition((4,3):(1,10), 6:1)", "shape divisibility"),
        ("composition((2,2):(1,10), (2,2):(1,1))", "overlap"),
        ("composition((4,3):(1,10), 2:-1)", "leaves the first layout's domain"),
        ("composition((3,5):(5,1), Swizzle<1,0,2>)", "no swizzled layout"),
        ("complement((2,2):(1,1))", "injective"),
        ("complement(4:-1, 8)", "negative"),
        ("left_inverse((2,2):(2,5))", "2 does not divide 5"),
        ("logical_divide((4,8), (2,2,2))", "has 3 modes"),
        ("logical_product((4,2):(1,2), 2)", "product.*overlap"),
        ("tile_to_shape((8,8), (12,8))", "8 does not divide 12"),
        ("local_tile((8,8), (4,4), (2,0))", "coordinate 2 is outside"),
        ("(4,8):(8,1)(1,2,3)", "does not have the modes"),
        ("(4,8):(1,(2,3))", "not congruent"),
        ("(4,0):(1,4)", "at least 1"),
        ("Swizzle<3,3,2>", "at least B"),
        ("(4,8):(8,1", "expected ',' or"),
        ("(4,8):(1@0,1@1)", "basis"),
        ("compositon(4:1, 2:1)", "Did you mean composition"),
        ("coalesce()", r"takes \(layout, \[profile\]\)"),
        ("__import__('os')", "cannot appear"),
        ("", "empty"),
        ("m16n8k7", "no thread map for m16n8k7"),
        ("m64n12k16", "multiple of 8"),
        ("make_tiled_mma(m16n8k16, (2,2,1), (48,16,16))", "cover 32 of M"),
        ("make_tiled_mma(m16n8k16, (2,2):(1,4))", "each number from 0 to 3 once"),
        ("make_tiled_copy_B(ldmatrix.x4, m16n8k16)", "8 values at a time"),
        ("make_tiled_copy_A(ldmatrix, wgmma)", "shared memory"),
        ("Copy_Atom<ldmatrix.x4.trans, float>", "16 bits"),
    ],
)
def test_refusals_name_the_condition(text, condition):
    with pytest.raises(Refused, match=condition):
        cute.evaluate(text)


@pytest.mark.parametrize(
    "text",
    [
        "(" * 1500 + "2" + ")" * 1500,
        "coalesce(" * 300 + "2" + ")" * 300,
        "(" + "2," * 10**5 + "2)",
        "(" + "1," * 1000 + "1)",
        "(" + "2," * 100 + "2)",
        "4" + ".Tile()" * 500,
        "9" * 3000 + ":1",
        "4:4611686018427387904",
        "Swizzle<99999999999,1,99999999999>",
        "make_tiled_mma(m16n8k16, (4096,4096,1))",
        "make_tiled_copy(cp.async, 32, 1073741824)",
        "logical_product(" * 20 + "(8,8)" + ", (8,8))" * 20,
    ],
    ids=range(12),
)
def test_absurd_input_is_refused_at_once(text):
    started = time.process_time()
    with pytest.raises(Refused):
        cute.evaluate(text)
    assert time.process_time() - started < 2


def test_every_function_refuses_arguments_of_the_wrong_kind():
    rng = random.Random(0)
    pool = ["(4,8):(8,1)", "8:2", "4", "0", "-3", "_", "(2,2)", "(2,_)", "()", "<2:1,4>", "Sw<1,1,1>", "Sw<1,0,2> o 16"]
    pool += ["m16n8k8", "ldmatrix", "half_t", "LayoutRight", "(ldmatrix,2)", "(4,8):(8,1)(_,3)", "((2,2),(3,_))"]
    accepted = 0
    for name in functions.NAMES * 60:
        template = f"<{rng.choice(pool)}>" * (rng.random() < 0.2)
        try:
            value = cute.evaluate(f"{name}{template}({', '.join(rng.choices(pool, k=rng.randint(0, 4)))})", print)
            accepted += bool(isinstance(value, int | tuple) or cute.draw(value).text())
        except Refused:
            continue
    assert accepted > 200


def attempts(operation, arity):
    """Seeded random arguments, with the result where there is one."""
    rng = random.Random(operation.__name__)
    for _ in range(400):
        arguments = [random_layout(rng) for _ in range(arity)]
        try:
            yield *arguments, operation(*arguments)
        except Refused:
            continue


def test_a_composition_is_the_composed_function():
    cases = list(attempts(cute.composition, 2))
    assert len(cases) > 100
    for outer, inner, result in cases:
        assert values(result) == outer.at(np.array(values(inner))).tolist(), (outer, inner)


def test_inverses_invert_and_complements_avoid():
    for layout, inverse in attempts(cute.right_inverse, 1):
        assert [layout(index) for index in values(inverse)] == list(range(inverse.size))
    for layout, inverse in attempts(cute.left_inverse, 1):
        assert [layout(inverse(index)) for index in values(layout)] == values(layout)
    for layout, rest in attempts(cute.complement, 1):
        both = values(cute.make_layout(cute.filter(layout), rest))
        assert len(set(both)) == len(both)
        assert values(rest) == sorted(values(rest))


def test_fragments_are_those_of_the_ptx_manual():
    mma, wgmma = cute.evaluate("m16n8k16"), cute.evaluate("m64n24k16")
    for lane in range(32):
        row, col = lane // 4, lane % 4 * 2
        assert mma.a.elements(lane) == [(row + i // 2 % 2 * 8, col + i % 2 + i // 4 * 8) for i in range(8)]
        assert mma.b.elements(lane) == [(row, col + i % 2 + i // 2 * 8) for i in range(4)]
        assert wgmma.c.elements(64 + lane) == [(32 + row + i // 2 % 2 * 8, col + i % 2 + i // 4 * 8) for i in range(12)]
        assert cute.evaluate("ldmatrix.x1.trans").dst.elements(lane) == [(col, row), (col + 1, row)]
    assert mma.c.owner(9, 3) == (5, 3)


def test_the_command_prints_the_result_then_the_table(cli):
    status, text = cli("layout", "composition((6,2):(8,2), (4,3):(3,1))")
    assert (status, text.splitlines()[0]) == (0, "((2,2),3):((24,2),8)")
    assert "3 | 26 34 42" in text
    assert "\x1b" not in text
    assert cli("layout", "size((4,8))") == (0, "32\n")
    assert "offset    36" in cli("layout", "local_tile((8,8), (4,4), (1,1))")[1]
    assert "overhang" in cli("layout", "zipped_divide((10,8), (4,4))")[1]

    _, document = cli("layout", "(2,3):(3,0)", "--json")
    assert (document["indices"], document["injective"], document["cosize"]) == ([[0, 0, 0], [3, 3, 3]], False, 4)
    _, document = cli("layout", "m16n8k8", "--operand", "c", "--thread", 5, "--json")
    assert [held["elements"] for held in document["maps"]] == [[[1, 2], [1, 3], [9, 2], [9, 3]]]


@pytest.mark.parametrize(
    "args",
    [
        [],
        ["4:1", "--kernel", "."],
        ["--kernel", "."],
        ["4:1", "--thread", "0"],
        ["wgmma", "--operand", "a"],
        ["size(4)"],
    ],
    ids=str,
)
def test_a_refused_command_writes_nothing(cli, tmp_path, args):
    status, document = cli("layout", *args, "--svg", "out.svg", "--json")
    assert (status, document["ok"]) == (2, False)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["(1048576,1048576)", "1000000000000:3", "(" + "2," * 60 + "2)", "m64n256k16"])
def test_large_input_is_summarised(cli, text):
    status, shown = cli("layout", text)
    assert status == 0
    assert re.search("Too large to draw whole|in slice 0 of", shown)
    assert len(shown) < 20_000
    assert cli("layout", text, "--svg", "large.svg", "--json")[0] == 0
    assert Path("large.svg").stat().st_size < 3 << 20


def test_svg_has_the_tables_cells_and_replaces_only_pictures(cli):
    assert cli("layout", "Swizzle<1,0,1> o (2,2):(2,1)", "--svg", "new folder/a.svg")[0] == 0
    root = ElementTree.parse("new folder/a.svg").getroot()
    rows = [[span.text for span in text] for text in root.findall(".//{*}text") if len(text)]
    assert rows == [["0", "1"], ["0", "0", "1"], ["1", "3", "2"]]
    assert root.find("{*}title").text == "Sw<1,0,1> o 0 o (2,2):(2,1)"

    Path("kernel.cu").write_text("mine")
    assert cli("layout", "4:1", "--svg", "kernel.cu")[0] == 2
    assert cli("layout", "4:1", "--svg", "kernel.cu/a.svg")[0] == 3
    assert Path("kernel.cu").read_text() == "mine"


def test_a_terminal_gets_colours_and_its_own_width():
    text = cute.draw(cute.Layout((4, 100))).text(width=60, colour=True)
    assert max(len(line) for line in re.sub(r"\x1b\[[\d;]+m", "", text).splitlines() if "|" in line) <= 60
    assert "\x1b[" in text
    wrapped = cute.draw(cute.Layout((2, 32))).text(width=60)
    assert sorted(int(cell) for row in re.findall(r"\d \|(.*)", wrapped) for cell in row.split()) == list(range(64))


@pytest.mark.parametrize(
    "name", [name for name in catalog.VALID if name.startswith(("builder_", "cute_", "mma_", "blackwell_"))]
)
def test_a_kernels_buffers_fit_and_its_threads_cover_the_tile(name):
    recipe = catalog.recipe(catalog.VALID[name])
    found = layouts_of(recipe)
    assert found.smem_bytes == check(**catalog.options(catalog.VALID[name])).smem_bytes
    assert found.stages <= found.most_stages
    used = [
        buffer.offset + buffer.layout.indices().ravel() * buffer.element.bits // 8
        for buffer in found.buffers
        if buffer.layout and "stages' place" not in buffer.note
    ]
    used = np.sort(np.concatenate(used))
    assert np.diff(used).min() > 0
    assert used[-1] < found.smem_bytes
    if held := found.accumulators:
        assert set(values(held.layout)) == set(range(recipe.config.tile[0] * recipe.config.tile[1]))
    assert ("the warp of each 16" in cute.draw(found).text()) == bool(held)


def test_the_last_warpgroup_of_a_cooperative_builder_kernel_has_the_first_rows():
    held = layouts_of(catalog.recipe("--mainloop builder --tile 256x128x64 --schedule cooperative")).accumulators
    assert [held.owner(row, 0)[0] for row in (0, 64, 128, 192)] == [256, 128, 256, 128]


@pytest.mark.parametrize(
    ("part", "change"), [("config", {"arch": "sm_120a"}), ("spec", {"b_dtype": "int4", "traits": {"group_size": 128}})]
)
def test_an_unknown_kind_of_kernel_is_refused_by_name(part, change):
    stored = catalog.recipe(catalog.VALID["builder_default"]).to_json()
    with pytest.raises(Refused, match=f"builder mainloop's .*{next(iter(change.values()))}"):
        layouts_of(Recipe.from_json({**stored, part: stored[part] | change}))
