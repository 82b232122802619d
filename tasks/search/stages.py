"""The seam between the tuning loop and an orchestrator: every stage is handed to a wrapper, which runs it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

T = TypeVar("T")
StageName = Literal["plan", "sample", "build", "run", "record", "confirm"]
Ending = Literal["trials", "time", "early stopping", "exhausted", "unreached", "interrupted", "failed"]  # of a search


@dataclass(frozen=True)
class TuningStage:
    """One stage of one workload, or for `plan` of all on one device. `plan` and `confirm` have no round."""

    name: str  # a `StageName`, or one of a night's own steps
    workload: str
    round: int | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.workload}" + ("" if self.round is None else f" round {self.round}")


class StageWrapper(Protocol):
    def __call__(self, stage: TuningStage, work: Callable[[], T], /) -> T:
        """Calls `work` in this process and thread, and returns its result or lets its exception through.

        Results are live objects: never cache or persist them, for the store is the only checkpoint. After an
        exception it is safe to call `work` again.
        """


def call_directly(stage: TuningStage, work: Callable[[], T], /) -> T:
    return work()
