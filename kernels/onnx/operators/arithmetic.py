"""Operators that work element by element."""

import math
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from tilewright.kernels.expr import functions as f
from tilewright.kernels.expr.dtypes import is_float
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.onnx.operators.node import Node, Unsupported, converts
from tilewright.kernels.onnx.values import Value, constant, elementwise


def _unit_clip(x: Term) -> Term:
    return f.minimum(f.maximum(x, 0), 1)


def _gelu(x: Term, approximate: str) -> Term:
    if approximate == "tanh":
        return 0.5 * x * (1 + f.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + f.erf(x * math.sqrt(0.5)))


# Each takes the node's inputs by position and its attributes by name.
_FORMULAS: dict[str, Callable[..., Any]] = {
    "Abs": f.abs,
    "Add": operator.add,
    "And": operator.and_,
    "Cos": f.cos,
    "Elu": lambda x, alpha: f.where(x < 0, alpha * (f.exp(x) - 1), x),
    "Equal": operator.eq,
    "Erf": f.erf,
    "Exp": f.exp,
    "Gelu": _gelu,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
    "HardSigmoid": lambda x, alpha, beta: _unit_clip(alpha * x + beta),
    "HardSwish": lambda x: x * _unit_clip(x * (1 / 6) + 0.5),
    "IsNaN": lambda x: x != x,
    "LeakyRelu": lambda x, alpha: f.where(x < 0, alpha * x, x),
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Log": f.log,
    "Max": lambda *xs: reduce(f.maximum, xs),
    "Mean": lambda *xs: reduce(operator.add, xs) / len(xs),
    "Min": lambda *xs: reduce(f.minimum, xs),
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Not": operator.invert,
    "Or": operator.or_,
    "Pow": operator.pow,
    "PRelu": lambda x, slope: f.where(x < 0, slope * x, x),
    "Reciprocal": lambda x: 1 / x,
    "Relu": lambda x: f.maximum(x, 0),
    "Sigmoid": lambda x: 1 / (1 + f.exp(-x)),
    "Sin": f.sin,
    "Sqrt": f.sqrt,
    "Sub": operator.sub,
    "Sum": lambda *xs: reduce(operator.add, xs),
    "Swish": lambda x, alpha: x / (1 + f.exp(-alpha * x)),
    "Tanh": f.tanh,
    "Where": f.where,
    "Xor": operator.ne,
}


@converts(*_FORMULAS)
def formula(node: Node) -> Value:
    name, operands = node.origin.operator, node.operands
    if name == "Pow" and not is_float(node.dtype) and not _is_count(node[1].scalar):
        raise Unsupported("an integer base and an exponent that is not a whole constant")
    if name == "Pow":
        operands[1] = cast(operands[1], node.dtype)
    return elementwise(name.lower(), partial(_FORMULAS[name], **node.attributes), *operands, dtype=node.dtype)


def _is_count(number: float | None) -> bool:
    return number is not None and number >= 0 and number % 1 == 0


def add(a: Value, b: Value) -> Value:
    return elementwise("add", operator.add, a, b)


def multiply(a: Value, b: Value) -> Value:
    return elementwise("mul", operator.mul, a, b)


def divide(a: Value, b: Value) -> Value:
    """Multiplies by the reciprocal where one serves many elements and can neither overflow nor vanish."""
    if not is_float(a.dtype):
        return elementwise("div", _toward_zero, a, b)
    if b.array is not None and b.size == 1 and 2**-100 < abs(b.scalar) < 2**100:
        return multiply(a, constant(1 / b.array, b.dtype))
    if b.name == "sqrt" and b.size < a.size:
        return multiply(a, reciprocal(b))
    return elementwise("div", operator.truediv, a, b)


def reciprocal(x: Value) -> Value:
    return elementwise("reciprocal", _FORMULAS["Reciprocal"], x)


def _toward_zero(a: Term, b: Term) -> Term:
    return f.where((a % b != 0) & ((a < 0) != (b < 0)), a // b + 1, a // b)


def cast(x: Value, dtype: str) -> Value:
    if x.array is not None:
        return constant(x.array.astype(dtype))
    return x if x.dtype == dtype else elementwise("cast", lambda term: term, x, dtype=dtype)


@converts("Div")
def div(node: Node) -> Value:
    return divide(node[0], node[1])


@converts("Cast", "CastLike", "Identity")
def conversion(node: Node) -> Value:
    return cast(node[0], node.dtype)


@converts("Dropout")
def dropout(node: Node) -> Value:
    if node.optional(2) and node.array(2, "training_mode").any():
        raise Unsupported("training mode")
    return node[0]


@converts("Clip")
def clip(node: Node) -> Value:
    x = node[0]
    for position, name, bound in ((1, "min", f.maximum), (2, "max", f.minimum)):
        limit = constant(node.attributes[name], x.dtype) if name in node.attributes else node.optional(position)
        if limit is not None:
            x = elementwise("clip", bound, x, limit)
    return x
