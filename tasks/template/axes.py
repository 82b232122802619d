"""Axis handles, and the ways in which a template may name an axis or a stage."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, TypeAlias

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.nodes import Tensor, Var
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.schedule.recorder import LoopHandle
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.trace import Handle


@dataclass(frozen=True, slots=True, eq=False)
class Axis:
    """Stands for a loop while knobs are defined. The axes that `define_*` returns have no known extent."""

    extent: int | None = None
    source: Any = field(default=None, repr=False)  # what it was made from


AxisLike: TypeAlias = Axis | LoopHandle | Term | Var | int


def new_axis(source: AxisLike) -> Axis:
    node = source.node if isinstance(source, Term) else source
    if isinstance(node, Axis | LoopHandle):
        return Axis(node.extent, source)
    if isinstance(node, Var):
        return Axis(None if node.extent is None else node.extent.constant, source)
    if isinstance(source, Term):  # a symbolic extent, such as n + 1
        return Axis(None, source)
    if isinstance(source, Integral) and not isinstance(source, bool) and int(source) >= 1:
        return Axis(int(source), source)
    raise InputError(f"{source!r} is not an axis: pass a positive extent, a loop, a tensor's axis or a handle")


def position_of(knob: str, wanted: AxisLike, axes: Sequence[AxisLike]) -> int:
    """Where `wanted` stands among `axes`: as itself, or else as the loop or axis that a handle was made from."""
    found = [position for position, axis in enumerate(axes) if axis is wanted]
    found += [position for position, axis in enumerate(axes) if _origin(axis) is _origin(wanted)]
    if not found:
        raise InputError(f"knob {knob!r}: {wanted!r} is not among the axes to reorder; add it to them")
    return found[0]


def as_block(sch: Schedule, stage: Handle | Tensor | str) -> Handle:
    return stage if isinstance(stage, Handle) else sch.get_block(stage)


def as_loop(sch: Schedule, stage: Handle | Tensor | str, axis: AxisLike) -> LoopHandle:
    """A loop as it is, or the loop of `stage` that runs over one of its tensor's axes."""
    while isinstance(axis, Axis) and axis.source is not None:
        axis = axis.source
    if isinstance(axis, LoopHandle):
        return axis
    block = as_block(sch, stage)
    record = sch.get(block)
    roots = dict(zip(record.tensor.axes + record.reduce_axes, record.roots, strict=False))
    loop = roots.get(_origin(axis))
    if loop not in record.loops:
        raise InputError(f"{axis!r} is not a loop of {record.name}: pass one from sch.get_loops or an earlier apply")
    handle: LoopHandle = sch.get_loops(block)[record.loops.index(loop)]
    return handle


def _origin(axis: AxisLike) -> object:
    """The one object behind all the handles of a loop or an axis."""
    if isinstance(axis, Axis):
        return axis if axis.source is None or isinstance(axis.source, Integral) else _origin(axis.source)
    if isinstance(axis, LoopHandle):
        return axis.loop
    return axis.node if isinstance(axis, Term) else axis
