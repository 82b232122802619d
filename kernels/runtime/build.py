"""From a workload or a schedule to a kernel, without tuning."""

from tilewright.kernels.codegen.compile import compile_schedule
from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.gpu.runtime.driver import check_runs_on_gpu
from tilewright.kernels.runtime.kernel import Kernel, thread_count
from tilewright.kernels.runtime.program import check_runs_here
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.target import Target, resolve_target


def build(workload: Workload | Schedule, threads: int | None = None, target: str | Target | None = None) -> Kernel:
    """Compiles a schedule as it stands, or a workload with its default schedule."""
    count, resolved = thread_count(threads), resolve_target(target)
    (check_runs_on_gpu if resolved.is_gpu else check_runs_here)(resolved)
    if isinstance(workload, Schedule):
        schedule = workload
    elif isinstance(workload, Workload):
        from tilewright.kernels.space.derive import default_schedule  # loading a winner needs no rules

        schedule = default_schedule(workload, resolved, count)
    else:
        remedy = "tw.workload(spec)" if isinstance(workload, str) else "tw.Workload(inputs, outputs)"
        raise InputError(f"build takes a Workload or a Schedule, not {type(workload).__name__}: use {remedy}")
    if resolved.is_gpu:
        from tilewright.kernels.gpu.runtime.kernel import GpuKernel

        return GpuKernel(schedule.mod, compile_schedule(schedule, resolved))
    return Kernel(schedule.mod, compile_schedule(schedule, resolved), count)
