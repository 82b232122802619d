"""Places a model's buffers in one block, so that those which are never needed at the same time share memory."""

from collections.abc import Iterable, Sequence

import numpy as np

from tilewright.kernels.onnx.layers import Layer
from tilewright.kernels.onnx.values import Value
from tilewright.kernels.runtime.program import ALIGNMENT


def plan_memory(
    inputs: Iterable[Value], layers: Sequence[Layer], outputs: Iterable[Value]
) -> tuple[dict[Value, int], int]:
    """Each buffer's offset, and the size of the block. The largest go first, each into the lowest gap that fits."""
    born = dict.fromkeys(inputs, -1) | {layer.output: step for step, layer in enumerate(layers)}
    last_read = {value: step for step, layer in enumerate(layers) for value in layer.inputs}
    dies = born | last_read | dict.fromkeys(outputs, len(layers))
    spans: dict[Value, tuple[int, int]] = {}
    for value in sorted(born, key=_bytes, reverse=True):
        live = (span for other, span in spans.items() if born[other] <= dies[value] and born[value] <= dies[other])
        offset = 0
        for start, end in sorted(live):
            if start - offset >= _bytes(value):
                break
            offset = max(offset, end)
        spans[value] = offset, offset + _bytes(value)
    return {value: start for value, (start, _) in spans.items()}, max((end for _, end in spans.values()), default=0)


def _bytes(value: Value) -> int:
    return -(-value.size * np.dtype(value.dtype).itemsize // ALIGNMENT) * ALIGNMENT
