"""What a remote worker does for a tuner: exactly what a local runner and builder do, in processes of its own."""

import time
from functools import cache

from tilewright.kernels.platform.timing_lock import timing_alone
from tilewright.tasks.measure.builder import LocalBuilder
from tilewright.tasks.measure.jobs import Assignment, BuildJob, Built
from tilewright.tasks.measure.records import MeasureResult
from tilewright.tasks.measure.sampling import Timing
from tilewright.tasks.measure.station import Station

_station = cache(Station)
_builder = cache(LocalBuilder)


def measure(
    assignment: Assignment, kernel: bytes, timing: Timing, timeout: float | None, cooldown: float
) -> MeasureResult:
    with timing_alone():
        result = _station().measure(assignment, kernel, timing, timeout)
        time.sleep(cooldown)
    return result


def compare(assignment: Assignment, kernels: list[bytes], timing: Timing, timeout: float | None) -> list[MeasureResult]:
    return _station().compare(assignment, kernels, timing, timeout)


def build(jobs: list[BuildJob]) -> list[Built]:
    return _builder().build_jobs(jobs)
