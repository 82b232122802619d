"""Inputs for a workload: random ones that suit its expression, or the user's own."""

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod

import numpy as np
from numpy.typing import ArrayLike

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.dtypes import is_float, is_unsigned
from tilewright.kernels.expr.nodes import Binary, Const, Expr, Read, Select, Tensor, Unary
from tilewright.kernels.expr.walk import children, postorder
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.reference.expected import Array

Span = tuple[float, float]  # the least and the greatest value of an input

_PERIOD = 4_194_301  # a larger input repeats; the period is prime so that no stride or tile size hides behind it
_SMALL = 1 / 16
_INDEX_SPANS = ((0, 1.0), (1, 1.0), (0, 0.5), (1, 0.5), (0, 0.0))  # the least index, and the share of the extent


def random_inputs(workload: Workload, seed: int) -> Iterator[list[Array]]:
    """Sets of inputs, the most searching first: mixed signs, then positive where a domain asks for it, then small."""
    restricted, extents = _roles(workload)
    tried = set()
    for scale, positive, (least, share) in product((1, _SMALL), (False, True), _INDEX_SPANS):
        spans = tuple(
            (least, max(least, min(int(share * (extents[tensor] - 1)), np.iinfo(tensor.dtype).max)))
            if tensor in extents
            else _span(tensor.dtype, scale, positive and tensor in restricted)
            for tensor in workload.inputs
        )
        if spans not in tried:
            tried.add(spans)
            rng = np.random.default_rng(seed)
            yield [
                _draw(rng, workload.shape_of(tensor), tensor.dtype, span, tensor in extents)
                for tensor, span in zip(workload.inputs, spans, strict=True)
            ]


def checked_arrays(workload: Workload, tensors: Sequence[Tensor], given: Sequence[ArrayLike], role: str) -> list[Array]:
    """The user's arrays for `tensors`, each contiguous and of its tensor's type."""
    if not isinstance(given, list | tuple) or len(given) != len(tensors):
        raise InputError(f"{workload.name} needs a list of {len(tensors)} {role}s: {', '.join(map(repr, tensors))}")
    arrays = []
    for tensor, each in zip(tensors, given, strict=True):
        try:
            array = np.asarray(each)
        except (TypeError, ValueError) as error:
            raise InputError(f"the {role} {tensor.name} is not an array: {error}") from None
        shape = workload.shape_of(tensor)
        if array.shape != shape or array.dtype.kind not in ("biuf" if is_float(tensor.dtype) else "biu"):
            raise InputError(
                f"the {role} {tensor.name} must be {tensor.dtype}{list(shape)}, not {array.dtype}{list(array.shape)}"
            )
        with np.errstate(over="ignore"):
            arrays.append(np.asarray(array, tensor.dtype, order="C"))
        if role == "input" and not is_float(tensor.dtype) and not np.array_equal(array, arrays[-1]):
            raise InputError(f"the input {tensor.name} has values that do not fit in {tensor.dtype}")
    return arrays


def _span(dtype: str, scale: float, positive: bool) -> Span:
    if is_float(dtype):
        return scale * (_SMALL if positive else -1), scale
    highest = int(scale * min(np.iinfo(dtype).max, 1023))
    return 1 if positive else 0 if is_unsigned(dtype) else -highest - 1, highest


def _draw(rng: np.random.Generator, shape: tuple[int, ...], dtype: str, span: Span, indices: bool) -> Array:
    count = min(prod(shape), _PERIOD)
    values: Array
    if is_float(dtype):
        values = rng.uniform(*span, count)
    else:
        values = rng.integers(int(span[0]), int(span[1]), count, endpoint=True)
        if not indices and span[0] <= 0:  # small values too, for masks and labels
            values >>= rng.integers(8, size=count, dtype=np.int8)
    array = np.resize(values.astype(dtype), shape)
    if indices:  # a sample of the outputs holds both ends, so it meets the extremes
        array.flat[0], array.flat[-1] = span
    return array


def _roles(workload: Workload) -> tuple[set[Tensor], dict[Tensor, int]]:
    """The tensors that reach a logarithm, root, divisor or index; and for integers that reach an index, its extent."""
    restricted: set[Expr | Tensor] = set()
    extents: dict[Expr | Tensor, int] = {}

    def inherit(user: Expr | Tensor, source: Expr | Tensor) -> None:
        if user in restricted:
            restricted.add(source)
        if user in extents and not is_float(source.dtype):
            extents[source] = min(extents[user], extents.get(source, extents[user]))

    for tensor in reversed(workload.tensors):
        if tensor.body is None:
            continue
        inherit(tensor, tensor.body)
        for node in reversed(postorder(tensor.body)):
            operands = children(node)
            match node:
                case Read():
                    inherit(node, node.tensor)
                    restricted.update(operands)
                    for index, extent in zip(operands, workload.shape_of(node.tensor), strict=True):
                        extents[index] = min(extent, extents.get(index, extent))
                    continue
                case Select():
                    operands = operands[1:]
                case Unary(op="log" | "sqrt"):
                    restricted.add(node.operand)
                case Binary(op="/" | "//" | "%"):
                    restricted.add(node.right)
                case Binary(op="**") if not (isinstance(node.right, Const) and node.right.value % 1 == 0):
                    restricted.add(node.left)
            for operand in operands:
                inherit(node, operand)
    inputs = workload.inputs
    return {x for x in inputs if x in restricted}, {x: extents[x] for x in inputs if x in extents}
