"""What every kind of device knows of a task: its tensors, and what counts as its right answer."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.kernels.expr.dtypes import is_float
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.kernels.platform.guarded import POISON
from tilewright.kernels.reference.reference import Reference
from tilewright.tasks.measure.records import CandidateError

Bytes: TypeAlias = NDArray[np.uint8]

INTEGER_POISON = 0xA5  # all ones would be -1 or 255, which right answers are full of


class Bench:
    def __init__(self, workload: Workload, reference: Reference) -> None:
        self.sizes = [workload.sizes[size.name] for size in workload.size_vars]
        self.tensors = [(t.name, workload.shape_of(t), np.dtype(t.dtype)) for t in workload.inputs + workload.outputs]
        self.first_output, self._reference = len(workload.inputs), reference
        self.tensor_bytes = sum(math.prod(shape) * dtype.itemsize for _, shape, dtype in self.tensors)

    def check_results(self, results: Sequence[Bytes], extra_error: float) -> None:
        """`results` are the bytes of the outputs, which were poisoned before the call."""
        outputs: list[NDArray[Any]] = []
        listed = zip(self.tensors[self.first_output :], results, self._reference.expected, strict=True)
        for (name, shape, dtype), raw, expected in listed:
            # The reference of a large workload knows only a sample of the output; poison shows everywhere.
            bits = raw.view(f"u{dtype.itemsize}")
            poisoned = is_float(dtype.name) and bits.max(initial=0) == np.iinfo(bits.dtype).max
            if poisoned and not np.isnan(expected.values).any():  # a NaN that is due may have the same bits
                index = ", ".join(map(str, np.unravel_index(bits.argmax(), shape)))
                message = f"{name}[{index}] was never written, or was computed from memory that was never written"
                raise CandidateError(MeasureErrorNo.WRONG_ANSWER, message)
            outputs.append(raw.view(dtype).reshape(shape))
        if mismatch := self._reference.check(outputs, extra_error):
            raise CandidateError(MeasureErrorNo.WRONG_ANSWER, mismatch)


def poison_for(dtype: np.dtype[Any]) -> int:
    return POISON if is_float(dtype.name) else INTEGER_POISON
