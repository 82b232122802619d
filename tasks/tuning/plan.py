"""One job's way through a run: planned, searched by a task scheduler, confirmed, reported."""

import hashlib
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.kernels.backends import backend_of
from tilewright.kernels.errors import InputError
from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.target import Target, resolve_target
from tilewright.storage.records import TASK_COLUMNS, Champion, Run
from tilewright.storage.store import Store
from tilewright.tasks.measure.device import Device, gpu_of
from tilewright.tasks.measure.health import Health, MeasurementError, explain_failures
from tilewright.tasks.measure.measurer import ProgramMeasurer
from tilewright.tasks.measure.records import MeasureResult, MeasureTask
from tilewright.tasks.search.boosted import BoostedModel
from tilewright.tasks.search.context import TuneContext
from tilewright.tasks.search.mutators import MutateDecision
from tilewright.tasks.search.store_database import StoreDatabase
from tilewright.tasks.search.trial_log import LASTING, Author
from tilewright.tasks.tuning.budget import Budget
from tilewright.tasks.tuning.campaign import Campaign
from tilewright.tasks.tuning.confirmation import FINALISTS, affordable_nominees, crown
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.tuning.parts import MODEL_FREE, Parts
from tilewright.tasks.tuning.result import Ending, TuneResult
from tilewright.tasks.tuning.settings import DEFAULT_TRIALS, TuneSettings
from tilewright.tasks.tuning.transfer import default_candidate, lessons, openers, schedule_of

_HOPELESSLY_INVALID = 256  # invalid points cost next to nothing, so a space may offer many before its first kernel


@dataclass(frozen=True)
class Shared:
    """What all jobs of a run have in common."""

    settings: TuneSettings
    parts: Parts
    store: Store
    run: Run
    resumed: bool
    budget: Budget


class PlannedJob:
    """Making one is the `plan` stage: it resolves the job for its device, and reads its past from the store."""

    def __init__(self, job: Job, shared: Shared, device: Device) -> None:
        settings, parts = shared.settings, shared.parts
        self.shared, self.name = shared, job.workload.name
        device = timing_device(job, settings, device)
        target, threads = resolve(job, settings, device)
        space = parts.spaces.of(job)
        checks = {"inputs": job.inputs, "reference": job.reference, "rtol": job.rtol, "atol": job.atol}
        own_check = any(value is not None for value in checks.values())
        author = Author(
            run=shared.run.run,
            strategy=parts.strategy_name,
            space=space.name,
            seed=settings.seed,
            began=shared.budget.began,
            lasting=LASTING - {MeasureErrorNo.WRONG_ANSWER} if own_check else LASTING,
        )
        cold = settings.cold if job.cold is None else job.cold
        database = StoreDatabase(
            shared.store,
            target=target,
            threads=threads,
            cold=cold,
            rewrites=space.possible_rewrites(job.workload),
            machine=device.machine,
            author=author,
        )
        self.log = log = database.log(job.workload)
        # Earlier trials count, so that tonight's random draws are not last night's.
        seed = hashlib.sha256(f"{settings.seed} {job.workload.key} {len(log.earlier)}".encode()).digest()
        self.context = context = TuneContext(
            job.workload,
            target=target,
            space_generator=space,
            mutator_probs={MutateDecision(): 1.0},
            task_name=self.name,
            rand_state=int.from_bytes(seed[:7]),
            num_threads=threads,
            weight=job.weight,
        )
        context.measure_task = MeasureTask(job.workload, target, threads, **checks)  # type: ignore[arg-type]
        context.database, context.cost_model = database, parts.cost_model
        if parts.cost_model is None and parts.strategy_name not in MODEL_FREE:
            context.cost_model = BoostedModel(partial(lessons, context, log, settings.transfer))
        first = partial(openers, context, log, settings.transfer)
        limit = trial_limit(job, settings)
        self.campaign = Campaign(parts.strategy(), log, first, shared.budget, limit, settings.early_stopping)
        context.search_strategy = self.campaign
        context.initialize()

        self.previous, self.pinned = shared.store.champion(log.task), False
        if self.previous is not None:
            self.pinned = shared.store.is_pinned(log.task)
        self.health = Health(timed=sum(trial.seconds is not None for trial in log.trials))
        self._invalid: list[MeasureResult] = []

    @property
    def key(self) -> str:
        return " ".join(str(getattr(self.log.task, column)) for column in TASK_COLUMNS)

    def check(self, results: Sequence[MeasureResult]) -> None:
        """Raises `MeasurementError` once it is clear that nothing will work."""
        invalid = MeasureErrorNo.INSTANTIATION_ERROR
        self.health.add(result for result in results if result.error_no != invalid)
        if not self.health.timed:
            self._invalid += [result for result in results if result.error_no == invalid]
            if len(self._invalid) >= _HOPELESSLY_INVALID:
                self.require_success()

    def require_success(self) -> None:
        if not self.health.timed and (failures := self.health.failures + self._invalid):
            raise MeasurementError(explain_failures(failures))

    def confirm(self, measurer: ProgramMeasurer, ending: Ending) -> TuneResult:
        """The `confirm` stage. It measures nothing if an earlier attempt has done so since the last trial."""
        held, log, shared = self.previous, self.log, self.shared
        latest = log.trials[-1].measured_at if log.trials else shared.run.started_at
        judged = shared.resumed and held is not None and held.is_current and held.measured_at >= latest
        if ending == "unreached" or (judged and not self.campaign.done):
            return self.unconfirmed(ending)
        self.require_success()
        shortfall = -shared.budget.seconds_to_search - shared.budget.grace / 3
        nominees = affordable_nominees(log, self.campaign.first_trial_seconds, shortfall)
        if ending == "interrupted":
            nominees = min(nominees, FINALISTS)
        champion, schedule = crown(
            self.context, log, measurer, held, pinned=self.pinned, noisy=self.health.noisy, most_nominees=nominees
        )
        return self.result(ending, schedule, champion)

    def unconfirmed(self, ending: Ending) -> TuneResult:
        """The stored champion, or else the default."""
        if self.previous and (schedule := schedule_of(self.log.store, self.previous, self.context.workload)):
            return self.result(ending, schedule, self.previous)
        default = default_candidate(self.context)
        return self.result(ending, default.sch if default else Schedule(self.context.workload))

    def result(
        self,
        ending: Ending,
        schedule: Schedule | None = None,
        champion: Champion | None = None,
        error: str | None = None,
    ) -> TuneResult:
        trials, best, curve = self.log.trials, math.inf, []
        for count, trial in enumerate(trials, 1):
            if trial.seconds and trial.seconds < best:
                best = trial.seconds
                curve.append((count, trial.elapsed, best))
        failures = Counter(MeasureErrorNo(trial.error_no).name for trial in trials if trial.error_no)
        return TuneResult(
            workload=self.context.workload,
            target=self.context.target,
            threads=self.context.num_threads,
            run=self.shared.run.run,
            ending=ending,
            schedule=schedule,
            champion=champion,
            previous=self.previous,
            pinned=self.pinned,
            trials=len(trials),
            failures=dict(failures.most_common()),
            curve=curve,
            error=error,
        )


def resolve(job: Job, settings: TuneSettings, device: Device) -> tuple[Target, int]:
    """The job's target and thread count, where "native" and "all cores" are those of the machine that times."""
    name = job.target or settings.target
    target = device.target if name == backend_of(device.target).native else resolve_target(name)
    target = target.using(device.target.extensions)
    return target, (job.threads or settings.threads or device.cores) if backend_of(target).threaded else 1


def timing_device(job: Job, settings: TuneSettings, machine: Device) -> Device:
    """The machine itself, or its GPU if that is the job's target."""
    return machine if backend_of(job.target or settings.target) is backend_of(machine.target) else gpu_of(machine)


def check_runnable(job: Job, settings: TuneSettings, device: Device) -> None:
    device = timing_device(job, settings, device)
    target, _ = resolve(job, settings, device)
    if not target.runs_on(device.target):
        raise InputError(
            f"{device.host} ({device.target.name}) cannot run code for {target.name}: "
            "time it on a --device that can, or leave out --target"
        )


def trial_limit(job: Job, settings: TuneSettings) -> int | None:
    if job.trials is not None:
        return job.trials
    unbounded = settings.trials is None and settings.time is None and settings.total_trials is None
    return DEFAULT_TRIALS if unbounded else settings.trials
