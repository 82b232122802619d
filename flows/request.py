"""What a user asks to have tuned, whether on the command line, in Python or in Prefect's form."""

import difflib
import os
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from tilewright.flows.options import OPTIONS
from tilewright.kernels.errors import InputError
from tilewright.kernels.target import resolve_target
from tilewright.storage.store import Store
from tilewright.tasks.search.stages import StageWrapper, call_directly
from tilewright.tasks.suite.durations import parse_duration
from tilewright.tasks.suite.entry import merged
from tilewright.tasks.suite.jobs import job_of
from tilewright.tasks.suite.objects import anchored, load_object
from tilewright.tasks.suite.resolve import absolute, rejoined, resolve_entries, suite_settings
from tilewright.tasks.tuning.events import Event, Listener
from tilewright.tasks.tuning.result import RunResult
from tilewright.tasks.tuning.settings import STRATEGIES, Job, TuneSettings

_OVERRIDES = ("trials", "threads", "target", "device", "cold", "space")  # what a suite's rows may also say


@dataclass(frozen=True)
class Request:
    """`words` and `options` are enough for another process to make the same request, unless it is `bound`."""

    words: Sequence[str]
    options: Mapping[str, Any]
    jobs: Sequence[Job]
    settings: TuneSettings
    objects: Mapping[str, Any] = field(default_factory=dict)  # a strategy or cost model made by the caller
    bound: bool = False  # to live objects of this process
    started_at: float = field(default_factory=time.time)

    @classmethod
    def of(cls, words: Sequence[str], options: Mapping[str, Any]) -> Self:
        """Checks everything that can be checked before a server is started. An option overrides what a suite says."""
        started_at = time.time()
        words = rejoined(words)
        given = {name: _portable(name, value) for name, value in options.items() if value is not None}
        settings = suite_settings(words) | given
        given["store"] = settings["store"] = str(Store(settings.get("store")).path)
        cleared: dict[str, Any] = dict.fromkeys(name for name in _OVERRIDES if name in given)
        entries = merged(replace(entry, **cleared) for entry in resolve_entries(words))
        if not entries:
            raise InputError("there is nothing to tune: give a workload, such as matmul:m=512,n=512,k=512")
        jobs = [job_of(entry) for entry in entries]
        checked = TuneSettings(**settings)
        resolve_target(checked.target)
        for reference in (checked.strategy, checked.space, checked.cost_model):
            if reference and reference not in STRATEGIES:
                load_object(reference)
        return cls(list(map(absolute, words)), given, jobs, checked, started_at=started_at)

    def named(self, run: str) -> Self:
        """With this run name, unless the user gave one."""
        run = self.settings.run or run
        return replace(self, options={**self.options, "run": run}, settings=replace(self.settings, run=run))

    def execute(self, listeners: Sequence[Listener], stage: StageWrapper = call_directly) -> RunResult:
        from tilewright.tasks.tuning.run import tune_jobs

        def tell_all(event: Event) -> None:
            for listener in listeners:
                listener(event)

        return tune_jobs(
            self.jobs, self.settings, stage=stage, listener=tell_all, started_at=self.started_at, **self.objects
        )


def _portable(name: str, value: Any) -> Any:
    """The option as a JSON scalar that means the same in any directory."""
    if name not in OPTIONS:
        close = "".join(f"; did you mean {other!r}?" for other in difflib.get_close_matches(name, OPTIONS, n=1))
        raise InputError(f"unknown tuning option {name!r}{close}")
    match OPTIONS[name].metavar:
        case "DURATION":
            return parse_duration(value)
        case "DIR":
            return os.fspath(value.path if isinstance(value, Store) else Path(value))
        case _:
            return anchored(value) if name in ("strategy", "space", "cost_model") else value
