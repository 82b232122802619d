"""A time loop runs its stages in one native loop. Its states are set before the first step, and read after the last."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from tilewright.kernels.expr.nodes import LoopResult, LoopState, Var
from tilewright.kernels.index.affine import ONE, ZERO
from tilewright.kernels.lower.ir import SERIAL, Body, For
from tilewright.kernels.schedule.graph import StageGraph
from tilewright.kernels.schedule.state import Stage


def top_level(graph: StageGraph, roots: Sequence[Stage], depth: int = 0) -> Iterator[list[Stage]]:
    """Each of the ordered `roots` alone, or with all the others of its time loop at that depth."""
    for _, group in groupby(roots, key=lambda root: graph.time_loops(root)[depth : depth + 1] or root.block):
        yield list(group)


def in_time_loops(graph: StageGraph, group: Sequence[Stage], write: Callable[[Stage], Body], depth: int = 0) -> Body:
    """One group of `top_level`, whose nests `write` gives."""
    if len(graph.time_loops(group[0])) == depth:
        return write(group[0])
    t = graph.time_loops(group[0])[depth]
    count = t.extent or ONE
    loops: Body = ()
    for start, stop, roots in zip((ZERO, ZERO, count - 1), (ONE, count, count), parts_of_loop(group, t), strict=True):
        inner = (in_time_loops(graph, each, write, depth + 1) for each in top_level(graph, roots, depth + 1))
        loops += (For(t, start, stop, SERIAL, body),) if (body := sum(inner, ())) else ()
    return loops


def parts_of_loop(group: Sequence[Stage], t: Var) -> tuple[list[Stage], list[Stage], list[Stage]]:
    """The stages that run before its steps, in each, and after them."""
    first = [root for root in group if root.form == LoopState(t)]
    last = [root for root in group if isinstance(f := root.form, LoopResult) and f.step is t and not f.stacked]
    return first, [root for root in group if all(root is not each for each in first + last)], last
