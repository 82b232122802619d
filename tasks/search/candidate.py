"""A candidate, how a space makes one, and what measuring it gave."""

from __future__ import annotations

import hashlib
import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self, TypeAlias

from tilewright.kernels.errors import ScheduleError
from tilewright.kernels.schedule.choice import Choice, Chooser
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.trace import Trace
from tilewright.tasks.measure.records import MeasureResult, TensorInfo

if TYPE_CHECKING:
    from tilewright.tasks.search.context import TuneContext
    from tilewright.tasks.search.space import SpaceGenerator

Decisions: TypeAlias = Mapping[str, Any]


@dataclass(eq=False)
class MeasureCandidate:
    """A schedule to measure. With an `error` it stands for an invalid point, which is recorded and not built."""

    sch: Schedule
    args_info: Sequence[TensorInfo] = ()
    _: KW_ONLY
    decisions: Decisions = field(default_factory=dict)  # by default the schedule's own
    choices: Sequence[Choice] = ()  # what the space asked, in order
    error: str | None = None
    origin: str = "search"

    def __post_init__(self) -> None:
        if not self.decisions:
            self.decisions, self.choices = self.sch.decisions, self.sch.choices

    @cached_property
    def fingerprint(self) -> str:
        """Equal for equal programs, whichever decisions led to them."""
        if self.error is None:
            return self.sch.fingerprint()
        return "invalid-" + hashlib.sha256(json.dumps(self.decisions, sort_keys=True).encode()).hexdigest()[:24]

    @cached_property
    def overrides(self) -> Decisions:
        """The decisions that depart from their defaults. Following only these lets the defaults adapt to a change."""
        usual = {choice.name for choice in self.choices if self.decisions[choice.name] == choice.default}
        return {name: option for name, option in self.decisions.items() if name not in usual}


@dataclass(frozen=True)
class RunnerResult:
    """Either `run_secs`, the time of one call in each repeat, or `error_msg`."""

    run_secs: Sequence[float] | None
    error_msg: str | None
    _: KW_ONLY
    measurement: MeasureResult | None = None  # the whole record, where one of our runners made it

    def __post_init__(self) -> None:
        if bool(self.run_secs) == (self.error_msg is not None):
            raise ValueError("a RunnerResult has either run_secs or an error_msg, and None for the other")

    @classmethod
    def of(cls, result: MeasureResult) -> Self:
        if result.ok:
            return cls(result.costs, None, measurement=result)
        return cls(None, result.error_msg, measurement=result)

    @property
    def seconds(self) -> float | None:
        """The figure to rank by, or None after a failure."""
        if self.measurement is not None:
            return self.measurement.seconds
        return statistics.fmean(self.run_secs) if self.run_secs else None


def instantiate(context: TuneContext, chooser: Chooser, space: SpaceGenerator | None = None) -> MeasureCandidate | None:
    """Runs the context's space, or `space`, on `chooser`'s answers. None means that the point was rejected."""
    asked = _Recording(chooser)
    try:
        designs = (space or context.space).schedules(context.workload, asked, 0)
    except ValueError as error:
        if not context.space.records_invalid:
            return None
        cause = error.cause if isinstance(error, ScheduleError) else str(error)
        return asked.candidate(context, Schedule(context.workload), cause or type(error).__name__)
    if not designs:
        return None
    pick: Any = asked(Choice("design", tuple(range(len(designs))), 0, False)) if len(designs) > 1 else 0
    return asked.candidate(context, designs[pick]) if _postprocess(context, designs[pick]) else None


def replay(context: TuneContext, trace: Trace, seed: int, under: Decisions | None = None) -> MeasureCandidate | None:
    """Replays a trace, drawing the decisions that it lacks. None means that it was refused or rejected.

    `under` holds the decisions that the trace forces, which a replay does not meet as choices.
    """
    sch = Schedule(context.workload, seed)
    try:
        trace.apply_to_schedule(sch, True)
    except ScheduleError:
        return None
    if not _postprocess(context, sch):
        return None
    decisions = {**(under or {}), **sch.decisions}
    return MeasureCandidate(sch, context.measure_task.args, decisions=decisions, choices=sch.choices)


def _postprocess(context: TuneContext, sch: Schedule) -> bool:
    if context.postprocs:
        sch.enter_postproc()
    return all(postproc.apply(sch) for postproc in context.postprocs)


class _Recording:
    """Keeps what a chooser was asked and what it answered, which outlives a space that raises."""

    def __init__(self, chooser: Chooser) -> None:
        self.chooser = chooser
        self.choices: list[Choice] = []
        self.decisions: dict[str, Any] = {}

    def __call__(self, choice: Choice) -> Any:
        if choice.name in self.decisions:  # copies of one schedule number their choices alike
            choice = choice._replace(name=f"{choice.name}#{len(self.choices)}")
        self.choices.append(choice)
        self.decisions[choice.name] = self.chooser(choice)
        return self.decisions[choice.name]

    def candidate(self, context: TuneContext, sch: Schedule, error: str | None = None) -> MeasureCandidate:
        args = context.measure_task.args
        return MeasureCandidate(sch, args, decisions=self.decisions, choices=self.choices, error=error)
