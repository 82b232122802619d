"""Shares out the stages whose loops the schedule has left alone, which one thread would otherwise run."""

from math import prod

from tilewright.kernels.backends.gpu.lower.launch import THREAD_AXES
from tilewright.kernels.schedule import loops
from tilewright.kernels.schedule.graph import StageGraph
from tilewright.kernels.schedule.regions import is_cooperative
from tilewright.kernels.schedule.state import Stage, Stages

_THREADS = 128


def spread_unscheduled(stages: Stages) -> Stages:
    """A root stage gets a thread for each element, and a shared cache is fetched by all the threads of its block."""
    graph = StageGraph(stages)
    hosts = {stage.at.block for stage in stages if stage.at}
    untouched = [
        stage
        for stage in stages
        if stage.has_nest and stage.tensor.ndim and stage.loops == stage.roots
        if not stage.marks and stage.block not in hosts
    ]
    for stage in untouched:
        if stage.at is None:
            stages = _spread(stages, stage, {"threadIdx.x": _THREADS}, "blockIdx.x")
        elif is_cooperative(graph, stage) and prod((sizes := _block_of(graph, stage)).values()) > 1:
            stages = _spread(stages, stage, sizes, None)
    return stages


def _block_of(graph: StageGraph, guest: Stage) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for stage in graph.stages:
        if stage.has_nest and stage.marks and graph.outermost(stage) is graph.outermost(guest):
            extents = loops.extents_of(graph.stages, stage)
            for loop, mark in stage.marks.items():
                sizes[mark] = max(sizes.get(mark, 1), extents[loop].constant or 1)
    return {axis: sizes[axis] for axis in reversed(THREAD_AXES) if axis in sizes}


def _spread(stages: Stages, stage: Stage, sizes: dict[str, int], outermost: str | None) -> Stages:
    stages, fused = loops.fuse(stages, stage.loops[: stage.tensor.ndim])
    stages, parts = loops.split(stages, fused, [None, *sizes.values()])
    for part, axis in zip(parts, [outermost, *sizes], strict=True):
        stages = loops.bind(stages, part, axis) if axis else stages
    return stages
