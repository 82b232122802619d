"""Finds the producers that can be computed a block at a time, in step with some leading axes of a stage."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tilewright.kernels.expr.nodes import Index, Read, Var
from tilewright.kernels.expr.normal import index_variables
from tilewright.kernels.expr.walk import reads
from tilewright.kernels.schedule.graph import Graph
from tilewright.kernels.schedule.state import Block, Stage, position_of
from tilewright.kernels.space.derivation import Derivation

_WIDEST_OVERLAP = 1 << 10
_MOST_MEMBERS = 32  # each one's region follows from all the later ones', so a group costs the square of its size


class Group(NamedTuple):
    """A row is one step of the innermost shared axis."""

    members: list[Stage]  # consumers first
    row_bytes: float  # what they and the stage write
    overlap: float  # how many rows two neighbouring blocks both compute
    blocked: dict[Block, Var]  # each stage's counterpart of that axis


class _Pace(NamedTuple):
    """How a stage follows the shared axes."""

    axes: Sequence[Var]
    steps: int  # of its last axis, in a row
    overlap: float


def group_of(derivation: Derivation, root: Stage, shared: Sequence[Var], admits: Callable[[Stage], bool]) -> Group:
    graph, paces, members = derivation.graph, {root.block: _Pace(shared, 1, 0)}, list[Stage]()
    for result in reversed(graph.stages[: position_of(graph.stages, graph.result(root).block)]):
        if len(members) == _MOST_MEMBERS:
            break
        readers, stage = graph.readers(result.tensor), graph.producer(result.tensor)
        if not readers or not all(reader.block in paces for reader in readers) or result.is_output:
            continue
        if not stage.has_nest or derivation.site(stage).finished or derivation.site(stage).outer:
            continue
        uses = [(paces[r.block], read) for r in readers for read in _reads(graph, r) if read.tensor is result.tensor]
        pace = _pace(stage, uses) if uses else None  # inlining can fold a read away
        if pace is None or derivation.is_constant(result.tensor) or not admits(stage):
            continue
        last = stage.tensor.axes[-1]
        cuts_vectors = last in pace.axes and stage.tensor.ndim > len(shared) and shared[-1] is not root.tensor.axes[-1]
        if not cuts_vectors and _reads_in_step(graph, stage, pace.axes):
            paces[stage.block] = pace
            members.append(stage)
    rows = derivation.points(shared)
    written = sum(derivation.bytes(stage.tensor) for stage in (root, *members))
    blocked = {block: pace.axes[-1] for block, pace in paces.items()}
    return Group(members, written / rows, max(pace.overlap for pace in paces.values()), blocked)


def _pace(stage: Stage, uses: list[tuple[_Pace, Read]]) -> _Pace | None:
    """None unless each shared axis walks along one dimension, the same in every read, and only the last overlaps."""
    axes, steps, width = [], 1, 0.0
    for place in range(len(uses[0][0].axes)):
        walks = [_walk(read, pace.axes[place]) for pace, read in uses]
        known = [walk for walk in walks if walk is not None]
        if width or len(known) < len(walks) or len({walk[:2] for walk in known}) > 1:
            return None
        dimension, steps = known[0][:2]
        width = max(0, max(walk[3] for walk in known) - min(walk[2] for walk in known) + 1 - steps)
        axes.append(stage.tensor.axes[dimension])
    if len(set(axes)) < len(axes) or width > min(axes[-1].hi / 2, _WIDEST_OVERLAP):
        return None
    steps *= max(pace.steps for pace, _ in uses)
    return _Pace(axes, steps, width / steps + max(pace.overlap for pace, _ in uses))


def _walk(read: Read, var: Var) -> tuple[int, int, float, float] | None:
    """The one dimension of the read that advances with `var`, its step, and the range of the rest of its index."""
    values = [index.value if isinstance(index, Index) else None for index in read.indices]
    moving = [(dimension, value) for dimension, value in enumerate(values) if value is None or var in value.variables]
    if len(moving) != 1 or (value := moving[0][1]) is None or (step := value.stride(var) or 0) <= 0:
        return None
    rest = value.partition([var])[1]
    return moving[0][0], step, rest.lo, rest.hi


def _reads_in_step(graph: Graph, stage: Stage, axes: Sequence[Var]) -> bool:
    """Whether a block reads only its part of some input. If not, blocks would lose what the steps have in common."""
    used = index_variables(index for read in _reads(graph, stage) for index in read.indices)
    return not used or used.issuperset(axes)


def _reads(graph: Graph, stage: Stage) -> list[Read]:
    parts = (graph.body(stage), graph.epilogue(stage))
    return [read for part in parts if part is not None for read in reads(part)]
