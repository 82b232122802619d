"""A reduction whose bounds are data reads them first, and then runs as one over a symbolic extent does.

for i:                                           for i:
  for k in range(most):                  ->        let first = start[i], length = stop[i] - first
    if start[i] <= k < stop[i]: ... x[k]           for k in range(length): ... x[first + k]
"""

from tilewright.kernels.expr.dtypes import INDEX
from tilewright.kernels.expr.nodes import Binary, Expr, Index, Select, Var
from tilewright.kernels.expr.normal import fold, holds, normalize, substitute
from tilewright.kernels.expr.ranged import ragged_bounds, starting_value
from tilewright.kernels.index.affine import ONE, ZERO, affine
from tilewright.kernels.schedule.graph import StageGraph
from tilewright.kernels.schedule.iteration import loop_extents, new_counter, root_values
from tilewright.kernels.schedule.state import VECTORIZED, Stage, Stages


def with_ragged_extents(stages: Stages) -> Stages:
    graph = StageGraph(stages)
    return tuple(_shortened(graph, stage) if stage.reducer and stage.has_nest else stage for stage in stages)


def _shortened(graph: StageGraph, stage: Stage) -> Stage:
    """The stage stays as it is if its lanes have different bounds, or a producer counts on its whole range."""
    bounds = ragged_bounds(graph.body(stage), stage.reducer, stage.reduce_axes)
    if bounds is None or _lanes_differ(stage, bounds.variables) or _hosts_inside(graph, stage):
        return stage
    axis = bounds.axis
    assert stage.reducer is not None and axis is not None
    first, length = (Var(f"{axis.name}.{name}", (axis.extent or ONE) + 1, "size") for name in ("first", "length"))
    zero = Index(ZERO)
    difference = Binary("-", bounds.stop, Index(affine(first)), INDEX)
    values: list[Expr] = [bounds.start, Binary("max", difference, zero, INDEX)]
    for condition in reversed(bounds.conditions):
        values = [Select(condition, value, zero, INDEX) for value in values]
    step = Var(axis.name, affine(length), "reduce")
    term = substitute(bounds.term, {axis: affine(first) + affine(step)})
    nothing = normalize(starting_value(stage.reducer, term.dtype))
    return stage._replace(
        body=fold(Select(holds(affine(length) - affine(step) - 1), term, nothing, term.dtype)),
        reduce_axes=tuple(step if each is axis else each for each in stage.reduce_axes),
        lets=((first, values[0]), (length, values[1])),
    )


def _lanes_differ(stage: Stage, axes: frozenset[Var]) -> bool:
    extents = loop_extents(stage)
    counters = {loop: new_counter(loop, extents[loop]) for loop in stage.loops}
    lanes = {counters[loop] for loop in stage.loops if stage.marks.get(loop) == VECTORIZED}
    values = dict(zip(stage.all_axes, root_values(stage, extents, counters)[0], strict=True))
    return any(not lanes.isdisjoint(values[axis].variables) for axis in axes)


def _hosts_inside(graph: StageGraph, stage: Stage) -> bool:
    placed = any(graph.producer(source).at is not None for source in graph.sources(stage))
    return placed or any(other.at in stage.loops_within_reduction for other in graph.stages)
