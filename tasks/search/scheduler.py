"""Task schedulers. `TaskScheduler.visit` is the one tuning round: the flow and direct runs go through it too."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.kernels.platform.timing_lock import between_timings
from tilewright.tasks.measure.measurer import ProgramBuilder, ProgramRunner
from tilewright.tasks.measure.records import BuildResult, MeasureInput, MeasureResult
from tilewright.tasks.search.callbacks import MeasureCallback
from tilewright.tasks.search.candidate import MeasureCandidate, RunnerResult
from tilewright.tasks.search.context import TuneContext
from tilewright.tasks.search.cost_model import CostModel
from tilewright.tasks.search.database import Database
from tilewright.tasks.search.stages import Stage, StageName, StageWrapper, T, call_directly
from tilewright.tasks.search.strategy import SearchStrategy


@dataclass
class Standing:
    """How far a task has come. `curve` is its best time after each trial since the first success, stored ones too."""

    rounds: int = 0
    trials: int = 0
    curve: list[float] = field(default_factory=list)

    @property
    def best(self) -> float | None:
        return self.curve[-1] if self.curve else None

    def add(self, seconds: float | None) -> None:
        if times := [time for time in (seconds, self.best) if time]:
            self.curve.append(min(times))


class TaskScheduler(ABC):
    """Owns its tasks, and measures one batch of one of them at a time. A subclass decides whose turn it is."""

    def __init__(
        self,
        tasks: Sequence[TuneContext],
        builder: ProgramBuilder,
        runner: ProgramRunner,
        database: Database | None,
        cost_model: CostModel | None = None,
        measure_callbacks: Sequence[MeasureCallback] | None = None,
        *,
        max_trials: int | None = None,
        stage: StageWrapper = call_directly,
    ) -> None:
        self.tasks, self.builder, self.runner = list(tasks), builder, runner
        self.database, self.cost_model, self.measure_callbacks = database, cost_model, list(measure_callbacks or ())
        self.max_trials = max_trials  # no batch starts once all tasks together have had this many
        self.stage = stage
        self.active: list[int] = []
        self.standings = [Standing() for _ in self.tasks]
        for context in self.tasks:
            context.database = database if context.database is None else context.database
            context.cost_model = cost_model if context.cost_model is None else context.cost_model

    @abstractmethod
    def next_task_id(self) -> int:
        """One of `active`, which is not empty."""

    def tune(self) -> None:
        self.start()
        while self.active and (self.max_trials is None or sum(s.trials for s in self.standings) < self.max_trials):
            self.visit(self.next_task_id())
        for context in self.tasks:
            context.strategy.post_tuning()

    def start(self) -> None:
        for task_id, context in enumerate(self.tasks):
            context.initialize()
            begin_search(context.strategy, context)
            self.standings[task_id] = Standing()
            for observation in context.observations():
                self.standings[task_id].add(observation.seconds)
        self.active = list(range(len(self.tasks)))

    def visit(self, task_id: int) -> None:
        """One round: sample, build, run, record. A task that has nothing left to measure leaves `active`."""
        context, standing = self.tasks[task_id], self.standings[task_id]

        def staged(name: StageName, work: Callable[[], T]) -> T:
            return self.stage(Stage(name, context.task_name, standing.rounds), work)

        candidates = staged("sample", partial(_sample, context.strategy))
        if not candidates:
            self.active.remove(task_id)
            return
        batch = _Batch(context, candidates, self.builder, self.runner)
        builds = staged("build", batch.build)
        results = staged("run", batch.run)
        standing.trials += len(results)
        for result in results:
            standing.add(result.seconds)

        steps = [partial(context.strategy.notify_runner_results, context, candidates, results)]
        steps += [partial(each.apply, self, task_id, candidates, builds, results) for each in self.measure_callbacks]
        staged("record", partial(_run_each_once, steps))
        standing.rounds += 1


class RoundRobin(TaskScheduler):
    """Visits the tasks in order, over and over."""

    _last = -1

    def start(self) -> None:
        super().start()
        self._last = -1

    def next_task_id(self) -> int:
        self._last = next((task_id for task_id in self.active if task_id > self._last), self.active[0])
        return self._last


class GradientBased(TaskScheduler):
    """Visits the task whose next trials promise the largest fall in the sum of weight × best time.

    The promise blends a task's recent gain with the hope that remains after its number of trials, stored ones too.
    """

    WARM_UP = 16  # trials that every task gets first
    WINDOW = 32  # trials over which the recent gain is taken
    RECENT = 0.5  # that gain's part in the blend
    FLOOR = 0.2  # no task falls below this part of an equal share

    def next_task_id(self) -> int:
        trials = {task_id: self.standings[task_id].trials for task_id in self.active}
        least = min(trials, key=trials.__getitem__)
        if trials[least] < max(self.WARM_UP, self.FLOOR * sum(trials.values()) / len(trials)):
            return least
        return max(self.active, key=self._promise)

    def _promise(self, task_id: int) -> float:
        curve = self.standings[task_id].curve
        if not curve:
            return 0.0
        recent = (curve[max(0, len(curve) - 1 - self.WINDOW)] - curve[-1]) / self.WINDOW
        hope = curve[-1] / len(curve)
        return self.tasks[task_id].weight * (self.RECENT * recent + (1 - self.RECENT) * hope)


def begin_search(strategy: SearchStrategy, context: TuneContext) -> None:
    wanted = getattr(strategy, "reads_design_spaces", True)  # users' strategies need not derive from ours
    strategy.pre_tuning(context.space.generate_design_space(context.workload) if wanted else [])


def _sample(strategy: SearchStrategy) -> list[MeasureCandidate] | None:
    with between_timings():
        return strategy.generate_measure_candidates()


def _run_each_once(steps: list[partial[None]]) -> None:
    """A retry goes on from the step that failed."""
    while steps:
        steps[0]()
        del steps[0]


class _Batch:
    """Builds and runs the valid candidates, and answers for the invalid ones itself."""

    def __init__(
        self, context: TuneContext, candidates: list[MeasureCandidate], builder: ProgramBuilder, runner: ProgramRunner
    ) -> None:
        self.candidates, self.builder, self.runner = candidates, builder, runner
        self.inputs = [MeasureInput(context.measure_task, each.sch) for each in candidates if each.error is None]
        self.built: list[BuildResult] | None = None

    def build(self) -> list[BuildResult]:
        self.built = self.builder.build(self.inputs, 0) if self.inputs else []
        return self._merge(self.built, lambda error: BuildResult("", (), MeasureErrorNo.INSTANTIATION_ERROR, error, 0))

    def run(self) -> list[RunnerResult]:
        if self.built is None:  # an earlier attempt has used the files up
            self.build()
        built, self.built = self.built or [], None
        results = self.runner.run(self.inputs, built, 0) if self.inputs else []
        merged = self._merge(results, lambda error: MeasureResult.failure(MeasureErrorNo.INSTANTIATION_ERROR, error, 0))
        return [RunnerResult.of(result) for result in merged]

    def _merge(self, of_valid: Sequence[T], of_invalid: Callable[[str], T]) -> list[T]:
        remaining = iter(of_valid)
        return [next(remaining) if each.error is None else of_invalid(each.error) for each in self.candidates]
