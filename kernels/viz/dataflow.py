"""The dataflow graph: which stage reads which tensor."""

from collections.abc import Iterator

from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.state import Stage
from tilewright.kernels.viz.dot import cell, digraph, table
from tilewright.kernels.viz.labels import shape_and_type, title_cell


def dataflow_dot(sch: Schedule) -> str:
    return digraph("Dataflow Graph", "LR", _statements(sch))


def _statements(sch: Schedule) -> Iterator[str]:
    positions = {stage.tensor: position for position, stage in enumerate(sch.stages)}
    for s, stage in enumerate(sch.stages):
        stored = "dashed" if stage.placement == "inline" or any(e.host is stage.block for e in sch.stages) else "solid"
        yield table(f"Stage_{s}", _rows(stage))
        yield (
            f"Tensor_{s}_0 [shape=oval style={stored} peripheries={1 + stage.is_output} margin=0.02 "
            f"label=<{shape_and_type(stage.tensor)}>]"
        )
        yield f"Stage_{s}:O_0 -> Tensor_{s}_0"
        for port, source in enumerate(stage.sources):
            yield f"Tensor_{positions[source]}_0 -> Stage_{s}:I_{port}"


def _rows(stage: Stage) -> list[str]:
    """The inputs down the left side, and the title and the output beside them all."""
    inputs = [cell(str(port), port=f"I_{port}") for port in range(len(stage.sources))] or [""]
    inputs[0] += title_cell(stage, rowspan=len(inputs)) + cell("0", port="O_0", rowspan=len(inputs))
    return inputs
