"""The values that an integer expression can take."""

from functools import lru_cache
from math import inf
from typing import NamedTuple

from tilewright.kernels.expr.dtypes import BOOL, DTYPES, is_float, is_unsigned
from tilewright.kernels.expr.nodes import Binary, Cast, Const, Expr, Index, Select, Unary
from tilewright.kernels.expr.walk import children, postorder


class Interval(NamedTuple):
    lo: float
    hi: float

    def within(self, other: "Interval") -> bool:
        return other.lo <= self.lo and self.hi <= other.hi

    def times(self, other: "Interval") -> "Interval":
        corners = [x * y if x and y else 0 for x in self for y in other]
        return Interval(min(corners), max(corners))

    @property
    def constant(self) -> int | None:
        return int(self.lo) if self.lo == self.hi else None


_ANY = Interval(-inf, inf)


def type_range(dtype: str) -> Interval:
    if is_float(dtype):
        return _ANY
    count = 2 if dtype == BOOL else 1 << DTYPES[dtype].bits
    return Interval(0, count - 1) if is_unsigned(dtype) else Interval(-count // 2, count // 2 - 1)


def value_range(node: Expr) -> Interval:
    """Of a normal expression. A read may give any value of its type."""
    return _ranges(node)[node][0]


def may_wrap(node: Expr) -> bool:
    """Whether the node's own operation can overflow its type."""
    return _ranges(node)[node][1]


@lru_cache(maxsize=256)
def _ranges(root: Expr) -> dict[Expr, tuple[Interval, bool]]:
    found: dict[Expr, tuple[Interval, bool]] = {}
    for node in postorder(root):
        limits = type_range(node.dtype)
        exact = _ANY if is_float(node.dtype) else _unwrapped(node, [found[child][0] for child in children(node)])
        found[node] = (exact, False) if exact.within(limits) else (limits, True)
    return found


def _unwrapped(node: Expr, operands: list[Interval]) -> Interval:
    match node:
        case Const():
            return Interval(int(node.value), int(node.value))
        case Index():
            return Interval(node.value.lo, node.value.hi)
        case Cast() if node.dtype != BOOL:
            return operands[0]
        case Select():
            return Interval(min(operands[1].lo, operands[2].lo), max(operands[1].hi, operands[2].hi))
        case Unary(op="-"):
            return Interval(-operands[0].hi, -operands[0].lo)
        case Unary(op="abs"):
            return Interval(0, max(-operands[0].lo, operands[0].hi))
        case Binary() if node.dtype != BOOL:
            return _binary(node.op, *operands)
    return _ANY


def _binary(op: str, left: Interval, right: Interval) -> Interval:
    match op, right.constant:
        case "+", _:
            return Interval(left.lo + right.lo, left.hi + right.hi)
        case "-", _:
            return Interval(left.lo - right.hi, left.hi - right.lo)
        case "*", _:
            return left.times(right)
        case "min" | "max", _:
            return Interval(*map(min if op == "min" else max, left, right))
        case "&", _ if max(left.lo, right.lo) >= 0:
            return Interval(0, min(side.hi for side in (left, right) if side.lo >= 0))
        case "%", _ if right.lo > 0:
            return Interval(0, right.hi - 1)
        case "//", int(divisor) if divisor > 0:
            return Interval(left.lo // divisor, left.hi // divisor)
        case ">>", int(shift) if 0 <= shift < 64:
            return Interval(int(left.lo) >> shift, int(left.hi) >> shift)
        case ">>", _ if right.lo >= 0:
            return Interval(min(left.lo, 0), max(left.hi, 0))
    return _ANY
