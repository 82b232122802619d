"""A stage reduces only at its top, so each reduction inside an expression gets a stage of its own."""

from tilewright.kernels.expr.bounds import checked_tensor
from tilewright.kernels.expr.nodes import Expr, Form, Read, Reduce, Select, Tensor, Var
from tilewright.kernels.expr.ranged import bounds_in, starting_value
from tilewright.kernels.expr.walk import (
    Path,
    children,
    free_variables,
    nodes_above,
    paths_to_nodes,
    postorder,
    with_children,
)


class Hoister:
    """Names and numbers the new stages after the one that the user defined."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.count = 0

    def tensor(self, name: str, axes: tuple[Var, ...], body: Expr) -> Tensor:
        reducer, reduce_axes = None, tuple[Var, ...]()
        while isinstance(body, Reduce) and reducer in (None, body.reducer) and set(body.axes).isdisjoint(reduce_axes):
            if reducer and any(bounds.follows_data for bounds in bounds_in(body.operand, reducer)):
                break  # they may depend on the outer axes, and must be known before the reduction starts
            reducer, reduce_axes, body = body.reducer, reduce_axes + body.axes, body.operand
        return checked_tensor(name, axes, self._without_reductions(body, axes + reduce_axes), reducer, reduce_axes)

    def formed(self, axes: tuple[Var, ...], body: Expr, form: Form) -> Tensor:
        return checked_tensor(self.name, axes, self._without_reductions(body, axes), form=form)

    def _without_reductions(self, root: Expr, scope: tuple[Var, ...]) -> Expr:
        reducing = nodes_above(root, Reduce)
        paths = paths_to_nodes(root) if reducing else {}
        done: dict[tuple[Expr, Path], Expr] = {}

        def visit(node: Expr, path: Path) -> Expr:
            if node not in reducing:
                return node
            path = next(filter(set(path).issuperset, paths[node]), path)  # so that many ways share one stage
            if (node, path) in done:
                return done[node, path]
            if isinstance(node, Reduce):
                guards = tuple((visit(condition, path[:n]), truth) for n, (condition, truth) in enumerate(path))
                result: Expr = self._hoist(node, guards, scope)
            elif isinstance(node, Select):
                condition = visit(node.condition, path)
                then = visit(node.then, (*path, (node.condition, True)))
                otherwise = visit(node.otherwise, (*path, (node.condition, False)))
                result = Select(condition, then, otherwise, node.dtype)
            else:
                result = with_children(node, [visit(child, path) for child in children(node)])
            done[node, path] = result
            return result

        return visit(root, ())

    def _hoist(self, node: Reduce, path: Path, scope: tuple[Var, ...]) -> Read:
        # A guard may test an outer reduction's axis that this one runs over too, and must go on meaning the outer.
        tested = {axis for condition, _ in path for axis in free_variables(condition)}
        own = {axis: Var(axis.name, axis.extent, axis.kind) for axis in node.axes if axis in tested}
        operand = _rebind(node.operand, own) if own else node.operand
        nothing = starting_value(node.reducer, node.dtype)
        for condition, truth in reversed(path):  # the guards go along, since they may be what keeps a read in bounds
            then, otherwise = (operand, nothing) if truth else (nothing, operand)
            operand = Select(condition, then, otherwise, operand.dtype)
        guarded = Reduce(node.reducer, operand, tuple(own.get(axis, axis) for axis in node.axes), node.dtype)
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
