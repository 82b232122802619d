"""From LLVM's IR to PTX, which the driver compiles for the GPU at hand when it is loaded."""

from functools import cache
from typing import Any

import llvmlite.binding as llvm

from tilewright.kernels.codegen.llvm import optimized
from tilewright.kernels.gpu.architectures import PTX_VERSIONS, capability_of
from tilewright.kernels.target import Target


def assemble_ptx(text: str, target: Target) -> str:
    machine = _machine(target)
    return str(machine.emit_assembly(optimized(text, target, machine)))


@cache
def _machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    capability = capability_of(target)
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=f"sm_{capability}", features=f"+ptx{PTX_VERSIONS[capability]}", opt=3, codemodel="small"
    )
