"""Scans whose steps compose, so that the lanes of a vector can run along them."""

from typing import NamedTuple

from tilewright.kernels.expr.dtypes import BOOL, computed_in
from tilewright.kernels.expr.forms import previous_in, running_total
from tilewright.kernels.expr.nodes import Binary, Const, Expr, Previous, Select, Unary
from tilewright.kernels.expr.normal import FALSE, TRUE, negate


class RecurrenceStep(NamedTuple):
    """`op(prev + gain, bound) if keeps else restart`, where no part uses `prev` and any may be missing.

    Two of these in a row make another. Edit distance, time warping and segmented sums all have this shape.
    """

    gain: Expr | None = None
    op: str | None = None  # `min` or `max`
    bound: Expr | None = None
    keeps: Expr = TRUE
    restart: Expr | None = None


def has_lanes_along(body: Expr | None) -> bool:
    return body is not None and (running_total(body) or composable_step(body)) is not None


def composable_step(body: Expr) -> RecurrenceStep | None:
    """None unless `prev` is used once, and meets only additions, one kind of extreme, and choices."""
    if body.dtype == BOOL or computed_in(body.dtype) != body.dtype:
        return None
    match body:
        case Previous():
            return RecurrenceStep()
        case Binary(op="+" | "-" | "min" | "max"):
            first, second = body.left, body.right
        case Select() if not previous_in(body.condition):
            first, second = body.then, body.otherwise
        case _:
            return None
    in_first = bool(previous_in(first))
    inner, other = (first, second) if in_first else (second, first)
    if previous_in(other) or (step := composable_step(inner)) is None:
        return None

    def joined(op: str, part: Expr | None) -> Expr | None:
        return part and Binary(op, part, other, body.dtype)

    if isinstance(body, Select):  # each part stays in its arm, where alone its reads may be in bounds
        chosen = body.condition if in_first else negate(body.condition)
        zero = Const(0, body.dtype)
        keeps = chosen if step.keeps is TRUE else Select(chosen, step.keeps, FALSE, BOOL)
        gain, bound = (part and Select(chosen, part, zero, body.dtype) for part in (step.gain, step.bound))
        return RecurrenceStep(gain, step.op, bound, keeps, Select(chosen, step.restart or zero, other, body.dtype))
    if body.op in ("min", "max"):
        extreme = step._replace(op=body.op, bound=joined(body.op, step.bound) or other)
        return extreme._replace(restart=joined(body.op, step.restart)) if step.op in (None, body.op) else None
    if body.op == "-" and not in_first:
        return None
    gain = joined(body.op, step.gain) or (other if body.op == "+" else Unary("-", other, body.dtype))
    return step._replace(gain=gain, bound=joined(body.op, step.bound), restart=joined(body.op, step.restart))
