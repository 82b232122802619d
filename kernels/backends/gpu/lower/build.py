"""Makes a kernel of each root stage, with all the stages that are placed inside it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from tilewright.kernels.backends.gpu.lower.barriers import place_barriers
from tilewright.kernels.backends.gpu.lower.launch import Launch
from tilewright.kernels.backends.gpu.lower.limits import check_limits
from tilewright.kernels.backends.gpu.lower.pipelining import pipeline
from tilewright.kernels.backends.gpu.lower.reduction import Reduction
from tilewright.kernels.backends.gpu.lower.share import Share, own_loops
from tilewright.kernels.backends.gpu.lower.spreading import spread_unscheduled
from tilewright.kernels.backends.gpu.lower.storage import double_buffered_along, layout_of
from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.forms import unsupported_form
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.lower.buffers import BufferLayout, whole_layout
from tilewright.kernels.lower.build import assemble, nests_by_root
from tilewright.kernels.lower.ir import GLOBAL, Body, BufferStore, LoopProgram
from tilewright.kernels.lower.levels import Level, looped
from tilewright.kernels.schedule.graph import StageGraph
from tilewright.kernels.schedule.regions import Nests
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.state import Block, Stage
from tilewright.kernels.target import Target


def refuse_forms(workload: Workload) -> None:
    if named := unsupported_form(workload.tensors):
        raise InputError(f"{workload.name} uses {named}, which is not supported on a GPU: build it for a CPU")


def lower_for_gpu(schedule: Schedule, target: Target) -> LoopProgram:
    """Each step is one launch. Raises `ScheduleError` for a schedule that a GPU cannot run."""
    refuse_forms(schedule.mod)
    nests = Nests(StageGraph(spread_unscheduled(schedule.stages)))
    members = nests_by_root(nests)
    launches = {root: Launch(group) for root, group in members.items()}
    layouts = {stage.tensor: whole_layout(stage.tensor, GLOBAL) for stage in schedule.stages if stage.body is None}
    for root, group in members.items():
        layouts |= {nest.result: layout_of(nests, nest, launches[root]) for nest in group}

    def kernel(root: Block) -> Body:
        launch = launches[root]
        writer = _Kernel(nests, launch, layouts, target)
        body = writer.nest(nests.graph.by_block[root])
        check_limits(root.name, launch, body)
        return launch.around(place_barriers(body, writer.ahead) if launch.size > 1 else body)

    return assemble(schedule.mod, nests.graph, members, layouts, kernel)


@dataclass
class _Kernel:
    nests: Nests
    launch: Launch
    layouts: Mapping[Tensor, BufferLayout]
    target: Target
    ahead: set[BufferStore] = field(default_factory=set)

    def nest(self, stage: Stage) -> Body:
        share = self._share(stage)
        levels, reduction = share.levels, Reduction(share) if stage.reducer else None
        start = max((place + 1 for place, level in enumerate(levels) if level.loop in share.hosting), default=0)
        if reduction is None:
            return self._around(levels[:start], looped(own_loops(levels[start:]), share.finish(share.term)))
        start = max(start, reduction.start)
        body = self._around(levels[reduction.start : start], reduction.accumulate(own_loops(levels[start:])))
        return self._around(
            levels[: reduction.start], reduction.clear() + reduction.in_blocks(body) + reduction.finish()
        )

    def _around(self, levels: list[Level], body: Body) -> Body:
        """`body` inside `levels`, along with the stages that are placed there."""
        graph = self.nests.graph
        for level in reversed(levels):
            first: Body = ()
            before: Body = ()
            commits: Body = ()
            for guest in graph.placed_at(level.loop, "before") if level.loop else ():
                if turn := double_buffered_along(self.nests[guest.block]):
                    parts = pipeline(self._share(guest), turn)
                    first, before, commits = first + parts.first, before + parts.fetch, commits + parts.commit
                    self.ahead.add(parts.ahead)
                else:
                    before += self.nest(guest)
            for guest in graph.placed_at(level.loop, "after") if level.loop else ():
                body += self.nest(guest)
            body = first + looped(own_loops([level]), before + body + commits)
        return body

    def _share(self, stage: Stage) -> Share:
        return Share(self.nests[stage.block], self.launch, self.layouts, self.target)
