"""Decides the order of each value's axes in memory, and finds the views that are only another name for a buffer."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.kernels.onnx.values import Shape, Value


@dataclass(frozen=True)
class Layout:
    order: Shape  # the axes, outermost first
    rows: int = 0  # how many of those, from the outermost, are one axis of the value's stage
    base: Value | None = None  # for an alias: the value whose memory holds the elements in that order

    def dimensions(self, shape: Shape) -> list[Shape]:
        """The axes that make up each dimension of the value's stage. Those of extent 1 are left out."""
        groups = [self.order[: self.rows], *((axis,) for axis in self.order[self.rows :])]
        return [group for group in groups if prod(shape[axis] for axis in group) > 1] or [()]


def choose_layouts(values: Sequence[Value], runs: dict[Value, list[Value]]) -> dict[Value, Layout]:
    layouts: dict[Value, Layout] = {}
    for anchor, run in runs.items():
        layouts |= dict.fromkeys(run, Layout(anchor.order or tuple(range(anchor.ndim)), anchor.rows))
    for value in values:
        if value not in layouts:
            layouts[value] = _inherited(value, layouts)
    return layouts


def _inherited(value: Value, layouts: dict[Value, Layout]) -> Layout:
    row_major = tuple(range(value.ndim))
    if value.rearrange or value.kind == "output":
        (operand,) = value.operands
        source = layouts[operand]
        base = source.base if operand.kind == "view" else operand
        if value.kind == "output":
            long = [axis for axis in source.order if value.shape[axis] > 1]
            return Layout(row_major, base=base if long == sorted(long) else None)
        order = _rearranged(value, source.order)
        return Layout(row_major) if order is None else Layout(order, base=base)
    alike = [x for x in value.operands if x.ndim == value.ndim and x.kind != "constant" and value.name != "gather"]
    return Layout(layouts[max(alike, key=lambda x: x.size)].order if alike else row_major)


def _rearranged(view: Value, order: Shape) -> Shape | None:
    """The order in which `view` lies in its operand's memory, if it does. NumPy works it out on strides alone."""
    assert view.rearrange is not None
    shape = view.operands[0].shape
    strides = [prod(shape[inner] for inner in order[order.index(axis) + 1 :]) for axis in range(len(shape))]
    try:
        moved = view.rearrange(as_strided(np.empty(1, np.uint8), shape, strides, writeable=False))
    except ValueError:
        return None
    return tuple(sorted(range(moved.ndim), key=lambda axis: (-moved.strides[axis], moved.shape[axis] == 1)))
