"""Evaluating the nodes of a body, as the user wrote them, at arrays of points. None of the compiler's passes helps."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.kernels.expr.nodes import Binary, Cast, Const, Expr, Read, Select, Tensor, Unary, Var
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.reference import estimate
from tilewright.kernels.reference.estimate import Estimate

Reader = Callable[[Tensor, Sequence[Any]], Estimate]


def evaluate_nodes(
    nodes: Iterable[Expr], axes: Mapping[Var, Any], rank: int, workload: Workload, read: Reader | None = None
) -> dict[Expr, Estimate]:
    """`axes` gives each axis an integer array, and every array here has `rank` dimensions, so that all broadcast."""
    known: dict[Expr, Estimate] = {}
    for node in nodes:
        match node:
            case Const():
                result = Estimate(np.full((1,) * rank, node.value, estimate.carrier(node.dtype)))
            case Var():
                result = Estimate(axes[node] if node in axes else np.full((1,) * rank, workload.sizes[node.name]))
            case Unary():
                result = estimate.unary(node.op, known[node.operand], node.dtype)
            case Binary():
                result = estimate.binary(node.op, known[node.left], known[node.right], node.left.dtype)
            case Cast():
                result = estimate.cast(known[node.operand], node.operand.dtype, node.dtype)
            case Select():
                result = estimate.select(known[node.condition], known[node.then], known[node.otherwise])
            case Read() if read is not None:
                result = _read(node, [known[index] for index in node.indices], rank, workload, read)
            case _:
                raise TypeError(f"the reference cannot evaluate a {type(node).__name__} here")
        known[node] = result
    return known


def _read(node: Read, indices: Sequence[Estimate], rank: int, workload: Workload, read: Reader) -> Estimate:
    """Both arms of a conditional are evaluated everywhere, so an index is clamped where its arm is not chosen."""
    shape = workload.shape_of(node.tensor)
    result = read(node.tensor, [np.clip(index.value, 0, n - 1) for index, n in zip(indices, shape, strict=True)])
    if not indices:
        ones = (1,) * rank
        return Estimate(
            np.reshape(result.value, ones), None if result.error is None else np.reshape(result.error, ones)
        )
    doubts = [index.error for index in indices if index.error is not None]
    return Estimate(result.value, sum(doubts, result.bound)) if doubts else result
