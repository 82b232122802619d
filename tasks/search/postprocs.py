"""Postprocessors: the last word on a candidate, before it is measured."""

import math
from abc import ABC, abstractmethod
from contextlib import suppress

from tilewright.kernels.errors import ScheduleError
from tilewright.kernels.schedule.regions import loop_nests
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.state import PARALLEL, UNROLLED, VECTORIZED
from tilewright.tasks.search.context import TuneContext


class Postproc(ABC):
    def initialize_with_tune_context(self, context: TuneContext) -> None:
        self.context = context

    @abstractmethod
    def apply(self, sch: Schedule) -> bool:
        """May rewrite the schedule. False rejects it."""


class VectorizeInnermost(Postproc):
    """Vectorizes each stage's innermost loop, where that is legal and the schedule has not vectorized another."""

    def apply(self, sch: Schedule) -> bool:
        for position in _unmarked(sch, VECTORIZED):
            with suppress(ScheduleError):
                sch.vectorize(sch.get_loops(sch.get_block(position))[-1])
        return True


class ParallelizeOutermost(Postproc):
    """With several threads, shares out each root stage's outermost loop, unless the schedule has chosen another."""

    def apply(self, sch: Schedule) -> bool:
        for position in _unmarked(sch, PARALLEL) if self.context.num_threads > 1 else ():
            if sch.stages[position].placement == "root":
                with suppress(ScheduleError):
                    sch.parallel(sch.get_loops(sch.get_block(position))[0])
        return True


class LimitUnrolling(Postproc):
    """Rejects a schedule that makes more than `max_copies` of a loop body: slow to compile, and never fast."""

    def __init__(self, max_copies: int = 256) -> None:
        self.max_copies = max_copies

    def apply(self, sch: Schedule) -> bool:
        return all(
            math.prod(nest.extents[loop].hi for loop, mark in nest.stage.marks.items() if mark == UNROLLED)
            <= self.max_copies
            for nest in loop_nests(sch.stages)
        )


def _unmarked(sch: Schedule, mark: str) -> list[int]:
    return [
        i for i, stage in enumerate(sch.stages) if stage.has_nest and stage.loops and mark not in stage.marks.values()
    ]
