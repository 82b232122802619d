"""Checks and times built candidates, one at a time, in another process on this machine."""

import time
import warnings
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from tilewright.kernels.errors import InputError
from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.kernels.platform.timing_lock import timing_alone
from tilewright.tasks.measure.files import remove_file
from tilewright.tasks.measure.measurer import ProgramRunner, check_timeout, print_marks
from tilewright.tasks.measure.records import BuildResult, MeasureInput, MeasureResult, MeasureTask
from tilewright.tasks.measure.sampling import Timing
from tilewright.tasks.measure.timing_process import TimingProcess

RunJob: TypeAlias = tuple[MeasureTask, bytes]


class JobRunner(ProgramRunner):
    """What the local and the remote runner share: the settings, failed builds, built files and the cost accounts."""

    def __init__(self, timeout: float | None, timing: Timing, cooldown_interval: float) -> None:
        if not cooldown_interval >= 0:
            raise InputError(f"cooldown_interval must be at least 0, not {cooldown_interval}")
        self.timeout, self.timing, self.cooldown_interval = check_timeout(timeout), timing, cooldown_interval
        self.number, self.repeat, self.min_repeat_ms = timing.number, timing.repeat, timing.min_repeat_ms
        self.enable_cpu_cache_flush = timing.cold

    @abstractmethod
    def _run_jobs(self, jobs: list[RunJob]) -> list[MeasureResult]: ...

    @abstractmethod
    def _compare_kernels(self, task: MeasureTask, kernels: list[bytes]) -> list[MeasureResult]: ...

    def run(
        self, inputs: Sequence[MeasureInput], build_results: Sequence[BuildResult], verbose: int = 1
    ) -> list[MeasureResult]:
        if (threads := max((candidate.task.threads for candidate in inputs), default=1)) > self.device.cores:
            warnings.warn(f"timing {threads} threads where only {self.device.cores} cores may be used", stacklevel=2)
        results = _with_built_files(inputs, build_results, self._run_jobs)
        print_marks("timed", results, verbose)
        return results

    def compare(self, inputs: Sequence[MeasureInput], build_results: Sequence[BuildResult]) -> list[MeasureResult]:
        return _with_built_files(inputs, build_results, self._compare_jobs)

    def hurry(self, hurried: bool) -> None:
        self.timing = replace(self.timing, hurried=hurried)

    def _compare_jobs(self, jobs: list[RunJob]) -> list[MeasureResult]:
        if len({task.token for task, _ in jobs}) > 1:
            raise InputError("only kernels of one task can be compared")
        return self._compare_kernels(jobs[0][0], [kernel for _, kernel in jobs])


class LocalRunner(JobRunner):
    """After one checked call, takes `repeat` samples of `number` calls, or of enough calls to fill `min_repeat_ms`.

    `timeout` is per candidate; None scales it with the workload. `enable_cpu_cache_flush` times single calls on cold
    caches. `adaptive` is how tuning runs: slow kernels get fewer calls, and drift and disturbance are corrected.
    """

    def __init__(
        self,
        timeout: float | None = 10,
        number: int = 3,
        repeat: int = 1,
        min_repeat_ms: float = 100,
        cooldown_interval: float = 0.0,
        enable_cpu_cache_flush: bool = False,
        *,
        adaptive: bool = False,
    ) -> None:
        timing = Timing(number, repeat, min_repeat_ms, enable_cpu_cache_flush, adaptive)
        super().__init__(timeout, timing, cooldown_interval)
        self._process = TimingProcess()

    def close(self) -> None:
        self._process.close()

    def _run_jobs(self, jobs: list[RunJob]) -> list[MeasureResult]:
        results = []
        with timing_alone():  # for the whole batch, or each candidate would wait for another run's builds
            for task, kernel in jobs:
                results.append(self._process.measure(task, kernel, self.timing, self.timeout))
                time.sleep(self.cooldown_interval)
        return results

    def _compare_kernels(self, task: MeasureTask, kernels: list[bytes]) -> list[MeasureResult]:
        return self._process.compare(task, kernels, self.timing, self.timeout)


def _with_built_files(
    inputs: Sequence[MeasureInput],
    build_results: Sequence[BuildResult],
    run: Callable[[list[RunJob]], list[MeasureResult]],
) -> list[MeasureResult]:
    """Runs what was built, passes the failures through, and deletes the files whatever happens."""
    jobs, results = {}, {}
    try:
        for position, (candidate, built) in enumerate(zip(inputs, build_results, strict=True)):
            if built.error_no:
                results[position] = MeasureResult.failure(built.error_no, built.error_msg, 0.0)
                continue
            _ = candidate.task.token  # raises for a user's inputs or reference that do not fit
            try:
                jobs[position] = candidate.task, Path(built.filename).read_bytes()
            except OSError as error:
                message = f"the built file cannot be read: {error}"
                results[position] = MeasureResult.failure(MeasureErrorNo.COMPILE_DEVICE, message, 0.0)
    finally:
        for built in build_results:
            if built.filename:
                remove_file(built.filename)
    if jobs:
        results |= zip(jobs, run(list(jobs.values())), strict=True)
    return [
        replace(results[position], all_cost=built.time_cost + results[position].all_cost)
        for position, built in enumerate(build_results)
    ]
