"""The functions of the expression language. They shadow Python's `abs`, `sum`, `max` and `min` on purpose."""

from typing import Any

from tilewright.kernels.errors import DefinitionError
from tilewright.kernels.expr.nodes import Reduce, Reducer, Select, Unary, Var
from tilewright.kernels.expr.terms import Term, as_condition, as_float, as_number, binary, unify


def where(condition: Any, then: Any, otherwise: Any) -> Term:
    """`then` where `condition` holds, else `otherwise`. Only the chosen arm reads memory."""
    first, second, weak = unify(then, otherwise)
    return Term(Select(as_condition(condition, "tw.where"), first, second, first.dtype), weak)


def maximum(left: Any, right: Any) -> Term:
    """The larger of two values or indices; NaN if either is."""
    return binary("max", left, right)


def minimum(left: Any, right: Any) -> Term:
    """The smaller of two values or indices; NaN if either is."""
    return binary("min", left, right)


def abs(x: Any) -> Term:
    return as_number(x).__abs__()


def sqrt(x: Any) -> Term:
    return _float_function("sqrt", x)


def exp(x: Any) -> Term:
    return _float_function("exp", x)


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


def sum(value: Any, axis: Any) -> Term:
    """The sum over one `tw.reduce_axis` or a list of them, in the type of `value` and in any order."""
    return _reduction("sum", value, axis)


def max(value: Any, axis: Any) -> Term:
    """The largest value over one `tw.reduce_axis` or a list of them."""
    return _reduction("max", value, axis)


def min(value: Any, axis: Any) -> Term:
    """The smallest value over one `tw.reduce_axis` or a list of them."""
    return _reduction("min", value, axis)


def _float_function(name: str, x: Any) -> Term:
    term = as_float(x)
    return Term(Unary(name, term.node, term.node.dtype), term.weak)


def _reduction(reducer: Reducer, value: Any, axis: Any) -> Term:
    axes: list[Var] = []
    for given in axis if isinstance(axis, list | tuple) else [axis]:
        node = given.node if isinstance(given, Term) else None
        if not isinstance(node, Var) or node.kind != "reduce":
            hint = "" if reducer == "sum" else f"; to compare two values, write tw.{reducer}imum"
            raise DefinitionError(f"tw.{reducer} reduces over a tw.reduce_axis, which `{given}` is not{hint}")
        if node in axes:
            raise DefinitionError(f"tw.{reducer} lists the axis {node} twice: list it once")
        axes.append(node)
    term = as_number(value)
    return Term(Reduce(reducer, term.node, tuple(axes), term.node.dtype), term.weak) if axes else term
