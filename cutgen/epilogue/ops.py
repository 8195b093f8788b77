"""The table of operations. A new one is an entry here, and a function in epilogue/ops.hpp if C++ has no operator."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Function = Callable[..., Any]

# The special-function unit flushes results below 2^-126, and an activation multiplies those by up to 2^7.
_FLUSHED = 2.0**-118


@dataclass(frozen=True)
class Op:
    name: str
    arity: int
    numpy: Function
    torch: Function  # takes the torch module first
    symbol: str | None = None  # an operator's spelling; None for a function
    precedence: int = 9
    cpp: str | None = None  # a format string; the default is the function of this name in epilogue/ops.hpp
    error: Function | None = None  # the most that the C++ is off, given the true result; None if correctly rounded
    extrema: tuple[float, ...] = ()  # it is monotonic in each argument between these points
    turn: float | None = None  # of a sinusoid: one extremum, with the others at every multiple of pi from it
    defaults: tuple[float, ...] = ()  # of its last arguments
    for_16_bits: str | None = None  # a cheaper operation that is as good once rounded to 16 bits
    public: bool = True


def _within(exponent: int) -> Function:
    return lambda result: np.abs(result) * 2.0**exponent + _FLUSHED


def _sigmoid(x: NDArray[Any]) -> Any:
    return 1 / (1 + np.exp(-x))


def _gelu(x: NDArray[Any]) -> Any:
    from scipy.special import ndtr

    t = np.minimum(np.abs(x), 40)
    return np.maximum(x, 0) - t * ndtr(-t)


def _gelu_tanh(x: NDArray[Any]) -> Any:
    return x * _sigmoid(2 * np.sqrt(2 / np.pi) * x * (1 + 0.044715 * x * x))


def _gelu_16bit_error(result: NDArray[Any]) -> Any:
    return np.abs(result) * np.where(np.abs(result) > 2.0**-21, 2.0**-13, 2.0**-10) + _FLUSHED


def _arithmetic(name: str, symbol: str, precedence: int, form: Function, **more: Any) -> Op:
    return Op(name, 2, form, lambda _, a, b: form(a, b), symbol, precedence, f"{{}} {symbol} {{}}", **more)


def _truth(name: str, symbol: str, precedence: int, form: Function, cpp: str | None = None, arity: int = 2) -> Op:
    """Returns an operator whose result is 1 or 0."""
    return Op(
        name,
        arity,
        lambda *args: form(*args) * 1.0,
        lambda _, *args: form(*args).float(),
        symbol,
        precedence,
        f"float({cpp or f'{{}} {symbol} {{}}'})",
        extrema=(0.0,) if cpp else (),
    )


def _function(name: str, numpy: Function, torch: Function | None = None, arity: int = 1, **more: Any) -> Op:
    return Op(name, arity, numpy, torch or (lambda t, *args: getattr(t, name)(*args)), **more)


_GELU = _function("gelu", _gelu, lambda t, x: t.nn.functional.gelu(x), extrema=(-0.7517915246935645,))

OPS = {
    op.name: op
    for op in (
        _truth("or", "or", 1, lambda a, b: (a != 0) | (b != 0), "{} != 0.0f || {} != 0.0f"),
        _truth("and", "and", 2, lambda a, b: (a != 0) & (b != 0), "{} != 0.0f && {} != 0.0f"),
        _truth("not", "not ", 3, lambda a: a == 0, "{} == 0.0f", arity=1),
        _truth("lt", "<", 4, lambda a, b: a < b),
        _truth("le", "<=", 4, lambda a, b: a <= b),
        _truth("gt", ">", 4, lambda a, b: a > b),
        _truth("ge", ">=", 4, lambda a, b: a >= b),
        _truth("eq", "==", 4, lambda a, b: a == b),
        _truth("ne", "!=", 4, lambda a, b: a != b),
        _arithmetic("add", "+", 5, lambda a, b: a + b),
        _arithmetic("sub", "-", 5, lambda a, b: a - b),
        _arithmetic("mul", "*", 6, lambda a, b: a * b, extrema=(0.0,)),
        _arithmetic("div", "/", 6, lambda a, b: a / b, error=_within(-21)),
        Op("neg", 1, np.negative, lambda _, a: -a, "-", 7, "-{}"),
        Op("power", 2, np.power, lambda _, a, b: a**b, "**", 8, error=_within(-20), extrema=(0.0,)),
        _function(
            "where", lambda c, a, b: np.where(c != 0, a, b), lambda t, c, a, b: t.where(c != 0, a, b), 3, extrema=(0.0,)
        ),
        _function("min", np.minimum, lambda t, a, b: t.minimum(a, b), 2),
        _function("max", np.maximum, lambda t, a, b: t.maximum(a, b), 2),
        _function("clamp", lambda x, low, high: np.minimum(np.maximum(x, low), high), arity=3),
        _function("abs", np.abs, extrema=(0.0,)),
        _function("exp", np.exp, error=_within(-21)),
        _function("log", np.log, error=_within(-21), extrema=(0.0,)),
        _function("sqrt", np.sqrt, error=_within(-21), extrema=(0.0,)),
        _function("rsqrt", lambda x: 1 / np.sqrt(x), error=_within(-21), extrema=(0.0,)),
        _function("sin", np.sin, error=_within(-21), turn=np.pi / 2),
        _function("cos", np.cos, error=_within(-21), turn=0.0),
        _function("tanh", np.tanh, error=_within(-21)),
        _function("tanh_approx", np.tanh, lambda t, x: t.tanh(x), error=_within(-11), public=False),
        _function("sigmoid", _sigmoid, error=_within(-16)),
        _function("relu", lambda x: np.maximum(x, 0)),
        _function(
            "leaky_relu",
            lambda x, slope: np.where(x >= 0, x, x * slope),
            lambda t, x, slope: t.where(x >= 0, x, x * slope),
            2,
            extrema=(0.0,),
            defaults=(0.01,),
        ),
        _function(
            "silu",
            lambda x: x * _sigmoid(x),
            lambda t, x: t.nn.functional.silu(x),
            error=_within(-16),
            extrema=(-1.2784645427610737,),
        ),
        _function(
            "gelu_tanh",
            _gelu_tanh,
            lambda t, x: t.nn.functional.gelu(x, approximate="tanh"),
            error=_within(-15),
            extrema=(-0.7524614220710163,),
        ),
        replace(_GELU, error=_within(-15), for_16_bits="gelu_16bit"),
        replace(_GELU, name="gelu_16bit", error=_gelu_16bit_error, public=False),
    )
}

FUNCTIONS = {name: op for name, op in OPS.items() if op.symbol is None and op.public}
RESERVED = FUNCTIONS.keys() - {"sin", "cos"}  # those two are also common names for inputs, which then hide them
