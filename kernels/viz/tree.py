"""The schedule tree: each stage's final loops, and the loop at which it is computed."""

import itertools
from collections.abc import Iterator

from tilewright.kernels.expr.nodes import Reduce
from tilewright.kernels.expr.printing import format_expr
from tilewright.kernels.schedule.graph import Graph
from tilewright.kernels.schedule.regions import Nests
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.state import Loop, Stage
from tilewright.kernels.viz.dot import GREY, cell, digraph, escaped, table, wrapped
from tilewright.kernels.viz.labels import legend, shape_and_type, title_cell, variable_numbers, variable_row

_EDGE_COLOURS = ("#D55E00", "#0072B2", "#009E73", "#CC79A7", "#B8860B", "#7B3FA0")  # none is the root's black
_LONGEST_EXPRESSION = 240  # characters; a transform of Winograd's would be taller than all the loops together


def tree_dot(sch: Schedule) -> str:
    return digraph("Schedule Tree", "BT", [*_statements(sch), *legend()])


def _statements(sch: Schedule) -> Iterator[str]:
    graph = Graph(sch.stages)
    nests = Nests(graph)
    positions = {stage.block: position for position, stage in enumerate(sch.stages)}
    yield "ROOT [label=ROOT shape=oval]"
    for s, stage in enumerate(sch.stages):
        yield table(f"Stage_{s}", _rows(nests, stage, s))
        if loop := _place(graph, stage):
            p, v = positions[loop.block], variable_numbers(graph.by_block[loop.block])[loop]
            yield "edge [minlen=1]"
            yield f'Stage_{s} -> Stage_{p}:IterVar_{p}_{v} [color="{_EDGE_COLOURS[v % len(_EDGE_COLOURS)]}" penwidth=2]'
        else:
            yield f"edge [minlen={1 + stage.has_nest}]"  # nests hang below the small boxes, or one row would hold all
            yield f'Stage_{s} -> ROOT [color="#000000"]'


def _place(graph: Graph, stage: Stage) -> Loop | None:
    """An epilogue runs in its host's innermost loop that is outside the reduction."""
    if stage.host is None:
        return stage.at
    host = graph.by_block[stage.host]
    outside = list(itertools.takewhile(lambda loop: not loop.reduces, host.loops))
    return outside[-1] if outside else host.at


def _rows(nests: Nests, stage: Stage, s: int) -> Iterator[str]:
    yield title_cell(stage, colspan=2)
    if stage.body is None:
        yield cell(shape_and_type(stage.tensor), colspan=2)
        return
    if note := _note(nests.graph, stage):
        yield cell(f"<i>{note}</i>", colspan=2)
    if stage.has_nest:
        numbers = variable_numbers(stage)
        yield from (variable_row(nests, stage, loop, f"IterVar_{s}_{numbers[loop]}") for loop in stage.loops)
    body = Reduce(stage.reducer, stage.body, stage.reduce_axes, stage.tensor.dtype) if stage.reducer else stage.body
    text = format_expr(body, brackets="()")
    if len(text) > _LONGEST_EXPRESSION:
        text = f"{text[:_LONGEST_EXPRESSION]} ..."
    yield cell(wrapped(f"[{text}]"), colspan=2, bgcolor=GREY)


def _note(graph: Graph, stage: Stage) -> str | None:
    """What the stage's edge cannot tell."""
    if stage.host is not None:
        return f"fused into the store of {escaped(graph.by_block[stage.host].tensor.name)}"
    return {"inline": "inlined", "after": "at the end of the iteration"}.get(stage.placement)
