"""Operators that only move elements."""

import operator
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import numpy as np

from tilewright.kernels.expr import functions as f
from tilewright.kernels.expr.terms import Term, as_term
from tilewright.kernels.onnx.operators.node import Node, Unsupported, axis_of, converts
from tilewright.kernels.onnx.values import Index, Reader, Value, broadcast, constant, copy, reshape, transpose, view


@converts("Flatten", "Reshape", "Unsqueeze")
def reshaping(node: Node) -> Value:
    return reshape(node[0], node.shape())


@converts("Squeeze")
def squeeze(node: Node) -> Value:
    if node.attributes.get("axes") == []:  # an empty attribute counts as none, though not in ONNX's shape inference
        return reshape(node[0], tuple(extent for extent in node[0].shape if extent != 1))
    return reshape(node[0], node.shape())


@converts("Transpose")
def transposing(node: Node) -> Value:
    return transpose(node[0], node.attributes.get("perm", range(node[0].ndim)[::-1]))


@converts("Expand")
def expand(node: Node) -> Value:
    x = node[0]
    return x if x.shape == node.shape() else view("expand", x, node.shape(), lambda index: broadcast(x.shape, index))


def sliced(x: Value, axis: int, picks: range) -> Value:
    if picks == range(x.shape[axis]):
        return x
    shape = _replaced(x.shape, axis, len(picks))
    return view("slice", x, shape, lambda index: _replaced(index, axis, index[axis] * picks.step + picks.start))


def _replaced(items: Sequence[Any], place: int, item: Any) -> tuple[Any, ...]:
    return (*items[:place], item, *items[place + 1 :])


@converts("Slice")
def slicing(node: Node) -> Value:
    x, starts, ends = node[0], node.setting("starts", 1), node.setting("ends", 2)
    axes, steps = node.setting("axes", 3, range(len(starts))), node.setting("steps", 4, [1] * len(starts))
    for given, start, end, step in zip(axes, starts, ends, steps, strict=True):
        axis = axis_of(x, given)
        first = max(start, -x.shape[axis])  # going backwards, Python would take nothing from before the beginning
        x = sliced(x, axis, range(x.shape[axis])[first:end:step])
    return x


@converts("Split")
def split(node: Node) -> list[Value]:
    axis = axis_of(node[0], node.attributes["axis"])
    edges = [0, *accumulate(node.shape(position)[axis] for position in range(len(node.shapes)))]
    return [sliced(node[0], axis, picks) for picks in map(range, edges, edges[1:])]


@converts("Concat")
def concat(node: Node) -> Value:
    parts, axis = [part for part in node.operands if part.size], axis_of(node[0], node.attributes["axis"])
    edges = [0, *accumulate(part.shape[axis] for part in parts)]

    def among(read: Reader, index: Index, first: int, end: int) -> Term:
        if end - first == 1:
            return read(parts[first], _replaced(index, axis, index[axis] - edges[first]))
        middle = (first + end) // 2
        return f.where(index[axis] < edges[middle], among(read, index, first, middle), among(read, index, middle, end))

    if len(parts) == 1:
        return parts[0]
    return Value("move", "concat", node.shape(), node.dtype, tuple(parts), lambda r, i: among(r, i, 0, len(parts)))


def padded(x: Value, margins: Sequence[tuple[int, int]], fill: Value, mode: str = "constant") -> Value:
    if not any(map(any, margins)):
        return x

    def element(read: Reader, index: Index) -> Term:
        inside, source = [], []
        for at, extent, (before, after) in zip(map(as_term, index), x.shape, margins, strict=True):
            inside += [at >= before] if before else []
            inside += [at < extent + before] if after else []
            source.append(_PAD_SOURCES[mode](at - before, extent) if before or after else at)
        if mode != "constant":
            return read(x, source)
        return f.where(reduce(operator.and_, inside), read(x, source), read(fill, [0] * fill.ndim))

    shape = tuple(extent + sum(margin) for extent, margin in zip(x.shape, margins, strict=True))
    return Value("move", "pad", shape, x.dtype, (x, fill), element)


def _reflected(at: Term, extent: int) -> Term:
    period = max(1, 2 * (extent - 1))
    return f.minimum(f.minimum(at % period, period - at % period), extent - 1)


_PAD_SOURCES: dict[str, Any] = {
    "constant": lambda at, _: at,
    "edge": lambda at, extent: f.minimum(f.maximum(at, 0), extent - 1),
    "reflect": _reflected,
    "wrap": operator.mod,
}


@converts("Pad")
def pad(node: Node) -> Value:
    x, widths, mode = node[0], node.setting("pads", 1), node.attributes["mode"]
    if mode not in _PAD_SOURCES:
        raise Unsupported(f"the mode {mode!r}")
    axes = [axis_of(x, axis) for axis in node.setting("axes", 3, range(x.ndim))]
    given = dict(zip(axes, zip(widths[: len(axes)], widths[len(axes) :], strict=True), strict=True))
    margins = [(max(before, 0), max(after, 0)) for before, after in (given.get(axis, (0, 0)) for axis in range(x.ndim))]
    fill = node.optional(2) or constant(node.attributes.get("value", 0), x.dtype)

    def cropped(y: Value) -> Value:
        for axis, (before, after) in given.items():
            y = sliced(y, axis, range(max(-before, 0), y.shape[axis] + min(after, 0)))
        return y

    if 0 in cropped(x).shape:  # negative widths take all of the data, and perhaps some of the padding
        if mode != "constant":
            raise ValueError("its negative pads leave nothing to repeat")
        return cropped(padded(x, margins, fill))
    return padded(cropped(x), margins, fill, mode)


@converts("Gather", "GatherElements")
def gather(node: Node) -> Value:
    data, picks, axis = node[0], node[1], axis_of(node[0], node.attributes["axis"])
    extent, whole_slices = data.shape[axis], node.origin.operator == "Gather"
    if not whole_slices:
        room = _replaced(data.shape, axis, picks.size)
        if picks.ndim != data.ndim or any(map(operator.gt, picks.shape, room)):
            raise ValueError(f"indices of shape {list(picks.shape)} do not fit data of shape {list(data.shape)}")
    if picks.array is not None:
        if np.any((picks.array < -extent) | (picks.array >= extent)):
            raise ValueError(f"an index lies outside the {extent} entries of axis {axis}")
        picks = constant(picks.array % extent)
    if whole_slices and picks.scalar is not None:
        return reshape(sliced(data, axis, range(picks.scalar, picks.scalar + 1)), node.shape())
    if data.kind == "view":  # the kernel checks an index against the tensor in memory, which may be larger
        data = copy(data)

    def element(read: Reader, index: Index) -> Term:
        end = axis + (picks.ndim if whole_slices else 1)
        pick = read(picks, index[axis:end] if whole_slices else index)
        if picks.array is None:
            pick = f.where(pick < 0, pick + extent, pick)
        return read(data, (*index[:axis], pick, *index[end:]))

    return Value("move", "gather", node.shape(), node.dtype, (data, picks), element)
