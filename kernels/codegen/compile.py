"""From a schedule to machine code."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilewright.kernels.codegen.functions import Module
from tilewright.kernels.codegen.llvm import assemble_ir, compile_ir
from tilewright.kernels.codegen.llvm import llvm_version as llvm_version
from tilewright.kernels.expr.dtypes import BYTES
from tilewright.kernels.lower.passes import lower
from tilewright.kernels.schedule.winograd import added_error
from tilewright.kernels.target import Target

if TYPE_CHECKING:
    from tilewright.kernels.schedule.schedule import Schedule

CODEGEN_VERSION = 1  # raise it when the same trace compiles to code of another speed: stored timings then only guide


@dataclass(frozen=True, slots=True)
class Compiled:
    """A position-independent object. `prepared` are the bytes of each buffer that `SYMBOL_prepare` fills."""

    object_code: bytes
    symbol: str
    target: Target
    prepared: tuple[int, ...]
    parallel: bool
    extra_error: float = 0.0  # that algebraic rewrites declare, as a share of an output's largest magnitude


def compile_schedule(schedule: Schedule, target: Target, symbol: str = "tw_kernel") -> Compiled:
    module = Module(lower(schedule, target), target, symbol)
    prepared = tuple(buffer.size.offset * BYTES[buffer.dtype] for buffer in module.program.prepared)
    code = compile_ir(module.text(), target)
    return Compiled(code, symbol, target, prepared, module.tasks > 0, added_error(schedule.stages))


def emit_llvm(schedule: Schedule, target: Target, symbol: str = "tw_kernel") -> str:
    return Module(lower(schedule, target), target, symbol).text()


def emit_assembly(schedule: Schedule, target: Target) -> str:
    return assemble_ir(emit_llvm(schedule, target), target)
