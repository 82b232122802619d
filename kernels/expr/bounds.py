"""The checks that a stage passes when it is defined or loaded: above all, no read can leave its tensor."""

from collections.abc import Iterable
from functools import cache, lru_cache
from itertools import product
from math import prod
from typing import Any, TypeAlias

import numpy as np

from tilewright.kernels.errors import DefinitionError
from tilewright.kernels.expr.dtypes import identity
from tilewright.kernels.expr.forms import check_form, previous_in, scatter_fill
from tilewright.kernels.expr.nodes import (
    Binary,
    Const,
    Expr,
    Form,
    Holds,
    Index,
    LoopResult,
    Monoid,
    Read,
    Reducer,
    Scan,
    Scatter,
    Tensor,
    Unary,
    Var,
    parts_of,
    result_type,
)
from tilewright.kernels.expr.normal import normal_body
from tilewright.kernels.expr.printing import format_expr
from tilewright.kernels.expr.ranged import starting_value
from tilewright.kernels.expr.walk import (
    Path,
    allow_recursion,
    depth,
    free_variables,
    inputs_of,
    paths_to_nodes,
    reads,
    replace,
)
from tilewright.kernels.index.affine import ZERO, Affine
from tilewright.kernels.index.prove import provable

_Cases: TypeAlias = tuple[tuple[Affine, ...], ...]  # in each alternative, the indices that are at least zero

_MOST_POINTS_ENUMERATED = 1 << 24
_MOST_CASES = 64
_GUARD_OR_CLAMP = "Guard the read with tw.where, clamp the index with tw.minimum and tw.maximum, or shrink the output."
MAX_DEPTH = 2000


def _check_reads(tensor: Tensor) -> None:
    """Gathered indices are left to the check that the kernel makes when it runs."""
    body = normal_body(tensor)
    paths = paths_to_nodes(body)
    for node in reads(body):
        for dimension, (index, extent) in enumerate(zip(node.indices, node.tensor.extents, strict=True)):
            if not isinstance(index, Index):
                if extent == ZERO:
                    raise DefinitionError(f"stage {tensor.name} gathers from {node.tensor!r}, which is empty")
                continue
            escapes = (_escape(index.value, extent, path) for path in paths[node])
            if reach := next(filter(None, escapes), None):
                remedy = _GUARD_OR_CLAMP
                if (index.value.constant or 0) < 0:
                    remedy = f"An index does not count from the end: write {extent + index.value} for that element."
                raise DefinitionError(
                    f"stage {tensor.name} reads {format_expr(node)} out of bounds: index {dimension}, `{index.value}`, "
                    f"{reach}, but {node.tensor.name} allows 0 to {extent - 1} there. {remedy}"
                )


def is_always_inside(read: Read) -> bool:
    """Whether a read in normal form needs no guard."""
    pairs = zip(read.indices, read.tensor.extents, strict=True)
    return all(isinstance(i, Index) and provable(i.value) and provable(extent - i.value - 1) for i, extent in pairs)


def _escape(index: Affine, extent: Affine, path: Path) -> str | None:
    """Words for the range of `index` if it may leave `range(extent)`."""
    if index.lo >= 0 and index.hi < extent.lo:
        return None
    # An axis has at least one value, which says something about the sizes in its extent.
    sizes = [var.extent - 1 for var in index.variables if var.extent is not None and var.extent.terms]
    claims = (index, extent - index - 1)
    for guards in (path[-1:], path):  # the nearest condition usually suffices, and a long path has many cases
        if all(provable(claim, [*case, *sizes]) for case in _cases(guards) for claim in claims):
            return None
    values = _values_taken(index, path)
    if values is None:
        bounded = index.hi < np.inf and index.lo > -np.inf
        return f"ranges from {index.lo} to {index.hi}" if bounded else "cannot be shown to stay in range at every size"
    if values.size == 0 or (values.min() >= 0 and values.max() < extent.lo):
        return None
    return f"ranges from {values.min()} to {values.max()}"


def _cases(path: Path) -> _Cases:
    cases: _Cases = ((),)
    for condition, truth in path:
        cases = _both(cases, _alternatives(condition, truth))
    return cases


@lru_cache(maxsize=1024)  # conditions share their parts
def _alternatives(condition: Expr, truth: bool) -> _Cases:
    match condition:
        case Unary(op="~"):
            return _alternatives(condition.operand, not truth)
        case Binary(op="&" | "|"):
            left, right = _alternatives(condition.left, truth), _alternatives(condition.right, truth)
            return _both(left, right) if (condition.op == "&") == truth else _distinct(left + right)
        case Holds():
            fact = condition.value if truth else -condition.value - 1
            # `i != 0` splits into i < 0 and i > 0; the first cannot happen.
            return () if provable(-fact - 1) else ((fact,),)
    return ((),)


def _both(left: _Cases, right: _Cases) -> _Cases:
    if len(left) * len(right) > _MOST_CASES:
        return left
    return _distinct(tuple(dict.fromkeys(a + b)) for a, b in product(left, right))


def _distinct(cases: Iterable[tuple[Affine, ...]]) -> _Cases:
    return tuple(dict.fromkeys(cases))


def _values_taken(index: Affine, path: Path) -> np.ndarray | None:
    """Every value that `index` takes on the path, if there are few enough points to try them all."""
    related = [(c, truth) for c, truth in path if not free_variables(c).isdisjoint(index.variables)]
    variables = list(index.variables.union(*[free_variables(condition) for condition, _ in related]))
    if prod(var.hi + 1 for var in variables) > _MOST_POINTS_ENUMERATED:
        return None
    if any(var.extent is None or var.extent.terms for var in variables):
        return None
    grid = dict(zip(variables, np.ix_(*[np.arange(int(var.hi) + 1) for var in variables]), strict=True))

    @cache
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


def checked_tensor(
    name: str,
    axes: tuple[Var, ...],
    body: Expr,
    reducer: Reducer | None = None,
    reduce_axes: tuple[Var, ...] = (),
    form: Form | None = None,
) -> Tensor:
    """A computed tensor from its parts, once they pass every check."""
    check_depth(body, name)
    for stray in free_variables(body) - {*axes, *reduce_axes}:
        if stray.kind not in ("size", "step"):
            remedy = f"wrap it in tw.sum(..., axis={stray})" if stray.kind == "reduce" else "use its own axes"
            raise DefinitionError(f"stage {name} uses the axis {stray}, which it does not run over: {remedy}")
    extents = tuple(axis.extent for axis in axes if axis.extent is not None)
    dtype = result_type(reducer, body)
    if empty := [axis for axis in (*axes, *reduce_axes) if axis.extent == ZERO]:
        if isinstance(form, Scatter) and set(empty) <= {axes[dimension] for dimension in form.dimensions}:
            raise DefinitionError(f"stage {name} scatters into an empty dimension, so every index is out of range")
        nothing = scatter_fill(form, dtype) if isinstance(form, Scatter) else starting_value(reducer or "sum", dtype)
        nothing = parts_of(nothing)[reducer.pick] if isinstance(reducer, Monoid) else nothing
        return Tensor(name, extents, dtype, axes, nothing)
    if isinstance(form, LoopResult):
        if form.step.extent == ZERO:
            state = next(state for state, update in form.updates if update is reads(body)[0].tensor)
            return checked_tensor(name, axes, Read(inputs_of(state)[0], axes))
        form = LoopResult(form.step, tuple(pair for pair in form.updates if not pair[0].is_empty), form.stacked)
    tensor = Tensor(name, extents, dtype, axes, body, reducer, reduce_axes, form)
    check_form(tensor)
    _check_reads(tensor)
    if isinstance(form, Scan) and (previous := previous_in(body)):  # it is read whatever conditions stand round it
        checked_tensor(name, axes[: form.axis] + axes[form.axis + 1 :], previous[0].initial)
    if unreached := [read for read in reads(body) if read.tensor.is_empty]:
        body = replace(body, {read: Const(identity("sum", read.dtype), read.dtype) for read in unreached})
        return Tensor(name, extents, dtype, axes, body, reducer, reduce_axes, form)
    return tensor


def check_depth(body: Expr, name: str) -> None:
    levels = depth(body)
    if levels > MAX_DEPTH:
        raise DefinitionError(
            f"stage {name} is nested {levels} deep, above the limit of {MAX_DEPTH}: "
            "use a reduction, or break it into several stages"
        )
    allow_recursion(levels)
