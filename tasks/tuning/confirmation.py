"""The end of a task: its finalists, the default and the stored champion are timed side by side, and one is kept."""

import json
import math
import statistics
from dataclasses import dataclass, replace

from tilewright.kernels.schedule.schedule import Schedule
from tilewright.storage.records import Champion, Measured
from tilewright.tasks.measure.measurer import ProgramMeasurer
from tilewright.tasks.measure.records import MeasureInput
from tilewright.tasks.measure.timing_process import RACE_ROUNDS, RACE_SAMPLE_MS, RACE_SECONDS
from tilewright.tasks.measure.winner import choose_winner, standings
from tilewright.tasks.search.candidate import Decisions
from tilewright.tasks.search.context import TuneContext
from tilewright.tasks.search.trial_log import TrialLog
from tilewright.tasks.tuning.transfer import default_candidate, schedule_of

FINALISTS = 5
# The longer the search, the more of its fastest trials owe their place to luck. So more are timed again, in heats.
_HEAT, _TRIALS_PER_HEAT, _MOST_HEATS = 8, 128, 5
_FRESH_PROCESS = 0.3  # seconds
CONTENTION = 1.2  # a trial this much slower than the second fastest is no finalist; the fastest may be a fluke


@dataclass(frozen=True)
class _Rival:
    sch: Schedule
    space: str
    decisions: Decisions


def crown(
    context: TuneContext,
    log: TrialLog,
    measurer: ProgramMeasurer,
    holder: Champion | None,
    *,
    pinned: bool,
    noisy: bool,
    most_nominees: int,
) -> tuple[Champion, Schedule]:
    """Stores and returns the winner. A pinned champion wins as long as it works; any other, unless clearly beaten."""
    rivals: dict[str, _Rival] = {}

    def enter(sch: Schedule | None, space: str, decisions: Decisions) -> int | None:
        if sch is None:
            return None
        fingerprint = sch.fingerprint()
        rivals.setdefault(fingerprint, _Rival(sch, space, decisions))
        return list(rivals).index(fingerprint)

    champion = None
    if holder:
        champion = enter(schedule_of(log.store, holder, context.workload), holder.space, holder.decisions)
    plain = default_candidate(context)
    default = enter(plain.sch, log.author.space, plain.decisions) if plain and plain.error is None else None
    if not (pinned and champion is not None):
        trials = _contenders(log, holder)[:most_nominees]
        revived = ((schedule_of(log.store, trial, context.workload), trial) for trial in trials)
        nominees = [_Rival(sch, trial.space, trial.decisions) for sch, trial in revived if sch is not None]
        for finalist in _finalists(context, measurer, nominees):
            enter(finalist.sch, finalist.space, finalist.decisions)
    if not rivals:
        raise ValueError(f"the space's default is invalid ({plain and plain.error}), and nothing else was measured")

    results = measurer.compare(context.measure_task, [rival.sch for rival in rivals.values()])
    held = pinned and champion is not None and results[champion].ok
    winner = champion if held and champion is not None else choose_winner(results, default=default, champion=champion)
    (fingerprint, rival), result = list(rivals.items())[winner], results[winner]
    record = Champion(
        task=log.task,
        run=log.author.run,
        space=rival.space,
        decisions=dict(rival.decisions),
        trace=json.dumps(rival.sch.trace.as_json(), separators=(",", ":")),
        fingerprint=holder.fingerprint if holder and winner == champion else fingerprint,  # a pin goes by this
        run_secs=tuple(result.costs),
        seconds=result.seconds or 0.0,
        spread=result.spread,
        noisy=noisy or result.noisy,
        default_seconds=None if default is None else results[default].seconds,
        previous_seconds=None if champion is None else results[champion].seconds,
    )
    record = replace(record, host=result.device.host) if result.device else record
    log.store.add_champion(record)
    return record, rival.sch


def nominee_count(trials: int) -> int:
    heats = min(trials // _TRIALS_PER_HEAT, _MOST_HEATS)
    return heats * _HEAT if heats > 1 else FINALISTS


def _contenders(log: TrialLog, holder: Champion | None) -> list[Measured]:
    """This run's fastest trials, and those of any run that was killed before its own comparison."""
    since = holder.measured_at if holder else 0.0
    unjudged = [trial for trial in log.earlier if trial.seconds and trial.is_current and trial.measured_at > since]
    ranked = sorted([*log.leaders, *unjudged], key=lambda trial: trial.seconds or 0)
    limit = CONTENTION * max((trial.seconds or 0 for trial in ranked[:2]), default=0)
    return [trial for trial in ranked if (trial.seconds or 0) <= limit]


def _finalists(context: TuneContext, measurer: ProgramMeasurer, nominees: list[_Rival]) -> list[_Rival]:
    if len(nominees) <= _HEAT:
        return nominees
    heats, qualified = math.ceil(len(nominees) / _HEAT), []
    for heat in (nominees[first::heats] for first in range(heats)):
        inputs = [MeasureInput(context.measure_task, nominee.sch) for nominee in heat]
        results = measurer.runner.compare(inputs, measurer.builder.build(inputs, verbose=0))
        order = standings(results) or range(len(heat))  # a lost device says nothing about them
        qualified += [heat[position] for position in order[: math.ceil(FINALISTS / heats)]]
    return qualified


def affordable_nominees(log: TrialLog, set_up_seconds: float, shortfall: float) -> int:
    """How many there is time for, when `shortfall` seconds of the expected cost are missing."""
    limit = expected_cost(log, set_up_seconds) - shortfall
    counts = range(nominee_count(len(log.trials)), 0, -1)
    return next((count for count in counts if expected_cost(log, set_up_seconds, count) <= limit), 1)


def expected_cost(log: TrialLog, set_up_seconds: float, nominees: int | None = None) -> float:
    """How many seconds `crown` may take. Time that it leaves over goes to the tasks that are still searching."""
    if not log.leaders:
        return 0.0
    call, trial = log.leaders[0].seconds or 0, statistics.median_low(each.cost for each in log.leaders[:_HEAT])

    def comparison(rivals: int) -> float:
        one_round = rivals * (2 * call + RACE_SAMPLE_MS / 1e3)
        race = max(RACE_ROUNDS[0] * one_round, min(RACE_ROUNDS[-1] * one_round, RACE_SECONDS))
        return _FRESH_PROCESS + set_up_seconds + rivals * trial + 1.25 * race

    finalists, cost = nominees or nominee_count(len(log.trials)), 0.0
    if (heats := math.ceil(finalists / _HEAT)) > 1:
        finalists, cost = heats * math.ceil(FINALISTS / heats), heats * comparison(math.ceil(finalists / heats))
    return cost + comparison(min(len(log.trials), finalists + 1) + bool(log.earlier))
