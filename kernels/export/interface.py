"""The C functions of a kernel and their parameters, from which both the header and the code are made."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from tilewright.kernels.export.manifest import ExportedKernel
from tilewright.kernels.export.symbols import distinct, identifier
from tilewright.kernels.expr.nodes import Tensor, Var


@dataclass(frozen=True)
class Function:
    """Its parameters are the handle of bound constants (unless it is `whole`), inputs, outputs, then sizes."""

    role: Literal["whole", "bind", "run"]
    name: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    sizes: Sequence[Var]


def functions_of(kernel: ExportedKernel) -> list[Function]:
    workload, constants = kernel.workload, kernel.constants
    whole = Function("whole", kernel.name, workload.inputs, workload.outputs, workload.size_vars)
    if not constants:
        return [whole]
    fixed = {size for tensor in constants for extent in tensor.extents for size in extent.variables}
    varying = [tensor for tensor in workload.inputs if tensor not in constants]
    return [
        whole,
        Function("bind", f"{kernel.name}_bind", constants, (), [s for s in workload.size_vars if s in fixed]),
        Function("run", f"{kernel.name}_run", varying, workload.outputs, [s for s in whole.sizes if s not in fixed]),
    ]


def names_of(kernel: ExportedKernel) -> list[str]:
    """Everything that the header declares for the kernel."""
    more = [f"{kernel.name}_constants", f"{kernel.name}_release"] if kernel.constants else []
    return [*(function.name for function in functions_of(kernel)), *more]


def parameter_names(kernel: ExportedKernel) -> dict[Tensor | Var, str]:
    """The prefixes keep a tensor called `I` or `N` clear of the host's macros."""
    workload = kernel.workload
    groups: dict[str, Sequence[Tensor | Var]] = {
        "in": workload.inputs,
        "out": workload.outputs,
        "size": workload.size_vars,
    }
    names = {thing: identifier(f"{prefix} {thing.name}") for prefix, things in groups.items() for thing in things}
    return dict(zip(names, distinct(list(names.values())), strict=True))
