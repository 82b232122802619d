"""Activations and the elementary functions."""

import math
from typing import Any

from tilewright.kernels.expr import functions as f
from tilewright.kernels.expr.define import elementwise
from tilewright.kernels.expr.dtypes import DTYPES
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.terms import Term, as_term
from tilewright.kernels.ops.arguments import check_float
from tilewright.kernels.ops.elementwise import pointwise

_LARGE = 2.0**28  # from here on, 1 is lost beside the square

sqrt, exp, expm1, log, log1p = map(pointwise, (f.sqrt, f.exp, f.expm1, f.log, f.log1p))
sin, cos, tanh, erf = map(pointwise, (f.sin, f.cos, f.tanh, f.erf))
floor, ceil, rint, sign = map(pointwise, (f.floor, f.ceil, f.round, f.sign))


def relu(x: Tensor, name: str = "relu") -> Tensor:
    """`maximum(x, 0)`."""
    return elementwise(lambda value: f.maximum(value, 0), x, name=name)


def gelu(x: Tensor, name: str = "gelu") -> Tensor:
    """The exact form, by `erf`."""
    check_float("gelu", x)
    return elementwise(lambda value: 0.5 * value * (1 + f.erf(value * math.sqrt(0.5))), x, name=name)


def sigmoid(x: Tensor, name: str = "sigmoid") -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return elementwise(lambda value: 1 / (1 + f.exp(-value)), x, name=name)


def silu(x: Tensor, name: str = "silu") -> Tensor:
    """`x * sigmoid(x)`."""
    return elementwise(lambda value: value / (1 + f.exp(-value)), x, name=name)


@pointwise
def gelu_tanh(x: Term) -> Any:
    return 0.5 * x * (1 + f.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


@pointwise
def swish(x: Term, alpha: float) -> Any:
    return x / (1 + f.exp(-alpha * x))


@pointwise
def hard_sigmoid(x: Term, alpha: float, beta: float) -> Any:
    return _unit_clip(alpha * x + beta)


@pointwise
def hard_swish(x: Term) -> Any:
    return x * _unit_clip(x * (1 / 6) + 0.5)


@pointwise
def leaky_relu(x: Term, alpha: float | Term) -> Any:
    return f.where(x < 0, alpha * x, x)


@pointwise
def thresholded_relu(x: Term, alpha: float) -> Any:
    return f.where(x > alpha, x, 0)


@pointwise
def elu(x: Term, alpha: float) -> Any:
    return f.where(x < 0, alpha * (f.exp(x) - 1), x)


@pointwise
def selu(x: Term, alpha: float, gamma: float) -> Any:
    return gamma * f.where(x < 0, alpha * f.expm1(x), x)


@pointwise
def celu(x: Term, alpha: float) -> Any:
    return f.where(x < 0, alpha * f.expm1(x / alpha), x)


@pointwise
def softplus(x: Term) -> Any:
    return f.maximum(x, 0) + f.log1p(f.exp(-abs(x)))


@pointwise
def softsign(x: Term) -> Any:
    return x / (1 + abs(x))


@pointwise
def tan(x: Term) -> Any:
    return f.sin(x) / f.cos(x)


@pointwise
def arcsin(x: Term) -> Any:
    return f.atan2(x, f.sqrt((1 - x) * (1 + x)))


@pointwise
def arccos(x: Term) -> Any:
    return f.atan2(f.sqrt((1 - x) * (1 + x)), x)


@pointwise
def arctan(x: Term) -> Any:
    return f.atan2(x, 1)


arctan2 = pointwise(f.atan2)


@pointwise
def exp2(x: Term) -> Any:
    return 2.0**x


@pointwise
def log_to_base(x: Term, base: int) -> Any:
    """Exact for whole powers of the base, which users round down."""
    quotient = f.log(x) / math.log(base)
    whole = f.round(quotient)
    return f.where(abs(quotient - whole) <= 2 * DTYPES[x.dtype].rounding_unit * abs(whole), whole, quotient)


@pointwise
def cbrt(x: Term) -> Any:
    """With a step of Newton's method, which makes up for the rounding of a third."""
    root = f.sign(x) * abs(x) ** (1 / 3)
    return f.where((x == 0) | (abs(x) == math.inf), x, root - (root - x / (root * root)) / 3)


@pointwise
def logaddexp(a: Term, b: Term) -> Any:
    return f.where(a == b, a + math.log(2), f.maximum(a, b) + f.log1p(f.exp(-abs(a - b))))


@pointwise
def erfc(x: Term) -> Any:
    """`1 - erf(x)` cancels as x grows, so a continued fraction takes over. Its recurrence needs no division."""
    wide = x.astype("float64")
    far = f.minimum(wide, 30.0)  # where the result has underflowed
    square = far * far
    terms = 30 if x.dtype == "float64" else 10
    above, below = square + (2 * terms + 0.5), as_term(1.0)
    for n in range(terms, 0, -1):
        above, below = (square + (2 * n - 1.5)) * above - n * (n - 0.5) * below, above
    tail = f.exp(-square) * (far * below / (above * math.sqrt(math.pi)))
    return f.where(wide > 2, tail, 1 - f.erf(wide)).astype(x.dtype)


@pointwise
def sinh(x: Term) -> Any:
    small, root = f.expm1(abs(x)), f.exp(0.5 * abs(x))  # the root, as exp(x) overflows before the result does
    return f.sign(x) * f.where(abs(x) < 20, 0.5 * (small + small / (small + 1)), 0.5 * root * root)


@pointwise
def cosh(x: Term) -> Any:
    root = f.exp(0.5 * abs(x))
    return 0.5 * root * root + 0.5 / root / root


@pointwise
def arcsinh(x: Term) -> Any:
    size = abs(x)
    moderate = f.log1p(size + size * size / (1 + f.sqrt(1 + size * size)))
    return f.sign(x) * f.where(size > _LARGE, f.log(size) + math.log(2), moderate)


@pointwise
def arccosh(x: Term) -> Any:
    return f.where(x > _LARGE, f.log(x) + math.log(2), f.log1p(x - 1 + f.sqrt(x - 1) * f.sqrt(x + 1)))


@pointwise
def arctanh(x: Term) -> Any:
    return 0.5 * (f.log1p(x) - f.log1p(-x))


def _unit_clip(x: Term) -> Term:
    return f.minimum(f.maximum(x, 0), 1)
