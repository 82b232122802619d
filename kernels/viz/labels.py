"""How stages and their iteration variables are numbered, named and coloured, alike in every view."""

from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.schedule.regions import Nests
from tilewright.kernels.schedule.state import PARALLEL, THREAD_NAMES, UNROLLED, VECTORIZED, Loop, Stage
from tilewright.kernels.viz.dot import cell, cluster, escaped, table, wrapped

# Each kind's colour and meaning. The last three are TVM's, and no primitive of ours makes them.
_KINDS = {
    "kDataPar": ("#FFFFFF", "spatial"),
    "kCommReduce": ("#FAD7A0", "reduction"),
    "kUnrolled": ("#D7BDE2", "unrolled"),
    "kVectorized": ("#A9DFBF", "vector lanes"),
    "kParallelized": ("#AED6F1", "CPU threads"),
    "kThreadIndex": ("#F5B7B1", "GPU threads"),
    "kOrdered": ("#F9F3B0", "in order"),
    "kOpaque": ("#CCD1D1", "opaque"),
    "kTensorized": ("#A3E4E4", "tensorized"),
}
_KIND_OF_MARK = {VECTORIZED: "kVectorized", UNROLLED: "kUnrolled", PARALLEL: "kParallelized"}
_KIND_OF_MARK |= dict.fromkeys(THREAD_NAMES, "kThreadIndex")
_SCOPE_COLOURS = {"global": "#DDE3EA", "shared": "#FCE8D5", "local": "#E1F0DA"}


def legend() -> list[str]:
    row = "".join(cell(f"{kind}<br/>{meaning}", bgcolor=colour) for kind, (colour, meaning) in _KINDS.items())
    return cluster("legend", "Legend", [table("Legend", [row])])


def title_cell(stage: Stage, **attributes: str | int) -> str:
    """It names the tensor, as the expressions that read it do."""
    title = f"<b>{escaped(stage.tensor.name)}<br/>Scope: {stage.scope}</b>"
    return cell(title, bgcolor=_SCOPE_COLOURS[stage.scope], **attributes)


def shape_and_type(tensor: Tensor) -> str:
    return f"[{escaped(', '.join(map(str, tensor.extents)))}]<br/>{tensor.dtype}"


def variable_numbers(stage: Stage) -> dict[Loop, int]:
    """Spatial axes, reduction axes, then derived loops as they were made."""
    loops = [*stage.roots, *(loop for relation in stage.relations for loop in relation.made)]
    return {loop: number for number, loop in enumerate(loops)}


def variable_row(nests: Nests, stage: Stage, loop: Loop, port: str) -> str:
    """Its place in the final nest, then its kind and range. A stage that has no nest of its own has neither."""
    mark = stage.marks.get(loop)
    kind = _KIND_OF_MARK[mark] if mark else "kCommReduce" if loop.reduces else "kDataPar"
    position = stage.loops.index(loop) if stage.has_nest and loop in stage.loops else -1
    extent = f"min=0, ext={escaped(str(nests[stage.block].extents[loop]))}" if stage.has_nest else "N/A"
    text = f"{wrapped(f'{loop.name}({kind})')}<br/>range({extent})" + (f"<br/>({mark})" * (mark in THREAD_NAMES))
    return cell(str(position)) + cell(text, port=port, bgcolor=_KINDS[kind][0])
