"""What a task scheduler does with each measured batch."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TypeAlias

from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.tasks.measure.measurer import MeasureCallback
from tilewright.tasks.measure.records import BuildResult, MeasureResult
from tilewright.tasks.search.records import MeasureCandidate
from tilewright.tasks.search.scheduler import TaskScheduler

Batch: TypeAlias = Sequence[MeasureCandidate]
Builds: TypeAlias = Sequence[BuildResult]
Runs: TypeAlias = Sequence[MeasureResult]


class AddToDatabase(MeasureCallback):
    """Commits the batch, failures too."""

    def apply(
        self, scheduler: TaskScheduler, task_id: int, candidates: Batch, builder_results: Builds, runner_results: Runs
    ) -> None:
        context = scheduler.tasks[task_id]
        if context.database is not None:
            context.database.commit_batch(context, candidates, runner_results)


class RemoveBuildArtifact(MeasureCallback):
    """Deletes built files, for runners that do not do so themselves."""

    def apply(
        self, scheduler: TaskScheduler, task_id: int, candidates: Batch, builder_results: Builds, runner_results: Runs
    ) -> None:
        for built in builder_results:
            if built.filename:
                Path(built.filename).unlink(missing_ok=True)


class EchoStatistics(MeasureCallback):
    """Prints each trial and the task's best to stderr."""

    def apply(
        self, scheduler: TaskScheduler, task_id: int, candidates: Batch, builder_results: Builds, runner_results: Runs
    ) -> None:
        context = scheduler.tasks[task_id]

        def speed(seconds: float) -> str:
            return f"{seconds * 1e3:.4g} ms, {context.workload.flops / seconds / 1e9:.4g} GFLOP/s"

        best = f"; best {speed(context.best_seconds)}" if context.best_seconds else ""
        for trial, result in enumerate(runner_results, context.trials - len(runner_results)):
            outcome = speed(result.seconds) if result.seconds else f"failed: {result.error_msg}"
            print(f"{context.task_name} trial {trial}: {outcome}{best}", file=sys.stderr)


class UpdateCostModel(MeasureCallback):
    """Teaches the cost model every candidate that built."""

    def apply(
        self, scheduler: TaskScheduler, task_id: int, candidates: Batch, builder_results: Builds, runner_results: Runs
    ) -> None:
        context = scheduler.tasks[task_id]
        built = [i for i, result in enumerate(builder_results) if result.error_no == MeasureErrorNo.NO_ERROR]
        if context.cost_model is not None and built:
            context.cost_model.update(context, [candidates[i] for i in built], [runner_results[i] for i in built])
