"""The back end for NVIDIA GPUs."""

from tilewright.kernels.backends import Backend
from tilewright.kernels.backends.gpu.codegen.module import GpuModule
from tilewright.kernels.backends.gpu.lower.build import lower_for_gpu
from tilewright.kernels.backends.gpu.rules.order import GPU_RULES
from tilewright.kernels.backends.gpu.runtime.kernel import GpuKernel
from tilewright.kernels.codegen.compiled import Compiled
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.state import UNROLLED, VECTORIZED
from tilewright.kernels.schedule.winograd import added_error
from tilewright.kernels.target import Target, host_gpu


def _module(schedule: Schedule, target: Target, symbol: str) -> GpuModule:
    return GpuModule(lower_for_gpu(schedule, target), target, symbol)


def _compile(schedule: Schedule, target: Target, symbol: str) -> Compiled:
    module = _module(schedule, target, symbol)
    code, prepared = module.ptx().encode(), module.program.prepared_bytes
    return Compiled(code, symbol, target, prepared, False, added_error(schedule.stages))


BACKEND = Backend(
    native="cuda",
    threaded=False,
    links=False,
    dispatches=False,
    static_marks=(VECTORIZED, UNROLLED, "vthread"),
    rules=lambda: GPU_RULES,
    check_limits=lower_for_gpu,
    emit_llvm=lambda schedule, target, symbol: _module(schedule, target, symbol).text(),
    emit_assembly=lambda schedule, target, symbol: _module(schedule, target, symbol).ptx(),
    compile=lambda variants, target, symbol: _compile(variants[0].schedule, target, symbol),
    here=host_gpu,
    load=GpuKernel,
)
