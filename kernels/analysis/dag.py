"""A graph of tensors together with everything that can be told about it."""

from collections.abc import Sequence

from tilewright.kernels.analysis.access import AccessAnalyzer
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.printing import format_definition
from tilewright.kernels.expr.walk import tensors_in_order
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.schedule.schedule import Schedule


class ComputeDAG:
    """Takes a workload, or a list of tensors whose computed members are the outputs. It prints each op's definition.

    Attributes:
        ops: Every tensor, producers first: a depth-first walk from the outputs, with inputs in order of first read.
    """

    def __init__(self, tensors: Workload | Sequence[Tensor]) -> None:
        self.workload = tensors if isinstance(tensors, Workload) else _workload(tensors)
        self.access_analyzer = AccessAnalyzer(self.workload.tensors)
        self.ops = list(self.workload.tensors)

    @property
    def init_state(self) -> Schedule:
        """A new schedule with one untouched stage for each op. Its `compute_inline` takes a position in `ops`."""
        return Schedule(self.workload)

    @property
    def flop_ct(self) -> int:
        """The same as `workload.flops`."""
        return self.workload.flops

    def __str__(self) -> str:
        return "\n".join(f"{op!r} = {'placeholder' if op.body is None else format_definition(op)}" for op in self.ops)


def _workload(tensors: Sequence[Tensor]) -> Workload:
    outputs = [tensor for tensor in tensors if not isinstance(tensor, Tensor) or tensor.body is not None]
    reached = tensors_in_order(tensor for tensor in tensors if isinstance(tensor, Tensor))
    inputs = dict.fromkeys(tensor for tensor in (*tensors, *reached) if tensor not in outputs and tensor.body is None)
    return Workload(list(inputs), outputs)
