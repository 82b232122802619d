"""Passes that replace tensors by cheaper ones of the same meaning."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.kernels.expr.dtypes import is_float
from tilewright.kernels.expr.nodes import Binary, Const, Expr, Read, Tensor, Unary, Var
from tilewright.kernels.expr.terms import extent_term
from tilewright.kernels.expr.walk import inputs_of, reads, rewrite
from tilewright.kernels.expr.walk import replace as substituted
from tilewright.kernels.graph.graph import TensorGraph, redirected
from tilewright.kernels.graph.narrow import is_calibrated
from tilewright.kernels.graph.structure import (
    Alias,
    Kind,
    elements,
    factors,
    gathered,
    is_symbolic,
    kind_of,
    readings,
    varies_by_step,
    window_axes,
)
from tilewright.kernels.index.affine import ONE, ZERO, Affine, affine
from tilewright.kernels.ops import elementwise, layout


def fold_constants(graph: TensorGraph) -> None:
    """What is the same in every call becomes an array, and what follows from the sizes alone an expression of them."""

    def rule(tensor: Tensor) -> Tensor | None:
        if tensor.body is None:
            return None
        varies = is_symbolic(tensor) or varies_by_step(tensor) or any(map(graph.sources, inputs_of(tensor)))
        if varies or (value := graph.folder.value(tensor, guarded=False)) is None:
            return None
        if value.dtype == object and is_float(tensor.dtype):
            return None
        if value.dtype == object:
            sizes = [extent_term(each) if isinstance(each, Affine) else each.item() for each in value.flat]
            return layout.array(tensor.shape, sizes, tensor.dtype)
        if value.size > 1 and not any(value.strides):
            return layout.full(tensor.shape, value.flat[0].item(), tensor.dtype)
        return graph.constant(value)

    graph.rewrite(rule)
    graph.folder.values.clear()


def inline_scalars(graph: TensorGraph) -> None:
    """A constant of one element becomes a number in its readers. Dividing by a power of two is then a product."""

    def rule(tensor: Tensor) -> Tensor | None:
        if tensor.body is None or isinstance(tensor, Alias):
            return None
        scalars = {x for x in inputs_of(tensor) if x in graph.constants and elements(x) == 1}
        scalars -= gathered(tensor)
        if scalars and is_calibrated(tensor):  # layers that differ only in those share a kernel, but a 0 saves work
            scalars = {x for x in scalars if not is_float(x.dtype) and not graph.constants[x].any()}

        def change(node: Expr) -> Expr:
            match node:
                case Read(tensor=x) if x in scalars:
                    return Const(graph.constants[x].item(), x.dtype)
                case Binary(op="/", right=Const(value=divisor)) if _has_exact_reciprocal(divisor, node.dtype):
                    return Binary("*", node.left, Const(1 / divisor, node.dtype), node.dtype)
            return node

        body = rewrite(tensor.body, change)
        return None if body is tensor.body else replace(tensor, body=body)

    graph.rewrite(rule)


def _has_exact_reciprocal(value: float, dtype: str) -> bool:
    mantissa, exponent = math.frexp(value)
    return dtype in ("float32", "float64") and abs(mantissa) == 0.5 and abs(exponent) < 100


def fold_batch_norms(graph: TensorGraph) -> None:
    """A normalisation of a convolution's channels by constant statistics becomes part of its weights and bias."""

    def rule(tensor: Tensor) -> Tensor | None:
        match tensor.body:
            case Binary("+", Binary("*", Binary("/", Binary("-", Read(x), mean), Unary("sqrt", sum_)), gamma), beta):
                if not isinstance(sum_, Binary) or sum_.op != "+" or x.extents != tensor.extents or x.ndim < 3:
                    return None
                parts = [_by_channel(graph, tensor, part) for part in (mean, sum_.left, sum_.right, gamma, beta)]
            case _:
                return None
        conv, bias = x, np.zeros(())
        if isinstance(x.body, Binary) and x.body.op == "+" and isinstance(x.body.left, Read) and kind_of(x) is Kind.MAP:
            conv, bias = x.body.left.tensor, _by_channel(graph, x, x.body.right)
        operands = factors(conv)
        if operands is None or any(part is None for part in (*parts, bias)) or conv.extents != x.extents:
            return None
        weights, places = operands[1]
        alone = len(graph.readers[x]) == len(graph.readers[conv]) == 1 and kind_of(tensor) is Kind.MAP
        if not alone or not window_axes(conv) or weights not in graph.constants or places[0] != affine(conv.axes[1]):
            return None
        centre, variance, eps, factor, shift = parts
        with np.errstate(all="ignore"):
            scale = factor / np.sqrt(variance + eps)
            scaled = (graph.constants[weights] * scale.reshape(-1, *[1] * (weights.ndim - 1))).astype(x.dtype)
            offset = np.broadcast_to(bias * scale + (shift - centre * scale), weights.shape[:1]).astype(x.dtype)
        if not (np.isfinite(scaled).all() and np.isfinite(offset).all()):
            return None
        result = redirected(conv, {weights: graph.constant(scaled)})
        result = elementwise.bias_add(result, graph.constant(offset), axis=1)
        graph.add([result], graph.origins[conv])
        return result

    graph.rewrite(rule)


def _by_channel(graph: TensorGraph, tensor: Tensor, node: Expr) -> Any:
    """The float64 values of `node`, if it is a number or a constant that follows axis 1 alone."""
    if isinstance(node, Const):
        return np.asarray(node.value, "float64")
    if not isinstance(node, Read) or node.tensor not in graph.constants:
        return None
    axes = {index for index in node.indices if isinstance(index, Var) and index.extent != ONE}
    return graph.constants[node.tensor].astype("float64").ravel() if axes <= {tensor.axes[1]} else None


def hoist_scales(graph: TensorGraph) -> None:
    """Exporters scale queries and keys after a transposition. Before it, the scale joins the kernel that makes them."""

    def rule(tensor: Tensor) -> Tensor | None:
        match tensor.body:
            case Binary("*", Read(x), Const() as factor) if is_float(x.dtype) and x.extents == tensor.extents:
                if kind_of(tensor) is not Kind.MAP or not any(map(factors, graph.readers[tensor])):
                    return None
            case _:
                return None
        views = []
        while kind_of(x) is Kind.VIEW and len(graph.readers[x]) == 1 and inputs_of(x):
            views.append(x)
            (x,) = inputs_of(x)
        if not views or x.body is None or len(graph.readers[x]) > 1 or elements(x) != elements(tensor):
            return None
        result = elementwise.scale(x, factor=factor.value)
        for view in reversed(views):
            result, x = redirected(view, {x: result}), view
        return result

    graph.rewrite(rule)


def defer_softmax_scales(graph: TensorGraph) -> None:
    """A product with a softmax normalises its results, of which attention has fewer than it has weights."""

    def rule(tensor: Tensor) -> Tensor | None:
        if not factors(tensor) or not isinstance(tensor.body, Binary) or not isinstance(tensor.body.left, Read):
            return None
        weights, at = tensor.body.left.tensor, tensor.body.left.indices
        match weights.body:
            case Binary("*", Read(powers) as first, Read(scale) as second) if first.indices == weights.axes:
                if len(graph.readers[weights]) > 1 or not _normalizes(scale, powers):
                    return None
            case _:
                return None
        row = substituted(second, dict(zip(weights.axes, at, strict=True)))
        if powers.extents != weights.extents or not isinstance(row, Read) or set(row.indices) & set(tensor.reduce_axes):
            return None
        if not all(isinstance(index, Var | Const) for index in row.indices):
            return None
        mixed = redirected(tensor, {weights: powers})
        body = Binary("*", Read(mixed, tensor.axes), row, tensor.dtype)
        return Tensor("normalized", tensor.extents, tensor.dtype, tensor.axes, body)

    graph.rewrite(rule)


def _normalizes(scale: Tensor, powers: Tensor) -> bool:
    """Whether `scale` is 1 over a sum of `powers`, which are exponentials of differences from a maximum."""
    match scale.body, powers.body:
        case Binary("/", Const(1), Read(total)), Unary("exp", Binary("-", Read(x), Read(largest))):
            sums = total.reducer == "sum" and isinstance(total.body, Read) and total.body.tensor is powers
            return sums and largest.reducer == "max" and inputs_of(largest) == [x]
    return False


def order_windows(graph: TensorGraph) -> None:
    """Images will lie channels-last, so a window sums its channels innermost, and constant weights are laid out so."""

    def rule(tensor: Tensor) -> Tensor | None:
        operands, sliding = factors(tensor), window_axes(tensor) if tensor.reducer else set()
        if not operands or not sliding or tensor.body is None:
            return None
        reduced = tuple(sorted(tensor.reduce_axes, key=lambda axis: axis not in sliding))
        body, (weights, places) = tensor.body, operands[1]
        if (
            weights in graph.constants
            and [each.source for each in readings(tensor)].count(weights) == 1
            and weights is not operands[0].source
        ):
            depth = {affine(axis): place for place, axis in enumerate((*reduced, *tensor.axes))}
            order = sorted(range(weights.ndim), key=lambda axis: depth.get(places[axis] or ZERO, len(reduced) - 0.5))
            old = next(read for read in reads(body) if read.tensor is weights)
            moved = graph.constant(graph.constants[weights].transpose(order))
            body = substituted(body, {old: Read(moved, tuple(old.indices[axis] for axis in order))})
        return replace(tensor, body=body, reduce_axes=reduced)

    graph.rewrite(rule)
