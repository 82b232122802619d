"""What a remote worker does for a tuner: exactly what a local runner and builder do, in processes of its own."""

import time
from functools import cache

from tilewright.kernels.platform.timing_lock import timing_alone
from tilewright.tasks.measure.builder import LocalBuilder
from tilewright.tasks.measure.jobs import BuildJob, Built
from tilewright.tasks.measure.records import MeasureResult, MeasureTask
from tilewright.tasks.measure.sampling import Timing
from tilewright.tasks.measure.timing_process import TimingProcess

_process = cache(TimingProcess)
_builder = cache(LocalBuilder)


def measure(task: MeasureTask, kernel: bytes, timing: Timing, timeout: float | None, cooldown: float) -> MeasureResult:
    with timing_alone():
        result = _process().measure(task, kernel, timing, timeout)
        time.sleep(cooldown)
    return result


def compare(task: MeasureTask, kernels: list[bytes], timing: Timing, timeout: float | None) -> list[MeasureResult]:
    return _process().compare(task, kernels, timing, timeout)


def build(jobs: list[BuildJob]) -> list[Built]:
    return _builder().build_jobs(jobs)
