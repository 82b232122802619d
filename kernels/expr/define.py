"""Defining tensors: `placeholder`, `compute`, `reduce_axis` and `var`."""

import inspect
import sys
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from tilewright.kernels.errors import DefinitionError
from tilewright.kernels.expr.dtypes import BOOL, dtype_name, identity
from tilewright.kernels.expr.nodes import Const, Expr, Read, Reduce, Reducer, Select, Tensor, Var
from tilewright.kernels.expr.normal import as_affine
from tilewright.kernels.expr.safety import check_reads
from tilewright.kernels.expr.terms import Term, as_term, converted
from tilewright.kernels.expr.walk import Path, children, depth, free_variables, postorder, with_children
from tilewright.kernels.index.affine import Affine, affine

MAX_DEPTH = 2000
MAX_RANK = 16
_MAX_EXTENT = 2**48
_FRAMES_PER_LEVEL = 5


def var(name: str = "n") -> Term:
    """A symbolic extent: one kernel then serves every size, which it reads from its arguments."""
    return Term(Var(_name(name)), weak=True)


def reduce_axis(extent: Any, name: str = "k") -> Term:
    """An axis to reduce over, running through `range(extent)`."""
    return Term(Var(_name(name), _extent(extent, f"axis {name}"), "reduce"), weak=True)


def placeholder(shape: Any, dtype: Any = "float32", name: str = "input") -> Tensor:
    """An input tensor."""
    return Tensor(_name(name), _extents(shape, name), dtype_name(dtype))


def compute(shape: Any, fcompute: Callable[..., Any], name: str = "compute") -> Tensor:
    """The tensor whose element at each index is `fcompute(*index)`."""
    extents = _extents(shape, _name(name))
    axes = tuple(Var(axis, n) for axis, n in zip(_axis_names(fcompute, len(extents), name), extents, strict=True))
    result = fcompute(*(Term(axis, weak=True) for axis in axes))
    if result is None or isinstance(result, tuple | list):
        raise DefinitionError(f"the function of stage {name} must return one expression, not {result!r}")
    term = as_term(result)
    if term.dtype == BOOL:
        raise DefinitionError(f'stage {name} is a condition, which no tensor can hold: add .astype("uint8")')
    body = converted(term, term.dtype)
    _check_depth(body, name)
    return _Hoister(name).tensor(name, axes, body)


def checked_tensor(
    name: str, axes: tuple[Var, ...], body: Expr, reducer: Reducer | None = None, reduce_axes: tuple[Var, ...] = ()
) -> Tensor:
    """A computed tensor from its parts, once they pass every check."""
    _check_depth(body, name)
    for stray in free_variables(body) - {*axes, *reduce_axes}:
        if stray.kind != "size":
            remedy = f"wrap it in tw.sum(..., axis={stray})" if stray.kind == "reduce" else "use its own axes"
            raise DefinitionError(f"stage {name} uses the axis {stray}, which it does not run over: {remedy}")
    extents = tuple(axis.extent for axis in axes if axis.extent is not None)
    tensor = Tensor(name, extents, body.dtype, axes, body, reducer, reduce_axes)
    check_reads(tensor)
    return tensor


class _Hoister:
    """Gives each reduction inside an expression a stage of its own, named after the stage that holds it."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.count = 0

    def tensor(self, name: str, axes: tuple[Var, ...], body: Expr) -> Tensor:
        reducer, reduce_axes = None, tuple[Var, ...]()
        while isinstance(body, Reduce) and reducer in (None, body.reducer) and set(body.axes).isdisjoint(reduce_axes):
            reducer, reduce_axes, body = body.reducer, reduce_axes + body.axes, body.operand
        return checked_tensor(name, axes, self._without_reductions(body, axes + reduce_axes), reducer, reduce_axes)

    def _without_reductions(self, root: Expr, scope: tuple[Var, ...]) -> Expr:
        reducing: set[Expr] = set()
        for node in postorder(root):
            if isinstance(node, Reduce) or not reducing.isdisjoint(children(node)):
                reducing.add(node)
        done: dict[tuple[Expr, Path], Expr] = {}

        def visit(node: Expr, path: Path) -> Expr:
            if node not in reducing:
                return node
            if hoisted := done.get((node, ())) or done.get((node, path)):
                return hoisted
            if isinstance(node, Reduce):
                result: Expr = self._hoist(node, path, scope)
            elif isinstance(node, Select):
                condition = visit(node.condition, path)
                then = visit(node.then, (*path, (condition, True)))
                result = Select(condition, then, visit(node.otherwise, (*path, (condition, False))), node.dtype)
            else:
                result = with_children(node, [visit(child, path) for child in children(node)])
            done[node, path] = result
            return result

        return visit(root, ())

    def _hoist(self, node: Reduce, path: Path, scope: tuple[Var, ...]) -> Read:
        operand, nothing = node.operand, Const(identity(node.reducer, node.dtype), node.dtype)
        for condition, truth in reversed(path):  # the guards go along, since they may be what keeps a read in bounds
            then, otherwise = (operand, nothing) if truth else (nothing, operand)
            operand = Select(condition, then, otherwise, node.dtype)
        guarded = Reduce(node.reducer, operand, node.axes, node.dtype)
        used = tuple(axis for axis in scope if axis in free_variables(guarded))
        axes = tuple(Var(axis.name, axis.extent) for axis in used)
        self.count += 1
        name = f"{self.name}.{node.reducer}{self.count if self.count > 1 else ''}"
        return Read(self.tensor(name, axes, _rebind(guarded, dict(zip(used, axes, strict=True)))), used)


def _rebind(root: Expr, axes: dict[Var, Var]) -> Expr:
    """Renames free axes. An inner reduction over one of them keeps it as its own."""
    done = dict[Expr, Expr](axes.items())
    for node in postorder(root):
        if isinstance(node, Reduce) and not axes.keys().isdisjoint(node.axes):
            free = {old: new for old, new in axes.items() if old not in node.axes}
            done[node] = with_children(node, [_rebind(node.operand, free)])
        elif node not in done:
            done[node] = with_children(node, [done[child] for child in children(node)])
    return done[root]


def _check_depth(body: Expr, name: str) -> None:
    levels = depth(body)
    if levels > MAX_DEPTH:
        raise DefinitionError(
            f"stage {name} is nested {levels} deep, above the limit of {MAX_DEPTH}: "
            "use a reduction, or break it into several stages"
        )
    allow_recursion(levels)


def allow_recursion(levels: int) -> None:
    """Some passes recurse over an expression. Python's frames live on the heap, so the limit can safely grow."""
    if levels > 100:
        sys.setrecursionlimit(max(sys.getrecursionlimit(), 1000 + _FRAMES_PER_LEVEL * levels))


def _name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise DefinitionError(f"a name must be a non-empty string, not {name!r}")
    return name


def _extents(shape: Any, name: str) -> tuple[Affine, ...]:
    extents = shape if isinstance(shape, Sequence) and not isinstance(shape, str) else [shape]
    if len(extents) > MAX_RANK:
        raise DefinitionError(f"{name} has {len(extents)} dimensions, above the limit of {MAX_RANK}")
    return tuple(_extent(extent, name) for extent in extents)


def _extent(value: Any, owner: str) -> Affine:
    extent = None
    if isinstance(value, Term):
        extent = as_affine(value.node)
    elif isinstance(value, Integral) and not isinstance(value, bool):
        extent = affine(int(value))
    if extent is None or extent.hi < 1 or any(size.kind != "size" for size in extent.variables):
        raise DefinitionError(f"{owner} has the extent {value!r}: use a positive integer, or an expression of tw.var")
    if extent.lo > _MAX_EXTENT:
        raise DefinitionError(f"{owner} has the extent {value}, above the limit of 2**48")
    return extent


def _axis_names(fcompute: Callable[..., Any], rank: int, name: str) -> list[str]:
    if not callable(fcompute):
        raise DefinitionError(f"stage {name} needs a function of its indices, such as `lambda i, j: A[i, j]`")
    signature = inspect.signature(fcompute)
    try:
        bound = signature.bind(*range(rank))
    except TypeError:
        raise DefinitionError(f"stage {name} has {rank} dimensions, but its function takes {signature}") from None
    named = {position: parameter for parameter, position in bound.arguments.items() if isinstance(position, int)}
    return [named.get(position, f"i{position}") for position in range(rank)]
