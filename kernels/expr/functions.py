"""The functions of the expression language. They shadow Python's `abs`, `round`, `sum`, `max` and `min` on purpose."""

from typing import Any

from tilewright.kernels.errors import DefinitionError
from tilewright.kernels.expr.dtypes import BOOL, is_float, is_unsigned
from tilewright.kernels.expr.nodes import Reduce, Reducer, Select, Unary, Var
from tilewright.kernels.expr.terms import Term, are_booleans, as_condition, as_float, as_number, as_term, binary, unify


def where(condition: Any, then: Any, otherwise: Any) -> Term:
    """`then` where `condition` holds, else `otherwise`. Only the chosen arm reads memory."""
    test = as_condition(condition, "tw.where")
    if are_booleans(then, otherwise):
        return Term(Select(test, as_term(then).node, as_term(otherwise).node, BOOL))
    first, second, weak = unify(then, otherwise)
    return Term(Select(test, first, second, first.dtype), weak)


def maximum(left: Any, right: Any) -> Term:
    """The larger of two values or indices; NaN if either is."""
    return binary("max", left, right)


def minimum(left: Any, right: Any) -> Term:
    """The smaller of two values or indices; NaN if either is."""
    return binary("min", left, right)


def abs(x: Any) -> Term:
    return as_number(x).__abs__()


def sign(x: Any) -> Term:
    """1, -1 or 0, in the type of `x`; NaN if that is."""
    term = as_number(x)
    return minimum(term, 1) if is_unsigned(term.dtype) else where(term > 0, 1, where(term < 0, -1, abs(term)))


def isnan(x: Any) -> Term:
    term = as_number(x)
    return binary("!=", term, term)


def floor(x: Any) -> Term:
    return _rounding("floor", x)


def ceil(x: Any) -> Term:
    return _rounding("ceil", x)


def round(x: Any) -> Term:
    """To the nearest whole number, and to the even one in a tie."""
    return _rounding("round", x)


def sqrt(x: Any) -> Term:
    return _float_function("sqrt", x)


def exp(x: Any) -> Term:
    return _float_function("exp", x)


def expm1(x: Any) -> Term:
    return _float_function("expm1", x)


def log1p(x: Any) -> Term:
    return _float_function("log1p", x)


def log(x: Any) -> Term:
    return _float_function("log", x)


def tanh(x: Any) -> Term:
    return _float_function("tanh", x)


def erf(x: Any) -> Term:
    return _float_function("erf", x)


def sin(x: Any) -> Term:
    return _float_function("sin", x)


def cos(x: Any) -> Term:
    return _float_function("cos", x)


def atan2(y: Any, x: Any) -> Term:
    """The angle of the point (x, y), from -pi to pi."""
    return binary("atan2", y, x)


def sum(value: Any, axis: Any) -> Term:
    """The sum over one `tw.reduce_axis` or a list of them, in the type of `value` and in any order."""
    return _reduction("sum", value, axis)


def prod(value: Any, axis: Any) -> Term:
    """The product over one `tw.reduce_axis` or a list of them, in the type of `value` and in any order."""
    return _reduction("prod", value, axis)


def max(value: Any, axis: Any) -> Term:
    """The largest value over one `tw.reduce_axis` or a list of them."""
    return _reduction("max", value, axis)


def min(value: Any, axis: Any) -> Term:
    """The smallest value over one `tw.reduce_axis` or a list of them."""
    return _reduction("min", value, axis)


def _rounding(name: str, x: Any) -> Term:
    term = as_term(x)
    return _float_function(name, term) if is_float(term.dtype) else term


def _float_function(name: str, x: Any) -> Term:
    term = as_float(x)
    return Term(Unary(name, term.node, term.node.dtype), term.weak)


def _reduction(reducer: Reducer, value: Any, axis: Any) -> Term:
    axes: list[Var] = []
    for given in axis if isinstance(axis, list | tuple) else [axis]:
        node = given.node if isinstance(given, Term) else None
        if not isinstance(node, Var) or node.kind != "reduce":
            hint = "" if reducer in ("sum", "prod") else f"; to compare two values, write tw.{reducer}imum"
            raise DefinitionError(f"tw.{reducer} reduces over a tw.reduce_axis, which `{given}` is not{hint}")
        if node in axes:
            raise DefinitionError(f"tw.{reducer} lists the axis {node} twice: list it once")
        axes.append(node)
    if reducer in ("max", "min") and are_booleans(value):
        return _reduction(reducer, value.astype("uint8"), axis).astype(BOOL)
    term = as_number(value)
    return Term(Reduce(reducer, term.node, tuple(axes), term.node.dtype), term.weak) if axes else term
