"""What the store's other records give a task: its first candidates, and a cost model's first lessons."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.schedule.choice import following
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.storage.records import Measured
from tilewright.storage.replay import replay
from tilewright.storage.store import Store
from tilewright.tasks.search.boosted import Lesson
from tilewright.tasks.search.candidate import Decisions, MeasureCandidate, instantiate
from tilewright.tasks.search.context import TuneContext
from tilewright.tasks.search.moves import follow
from tilewright.tasks.search.trial_log import TrialLog

_NEIGHBOURS = 3
_OUTDATED = 3
# Each lesson costs a replay, and a run should start at once. Other kinds of workload teach the least.
_OWN_LESSONS, _NEIGHBOUR_LESSONS, _OTHER_LESSONS = 96, 40, 16


def openers(context: TuneContext, log: TrialLog, transfer: bool) -> list[MeasureCandidate]:
    """The default, the task's best under older versions, and its neighbours' winners; less what the run has had."""
    candidates = [] if log.trials else [default_candidate(context)]
    if not any(trial.origin == "search" for trial in log.trials):
        for decisions in (*_outdated(log), *(_neighbours(context, log) if transfer else ())):
            candidate = follow(context, decisions)
            if candidate is not None and candidate.error is None:
                candidate.origin = "transfer"
                candidates.append(candidate)
    return list(filter(None, candidates))


def default_candidate(context: TuneContext) -> MeasureCandidate | None:
    """None if a postprocessor rejects it."""
    space, chooser = context.space.default_space(), following({})
    candidate = instantiate(context, chooser, space)
    if candidate is None:
        space.schedules(context.workload, chooser, 0)  # lets the rules' own error through
        return None
    candidate.origin = "default"
    return candidate


def lessons(context: TuneContext, log: TrialLog, transfer: bool) -> Iterator[Lesson]:
    """Stored timings of this task, its nearest neighbour and the latest others, with their schedules made again."""
    own = [trial for trial in (*log.earlier, *log.store.trials(log.task, run=log.author.run)) if trial.seconds]
    own = own[:: len(own) // _OWN_LESSONS + 1]
    others = []
    if transfer:
        for champion in log.store.nearest(context.workload, log.task, space=log.author.space, limit=1):
            others += [trial for trial in log.store.trials(champion.task, earlier=_NEIGHBOUR_LESSONS) if trial.seconds]
        others += log.store.other_trials(log.task, tasks=2, each=_OTHER_LESSONS)
    for task, trials in groupby([*own, *others], key=lambda trial: trial.task):
        with suppress(InputError):  # a lost expression
            workload = context.workload if task == log.task else log.store.workload(task)
            for trial in trials:
                if (sch := schedule_of(log.store, trial, workload)) is not None:
                    yield Lesson(sch, context.target, task.threads, trial.fingerprint, trial.seconds)


def schedule_of(store: Store, record: Measured, workload: Workload) -> Schedule | None:
    """None if this release refuses the stored trace."""
    try:
        return replay(store, record, workload)
    except ValueError:
        return None


def _outdated(log: TrialLog) -> list[Decisions]:
    old = [t for t in log.earlier if t.seconds and not t.is_current and t.space == log.author.space]
    return [trial.decisions for trial in sorted(old, key=lambda trial: trial.seconds or 0)[:_OUTDATED]]


def _neighbours(context: TuneContext, log: TrialLog) -> Iterator[Decisions]:
    """Each winner as its departures from its own shape's defaults, and as it stands."""
    for champion in log.store.nearest(context.workload, log.task, space=log.author.space, limit=_NEIGHBOURS):
        with suppress(InputError):
            workload, space = log.store.workload(champion.task), copy.copy(context.space)
            there = TuneContext(
                workload, target=context.target, space_generator=space, num_threads=champion.task.threads
            )
            there.initialize()
            if original := follow(there, champion.decisions):
                yield original.overrides
        yield champion.decisions
