"""The iteration-variable relationship graph: how splits and fuses turned each stage's axes into its loops."""

from collections.abc import Iterator

from tilewright.kernels.schedule.graph import Graph
from tilewright.kernels.schedule.regions import Nests
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.state import Split, Stage
from tilewright.kernels.viz.dot import GREY, cell, cluster, digraph, escaped, table
from tilewright.kernels.viz.labels import legend, shape_and_type, variable_numbers, variable_row


def itervars_dot(sch: Schedule) -> str:
    nests = Nests(Graph(sch.stages))
    statements = []
    for s, stage in enumerate(sch.stages):
        statements += cluster(f"Stage_{s}", escaped(stage.tensor.name), _statements(nests, stage, s))
    return digraph("IterVar Relationship Graph", "TB", [*statements, *legend()])


def _statements(nests: Nests, stage: Stage, s: int) -> Iterator[str]:
    nodes = {loop: f"IterVar_{s}_{v}" for loop, v in variable_numbers(stage).items()}
    if not nodes:  # Graphviz leaves out an empty cluster
        yield f"Shape_{s} [shape=plain label=<{shape_and_type(stage.tensor)}>]"
    for loop, node in reversed(nodes.items()):  # Graphviz fills a cluster from the right
        yield table(node, [variable_row(nests, stage, loop, "itervar")])
    for r, relation in enumerate(stage.relations):
        halves = {"Outer": relation.outer, "Inner": relation.inner}
        kind, inputs, outputs = (
            ("Split", {"Input": relation.parent}, halves)
            if isinstance(relation, Split)
            else ("Fuse", halves, {"Fused": relation.fused})
        )
        node = f"{kind}_Relation_{s}_{r}"
        yield table(node, [_ports(list(inputs)), cell(kind, colspan=2, bgcolor=GREY), _ports(list(outputs))])
        yield from (_edge(nodes[loop], "itervar", node, port) for port, loop in inputs.items())
        yield from (_edge(node, port, nodes[loop], "itervar") for port, loop in outputs.items())


def _edge(tail: str, tail_port: str, head: str, head_port: str) -> str:
    """From a cell's lower side to a cell's upper side, or Graphviz would curl it round to the nearest."""
    return f'{tail}:{tail_port} -> {head}:{head_port} [tailport="{tail_port}:s" headport="{head_port}:n"]'


def _ports(names: list[str]) -> str:
    small = '<font point-size="8">{}</font>'
    return "".join(cell(small.format(name), port=name, colspan=2 // len(names), cellpadding=1) for name in names)
