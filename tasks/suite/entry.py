"""A workload together with what a suite says about it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from tilewright.kernels.expr.workload import Workload
from tilewright.tasks.suite.objects import load_object
from tilewright.tasks.tuning.settings import Job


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
    """Folds repeats of one kernel into the first, which takes on their weight."""
    distinct: dict[object, Entry] = {}
    for entry in entries:
        sizes = tuple(entry.workload.sizes.values())
        key = (entry.workload.key, sizes, entry.name, entry.threads, entry.target, entry.device, entry.cold)
        first = distinct.get(key)
        distinct[key] = entry if first is None else replace(first, weight=first.weight + entry.weight)
    return list(distinct.values())
