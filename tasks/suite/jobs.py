"""A suite's entries as the tuner takes them."""

from typing import Any

from tilewright.tasks.suite.entry import Entry
from tilewright.tasks.suite.objects import load_object
from tilewright.tasks.tuning.settings import Job


def job_of(entry: Entry) -> Job:
    space: Any = entry.space and load_object(entry.space)
    return Job(
        entry.workload,
        weight=entry.weight,
        trials=entry.trials,
        threads=entry.threads,
        target=entry.target,
        cold=entry.cold,
        device=entry.device,
        space=space,
    )
