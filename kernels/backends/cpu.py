"""The back end for x86-64 and AArch64."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.kernels.backends import Backend
from tilewright.kernels.codegen.compiled import Compiled
from tilewright.kernels.codegen.llvm import assemble_ir, compile_ir
from tilewright.kernels.platform.forking import no_fork
from tilewright.kernels.platform.machine import machine_class
from tilewright.kernels.runtime.kernel import Kernel
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.state import UNROLLED, VECTORIZED
from tilewright.kernels.schedule.variants import Variant
from tilewright.kernels.schedule.winograd import added_error
from tilewright.kernels.target import Target, host_target

if TYPE_CHECKING:
    from tilewright.kernels.codegen.dispatch import KernelModule
    from tilewright.kernels.space.order import Rule


def _rules() -> tuple[Rule, ...]:
    from tilewright.kernels.space.order import RULES  # loading a winner needs none

    return RULES


def _module(variants: Sequence[Variant], target: Target, symbol: str) -> KernelModule:
    with no_fork:
        from tilewright.kernels.codegen.dispatch import LoweredKernel  # code from the cache needs no code generator

    return LoweredKernel.of(variants, target).module(target, symbol)


def _llvm(schedule: Schedule, target: Target, symbol: str) -> str:
    return _module([Variant(schedule)], target, symbol).text()


def _compile(variants: Sequence[Variant], target: Target, symbol: str) -> Compiled:
    module = _module(variants, target, symbol)
    code, error = compile_ir(module.text(), module.target), max(added_error(each.schedule.stages) for each in variants)
    return Compiled(code, symbol, module.target, module.prepared_bytes, module.tasks > 0, error, module.unread)


BACKEND = Backend(
    native="native",
    threaded=True,
    links=True,
    dispatches=True,
    static_marks=(VECTORIZED, UNROLLED),
    rules=_rules,
    check_limits=lambda schedule, target: None,
    emit_llvm=_llvm,
    emit_assembly=lambda schedule, target, symbol: assemble_ir(_llvm(schedule, target, symbol), target),
    compile=_compile,
    here=lambda: (host_target(), machine_class()),
    load=Kernel,
)
