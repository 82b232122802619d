"""The builder and runner that tuning uses."""

from typing import Any

from tilewright.tasks.measure.builder import LocalBuilder
from tilewright.tasks.measure.measurer import ProgramBuilder, ProgramMeasurer, ProgramRunner
from tilewright.tasks.measure.runner import LocalRunner


def open_measurer(
    *,
    device: str | None = None,
    scheduler: str | None = None,
    build_device: str | None = None,
    priority: int = 1,
    insecure: bool = False,
    cold: bool = False,
    build_timeout: float | None = None,
    run_timeout: float | None = None,
) -> ProgramMeasurer:
    """Starts the workers and returns without waiting for them, so call it early. One serves any number of tasks.

    `device` and `build_device` are keys of workers on the Dask `scheduler` (default: `TILEWRIGHT_SCHEDULER`); None
    means this machine. A timeout of None scales with the workload.
    """
    timing: dict[str, Any] = {
        "timeout": run_timeout,
        "number": 1,
        "repeat": 7,
        "min_repeat_ms": 0.5,
        "enable_cpu_cache_flush": cold,
        "adaptive": True,
    }
    builder: ProgramBuilder
    runner: ProgramRunner
    if device is None:
        runner = LocalRunner(**timing)
    else:
        from tilewright.tasks.measure.remote.runner import RPCRunner

        runner = RPCRunner(device, scheduler, None, priority, None, insecure=insecure, **timing)
    if build_device is None:
        builder = LocalBuilder(build_timeout)
    else:
        from tilewright.tasks.measure.remote.builder import RPCBuilder

        builder = RPCBuilder(build_device, scheduler, None, priority, build_timeout, insecure=insecure)
    return ProgramMeasurer(builder, runner, verbose=0)
