"""From a schedule to machine code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilewright.kernels.codegen.functions import Module
from tilewright.kernels.codegen.llvm import assemble_ir, compile_ir
from tilewright.kernels.codegen.llvm import llvm_version as llvm_version
from tilewright.kernels.lower.passes import lower
from tilewright.kernels.schedule.winograd import added_error
from tilewright.kernels.target import Target

if TYPE_CHECKING:
    from tilewright.kernels.gpu.codegen.module import GpuModule
    from tilewright.kernels.schedule.schedule import Schedule

CODEGEN_VERSION = 1  # raise it when the same trace compiles to code of another speed: stored timings then only guide


@dataclass(frozen=True, slots=True)
class Compiled:
    """A position-independent object, or PTX. `prepared` are the bytes of each buffer that `SYMBOL_prepare` fills."""

    object_code: bytes
    symbol: str
    target: Target
    prepared: tuple[int, ...]
    parallel: bool
    extra_error: float = 0.0  # that algebraic rewrites declare, as a share of an output's largest magnitude


def compile_schedule(schedule: Schedule, target: Target, symbol: str = "tw_kernel") -> Compiled:
    module = _module(schedule, target, symbol)
    if isinstance(module, Module):
        code, parallel = compile_ir(module.text(), target), module.tasks > 0
    else:
        code, parallel = module.ptx().encode(), False
    return Compiled(code, symbol, target, module.program.prepared_bytes, parallel, added_error(schedule.stages))


def emit_llvm(schedule: Schedule, target: Target, symbol: str = "tw_kernel") -> str:
    return _module(schedule, target, symbol).text()


def emit_assembly(schedule: Schedule, target: Target) -> str:
    if target.is_gpu:
        return compile_schedule(schedule, target).object_code.decode()
    return assemble_ir(emit_llvm(schedule, target), target)


def _module(schedule: Schedule, target: Target, symbol: str) -> Module | GpuModule:
    if target.is_gpu:
        from tilewright.kernels.gpu.codegen.module import GpuModule  # a CPU's kernel loads sooner without these
        from tilewright.kernels.gpu.lower.build import lower_for_gpu

        return GpuModule(lower_for_gpu(schedule, target), target, symbol)
    return Module(lower(schedule, target), target, symbol)
