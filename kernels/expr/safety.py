"""The check, at definition, that no read can leave its tensor."""

from itertools import product
from math import prod
from typing import Any

import numpy as np

from tilewright.kernels.errors import DefinitionError
from tilewright.kernels.expr.nodes import Binary, Const, Expr, Holds, Index, Read, Tensor, Unary
from tilewright.kernels.expr.normal import implied_facts, normal_body
from tilewright.kernels.expr.printing import format_expr
from tilewright.kernels.expr.walk import Path, free_variables, guarded_nodes
from tilewright.kernels.index.affine import Affine
from tilewright.kernels.index.prove import provable

_MOST_POINTS_ENUMERATED = 1 << 24
_MOST_CASES = 64


def check_reads(tensor: Tensor) -> None:
    """Gathered indices are left to the check that the kernel makes when it runs."""
    for node, path in guarded_nodes(normal_body(tensor)):
        if not isinstance(node, Read):
            continue
        for dimension, (index, extent) in enumerate(zip(node.indices, node.tensor.extents, strict=True)):
            if isinstance(index, Index) and (reach := _escape(index.value, extent, path)):
                raise DefinitionError(
                    f"stage {tensor.name} reads {format_expr(node)} out of bounds: index {dimension}, `{index.value}`, "
                    f"{reach}, but {node.tensor.name} allows 0 to {extent - 1} there. Guard the read with tw.where, "
                    "clamp the index with tw.minimum and tw.maximum, or shrink the output."
                )


def _escape(index: Affine, extent: Affine, path: Path) -> str | None:
    """Words for the range of `index` if it may leave `range(extent)`."""
    if index.lo >= 0 and index.hi < extent.lo:
        return None
    # An axis has at least one value, which says something about the sizes in its extent.
    sizes = [var.extent - 1 for var in index.variables if var.extent is not None and var.extent.terms]
    claims = (index, extent - index - 1)
    if all(provable(claim, case + sizes) for case in _cases(path) for claim in claims):
        return None
    values = _values_taken(index, path)
    if values is None:
        bounded = index.hi < np.inf and index.lo > -np.inf
        return f"ranges from {index.lo} to {index.hi}" if bounded else "cannot be shown to stay in range at every size"
    if values.size == 0 or (values.min() >= 0 and values.max() < extent.lo):
        return None
    return f"ranges from {values.min()} to {values.max()}"


def _cases(path: Path) -> list[list[Affine]]:
    """The conditions of a path as alternatives, each a list of facts."""
    cases: list[list[Affine]] = [[]]
    for condition, truth in path:
        cases = _conjoin(cases, _alternatives(condition, truth))
    return cases


def _alternatives(condition: Expr, truth: bool) -> list[list[Affine]]:
    match condition:
        case Unary(op="~"):
            return _alternatives(condition.operand, not truth)
        case Binary(op="&" | "|"):
            left, right = _alternatives(condition.left, truth), _alternatives(condition.right, truth)
            return _conjoin(left, right) if (condition.op == "&") == truth else left + right
    facts = list(implied_facts(condition, truth))
    # `i != 0` splits into i < 0 and i > 0; the first cannot happen.
    return [] if any(provable(-fact - 1) for fact in facts) else [facts]


def _conjoin(left: list[list[Affine]], right: list[list[Affine]]) -> list[list[Affine]]:
    return left if len(left) * len(right) > _MOST_CASES else [a + b for a, b in product(left, right)]


def _values_taken(index: Affine, path: Path) -> np.ndarray | None:
    """Every value that `index` takes on the path, if there are few enough points to try them all."""
    related = [(c, truth) for c, truth in path if not free_variables(c).isdisjoint(index.variables)]
    variables = list(index.variables.union(*[free_variables(condition) for condition, _ in related]))
    if prod(var.hi + 1 for var in variables) > _MOST_POINTS_ENUMERATED:
        return None
    if any(var.extent is None or var.extent.terms for var in variables):
        return None
    grid = dict(zip(variables, np.ix_(*[np.arange(int(var.hi) + 1) for var in variables]), strict=True))

    def possible(condition: Expr, truth: bool) -> Any:
        match condition:
            case Holds():
                return (condition.value.evaluate(grid) >= 0) == truth
            case Const():
                return bool(condition.value) == truth
            case Unary(op="~"):
                return possible(condition.operand, not truth)
            case Binary(op="&" | "|"):
                left, right = possible(condition.left, truth), possible(condition.right, truth)
                return left & right if (condition.op == "&") == truth else left | right
        return True  # it depends on data

    reached = np.ones([int(var.hi) + 1 for var in variables], dtype=bool)
    with np.errstate(divide="ignore"):
        for condition, truth in related:
            reached &= possible(condition, truth)
        return np.asarray(np.broadcast_to(index.evaluate(grid), reached.shape)[reached])
