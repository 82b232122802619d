"""Traversals of expressions. Each visits a shared node once, so a DAG costs its size and not its unfolding."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import TypeAlias

from tilewright.kernels.expr.nodes import (
    Binary,
    Cast,
    Expr,
    Holds,
    Index,
    Load,
    Read,
    Reduce,
    Select,
    Tensor,
    Unary,
    Var,
)

Path: TypeAlias = tuple[tuple[Expr, bool], ...]  # the conditions passed on the way to a node, with the arm taken


def children(node: Expr) -> tuple[Expr, ...]:
    match node:
        case Binary():
            return node.left, node.right
        case Read():
            return node.indices
        case Unary() | Cast() | Reduce():
            return (node.operand,)
        case Select():
            return node.condition, node.then, node.otherwise
        case Load() if node.gathered is not None:
            return (node.gathered,)
    return ()


def with_children(node: Expr, new: Sequence[Expr]) -> Expr:
    match node:
        case Binary():
            return Binary(node.op, new[0], new[1], node.dtype)
        case Read():
            return Read(node.tensor, tuple(new))
        case Unary():
            return Unary(node.op, new[0], node.dtype)
        case Cast():
            return Cast(new[0], node.dtype)
        case Reduce():
            return Reduce(node.reducer, new[0], node.axes, node.dtype)
        case Select():
            return Select(new[0], new[1], new[2], node.dtype)
        case Load() if new:
            return Load(node.buffer, node.index, new[0])
    return node


@lru_cache(maxsize=256)  # the rules and the passes ask about the same few bodies again and again
def postorder(root: Expr) -> tuple[Expr, ...]:
    """Each distinct node, left to right, after its operands."""
    seen, order = {root}, []
    stack = [(root, iter(children(root)))]
    while stack:
        for child in stack[-1][1]:
            if child not in seen:
                seen.add(child)
                stack.append((child, iter(children(child))))
                break
        else:
            order.append(stack.pop()[0])
    return tuple(order)


def rewrite(root: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """Rebuilds from the leaves up: `change` sees each node with its operands already changed."""
    done: dict[Expr, Expr] = {}
    for node in postorder(root):
        old = children(node)
        new = tuple([done[child] for child in old])
        done[node] = change(node if new == old else with_children(node, new))
    return done[root]


def replace(root: Expr, replacements: Mapping[Expr, Expr]) -> Expr:
    return rewrite(root, lambda node: replacements.get(node, node))


def reads(root: Expr) -> list[Read]:
    return [node for node in postorder(root) if isinstance(node, Read)]


def guarded_nodes(root: Expr) -> Iterator[tuple[Expr, Path]]:
    """Each node with the conditions under which it is evaluated, leaving out paths that only add conditions."""
    paths: dict[Expr, list[Path]] = {root: [()]}
    for node in reversed(postorder(root)):
        steps: tuple[Path, ...] = ((),) * len(children(node))
        if isinstance(node, Select):
            steps = (), ((node.condition, True),), ((node.condition, False),)
        for child, step in zip(children(node), steps, strict=True):
            for path in paths[node]:
                paths[child] = _joined(paths.get(child, []), path + step)
    return ((node, path) for node in postorder(root) for path in paths[node])


def _joined(paths: list[Path], new: Path) -> list[Path]:
    """Both arms of one condition make a path without it, or a chain of selects would double the paths at each link."""
    if not paths:
        return [new]
    conditions = set(new)
    if any(conditions.issuperset(path) for path in paths):
        return paths
    if new and (*new[:-1], (new[-1][0], not new[-1][1])) in paths:
        return _joined(paths, new[:-1])
    return [*(path for path in paths if not conditions.issubset(path)), new]


def free_variables(root: Expr) -> frozenset[Var]:
    found: dict[Expr, frozenset[Var]] = {}
    for node in postorder(root):
        inside = frozenset[Var]().union(*[found[child] for child in children(node)])
        match node:
            case Var():
                inside = node.variables
            case Index() | Holds():
                inside = node.value.variables
            case Load():
                inside |= node.index.variables
            case Reduce():
                inside -= set(node.axes)
        found[node] = inside
    return found[root]


def depth(root: Expr) -> int:
    depths: dict[Expr, int] = {}
    for node in postorder(root):
        depths[node] = 1 + max((depths[child] for child in children(node)), default=0)
    return depths[root]


def inputs_of(tensor: Tensor) -> list[Tensor]:
    """The distinct tensors that `tensor` reads, in order of first read."""
    return [] if tensor.body is None else list(dict.fromkeys(read.tensor for read in reads(tensor.body)))


def tensors_in_order(outputs: Iterable[Tensor]) -> list[Tensor]:
    """Every tensor that `outputs` depend on, producers first, depth first in order of first read."""
    order: list[Tensor] = []
    seen: set[Tensor] = set()
    stack: list[tuple[Tensor | None, Iterator[Tensor]]] = [(None, iter(outputs))]
    while stack:
        for tensor in stack[-1][1]:
            if tensor not in seen:
                seen.add(tensor)
                stack.append((tensor, iter(inputs_of(tensor))))
                break
        else:
            if (finished := stack.pop()[0]) is not None:
                order.append(finished)
    return order
