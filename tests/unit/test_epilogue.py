import random

import numpy as np
import pytest

import cutgen
from cutgen.core.errors import Refused
from cutgen.epilogue.bounds import Bounds, bound
from cutgen.epilogue.expr import to_cpp, to_text
from cutgen.epilogue.ops import OPS
from cutgen.epilogue.parse import MAX_DEPTH, MAX_LENGTH, parse
from cutgen.families.gemm.reference import reference
from tests.expressions import NAMES, random_expression


def value(text, **names):
    return float(bound(parse(text, names), {name: Bounds.exactly(x) for name, x in names.items()}).value)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1 - 2 - 3 * acc / 4", -2.5),
        ("-acc ** 2", -4),
        ("30 * tanh(acc / 30)", 1.9970423),
        ("gelu(acc)", 1.9544997),
        ("gelu_tanh(acc)", 1.9545977),
        ("silu(-acc)", -0.2384058),
        ("leaky_relu(-acc) + leaky_relu(-acc, 0.5)", -1.02),
        ("clamp(acc, -1, 1.5) + min(acc, 1) + max(acc, 3)", 5.5),
        ("where(acc > 1 and not acc == 3, 7, 8) + (1 if acc < 0 or acc != 2 else 2)", 9),
        ("rsqrt(acc + 2) + sqrt(abs(-8 * acc)) + log(exp(acc)) + sigmoid(0)", 7),
        ("sin(acc) - cos(acc)", 1.3254443),
        ("max(acc, -inf) + exp(-inf) + (acc < inf)", 3),
        ("  acc\n+\t1 ", 3),
    ],
)
def test_meaning(text, expected):
    assert value(text, acc=2) == pytest.approx(expected, rel=1e-6)


def test_canonical_text_reads_back_the_same():
    rng = random.Random(1)
    for _ in range(500):
        expr = random_expression(rng)
        assert parse(to_text(expr), NAMES, 10_000) == expr


def test_cpp_keeps_the_grouping():
    expr = parse("acc - (bias - -1) * (acc * 0.1) > 2", NAMES)
    assert to_cpp(expr, {"acc": "x", "bias": "y"}) == ["return float(x - (y - -1.0f) * (x * 0.1f) > 2.0f);"]


def test_a_mistake_gets_a_caret_and_the_likely_name():
    with pytest.raises(Refused) as caught:
        parse("gelu(acc + bais)", NAMES)
    assert "Did you mean bias?" in str(caught.value)
    assert str(caught.value).splitlines()[1:] == ["  gelu(acc + bais)", "             ^^^^"]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("gelu_than(acc)", "Did you mean gelu_tanh"),
        ("gelu", "is a function"),
        ("clamp(acc, 1)", "takes 3 arguments, not 2"),
        ("clamp(acc, low=1, high=2)", "by position"),
        ("relu(acc", "never closed"),
        ("acc +", "invalid syntax"),
        ("", "empty"),
        ("acc ** 0.5", "whole number"),
        ("0 < acc < 6", "do not chain"),
        ("acc * 1e39", "too large"),
        ("acc \N{MINUS SIGN} 1", "cannot appear"),
        ("acc # + bias", "cannot appear"),
        ("acc\0", "cannot appear"),
        ("__import__('os').system('true')", "not in the language"),
        ("acc.real", "not in the language"),
        ("relu(*acc)", "not in the language"),
        ("'*/ evil() /*'", "not in the language"),
        ("(lambda: acc)()", "not in the language"),
        ("acc % 2", "not in the language"),
        ("acc + " * MAX_LENGTH + "acc", "the limit is 1,000"),
        ("-" * (MAX_DEPTH + 1) + "acc", "deeper than"),
        ("-" * 990 + "acc", "deeper than"),
        ("(" * 450 + "acc" + ")" * 450, "nest"),
        (" or ".join(["acc"] * 100), "deeper than"),
    ],
    ids=lambda text: text[:24].encode("unicode_escape").decode(),
)
def test_refusals(text, complaint):
    with pytest.raises(Refused, match=complaint):
        parse(text, NAMES)


def test_bounds_hold_every_result_for_an_uncertain_sum():
    rng, data = random.Random(2), np.random.default_rng(2)
    for _ in range(300):
        expr = random_expression(rng, 3)
        centre, bias, residual = data.normal(0, 2, (3, 200)).astype(np.float32)
        others = {"bias": Bounds.exactly(bias), "residual": Bounds.exactly(residual)}
        wide = bound(expr, {"acc": Bounds.around(centre.astype(np.float64), 0.5), **others})
        inside = (centre + data.uniform(-0.49, 0.49, 200)).astype(np.float32)
        one = bound(expr, {"acc": Bounds.exactly(inside), **others})
        assert wide.allows(one.low, np.float32).all(), to_text(expr)


@pytest.mark.parametrize(
    ("text", "low", "high", "expected"),
    [
        ("sin(acc)", 1, 2, (np.sin(1), 1)),
        ("cos(acc)", -4, 1, (-1, 1)),
        ("cos(acc)", 0.5, 3, (np.cos(3), np.cos(0.5))),
        ("sin(acc)", 1e20, 2e20, (-1, 1)),
    ],
)
def test_a_sinusoid_is_bounded_by_the_turns_within_its_interval(text, low, high, expected):
    bounds = bound(parse(text, NAMES), {"acc": Bounds(*np.array([low, low, high], float))})
    assert (bounds.low, bounds.high) == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize("name", ["row", "col", "inf", "sin", "cos"])
def test_a_declared_input_hides_a_name_of_the_language(name):
    spec = cutgen.check(epilogue=f"acc * {name}", input=f"{name}:mn").accepted().spec
    values = {"a": np.ones((1, 2, 1)), "b": np.ones((1, 1, 2)), name: np.array([[[5.0, 6], [7, 8]]])}
    assert reference(spec, values).value.tolist() == values[name].tolist()


def test_coordinates_count_the_outputs_rows_and_columns():
    spec = cutgen.check(epilogue="where(col < 2, gate * up + 10 * row + col, -inf)").accepted().spec
    got = reference(spec, {"a": np.ones((1, 2, 1)), "b": np.ones((1, 1, 6))}).value
    assert got.tolist() == [[[1, 2, -np.inf], [11, 12, -np.inf]]]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"epilogue": "cos(acc) * cos", "input": "cos:n"}, "hides the function cos"),
        ({"epilogue": "acc + row", "batch_invariant": True}, "reads row is not batch-invariant"),
        ({"family": "grouped", "routing": "layer", "epilogue": "acc + row"}, "cannot read row"),
        ({"family": "norm", "input": "norm_weight:n:int32"}, "cannot be int32"),
        ({"epilogue": "acc + residual", "input": "residual:mn:int32", "norm_stage": "begin"}, "cannot be int32"),
    ],
)
def test_coordinates_and_integers_are_refused_where_they_mean_nothing(options, complaint):
    with pytest.raises(Refused, match=complaint):
        cutgen.check(**options).accepted()


def test_exact_inputs_allow_one_result():
    bounds = bound(parse("relu(acc * 3 + 1)", NAMES), {"acc": Bounds.exactly([5.0, 5.0, 5.0])})
    assert bounds.allows(np.array([16, 16.000002, np.nan]), np.float32).tolist() == [True, False, False]


def test_torch_forms_agree_with_numpy():
    torch = pytest.importorskip("torch")
    for op in OPS.values():
        args = np.random.default_rng(3).integers(1 if op.name == "power" else -6, 7, (op.arity, 50)) / 2
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(
                op.torch(torch, *torch.tensor(args)), op.numpy(*args), atol=1e-12, err_msg=op.name
            )
