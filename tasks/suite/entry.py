"""A workload together with what a suite says about it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.workload import Workload
from tilewright.storage.store import example_sizes
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.user_code import load_object


@dataclass(frozen=True, slots=True)
class Entry:
    """One kernel to tune. A field left at None takes the command's setting."""

    workload: Workload
    name: str | None = None  # the kernel's symbol in an export
    threads: int | None = None
    target: str | None = None
    device: str | None = None
    cold: bool | None = None
    trials: int | None = None
    weight: float = 1.0  # calls per unit of the user's work: time saved here counts this many times
    space: str | None = None  # file.py:name of a schedule function or template, in place of the automatic space

    def job(self) -> Job:
        space: Any = self.space and load_object(self.space)
        return Job(
            self.workload,
            weight=self.weight,
            trials=self.trials,
            threads=self.threads,
            target=self.target,
            cold=self.cold,
            device=self.device,
            space=space,
        )


def merged(entries: Iterable[Entry]) -> list[Entry]:
    """Folds repeats of one kernel into the first."""
    distinct: dict[object, Entry] = {}
    for entry in entries:
        sizes = example_sizes(entry.workload)
        key = (entry.workload.key, sizes, entry.name, entry.threads, entry.target, entry.device, entry.cold)
        first = distinct.get(key)
        distinct[key] = entry if first is None else _folded(first, entry)
    return list(distinct.values())


def _folded(first: Entry, repeat: Entry) -> Entry:
    if first.space and repeat.space and first.space != repeat.space:
        raise InputError(
            f"{first.workload.name} is listed with two spaces, {first.space} and {repeat.space}: "
            "keep one, or tune them in separate runs, and the faster wins"
        )
    trials = max((entry.trials for entry in (first, repeat) if entry.trials is not None), default=None)
    return replace(first, weight=first.weight + repeat.weight, trials=trials, space=first.space or repeat.space)
