"""A time loop runs its stages in one native loop, and its state moves from step to step without being copied.

A state and its update take turns in the slots of one ring, whose addresses follow the step `t`:

state[t % 2] = init                    # at t = 0
for t in range(count):
  next[(t + 1) % 2] = f(state[t % 2])
result = next[(t + 1) % 2]             # at t = count - 1
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from tilewright.kernels.expr.dtypes import DTYPES
from tilewright.kernels.expr.forms import rings
from tilewright.kernels.expr.nodes import LoopResult, LoopState, Tensor
from tilewright.kernels.expr.normal import index_key
from tilewright.kernels.index.affine import ONE, ZERO, affine, ceil_div
from tilewright.kernels.lower.buffers import BufferLayout
from tilewright.kernels.lower.ir import SERIAL, Body, For
from tilewright.kernels.schedule.graph import StageGraph
from tilewright.kernels.schedule.regions import Nests
from tilewright.kernels.schedule.state import Stage
from tilewright.kernels.target import CACHE_LINE

_GAP = 17  # lines between two slots, so that a store and the loads beside it do not look alike in their last 12 bits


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
    first = [root for root in group if root.form == LoopState(t)]
    last = [root for root in group if isinstance(f := root.form, LoopResult) and f.step is t and not f.stacked]
    others = [root for root in group if all(root is not each for each in first + last)]
    loops: Body = ()
    for start, stop, roots in ((ZERO, ONE, first), (ZERO, count, others), (count - 1, count, last)):
        inner = (in_time_loops(graph, each, write, depth + 1) for each in top_level(graph, roots, depth + 1))
        loops += (For(t, start, stop, SERIAL, sum(inner, ())),) if roots else ()
    return loops


def ring_layouts(nests: Nests, layouts: dict[Tensor, BufferLayout]) -> dict[Tensor, BufferLayout]:
    """Those of the states and their updates. Each has a buffer of its own, so that a store spoils no other's loads."""
    loops = {stage.form.step: stage.form.updates for stage in nests.graph.stages if isinstance(stage.form, LoopResult)}
    placed = {}
    for t, updates in loops.items():
        for ring in rings(updates):
            plain = layouts[ring[0]]
            line = CACHE_LINE // DTYPES[plain.buffer.dtype].bytes
            slot = (ceil_div(plain.buffer.size, line) + _GAP) * line
            in_place = _can_overwrite(nests, ring[0], ring[-1])
            slots = len(ring) - in_place
            memory = replace(plain.buffer, size=slot * slots)
            for age, tensor in enumerate(ring):
                shared = age == 0 or age == slots
                buffer = memory if shared else replace(memory, name=tensor.name, within=memory)
                placed[tensor] = plain._replace(buffer=buffer, base=(affine(t) + len(ring) - 1 - age) % slots * slot)
    return placed


def _can_overwrite(nests: Nests, update: Tensor, oldest: Tensor) -> bool:
    """Whether each element of the oldest state has had its last read when the update writes the same element."""
    graph = nests.graph
    writer, order = graph.producer(update), [root.block for root in graph.root_order()]
    if writer.at is not None or writer.reducer:
        return False
    nest = nests[writer.block]
    aligned = all(index_key(read.indices) == nest.indices for read in nest.reads if read.tensor is oldest)
    others = (graph.outermost(reader) for reader in graph.readers(oldest) if reader.block is not writer.block)
    return aligned and all(order.index(other.block) < order.index(writer.block) for other in others)
