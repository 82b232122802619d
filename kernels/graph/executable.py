"""A plan with its kernels and packed weights, ready to run."""

import hashlib
import time
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from math import prod
from typing import Any

import numpy as np

from tilewright.kernels.expr.nodes import Buffer
from tilewright.kernels.graph.layers import Layer
from tilewright.kernels.graph.plan import ExecutionPlan
from tilewright.kernels.index.affine import Var
from tilewright.kernels.runtime.arrays import Array, aligned_empty
from tilewright.kernels.runtime.kernel import Kernel
from tilewright.kernels.runtime.signature import shape_at


class Executable:
    """`kernels` go by workload key. `bound` lets the plans of one model share their packed weights."""

    def __init__(
        self, plan: ExecutionPlan, kernels: Mapping[str, Kernel], bound: MutableMapping[Any, Kernel] | None = None
    ) -> None:
        self._kernels = [_bound(kernels[layer.workload.key], layer, bound) for layer in plan.layers]
        self.plan = replace(plan, layers=tuple(replace(layer, constants=()) for layer in plan.layers))
        self._idle: list[Array] = []

    def run(self, inputs: Sequence[Array], outputs: Sequence[Array], sizes: Mapping[Var, int]) -> None:
        """The arrays are row-major, and have the shapes of the plan's ports at `sizes`. Threads may call at once."""
        with self._steps(inputs, outputs, sizes) as steps:
            for step in steps:
                step()

    def time_layers(self, inputs: Sequence[Array], outputs: Sequence[Array], sizes: Mapping[Var, int]) -> list[float]:
        """The seconds that each layer takes in one run."""
        with self._steps(inputs, outputs, sizes) as steps:
            return list(map(_seconds, steps))[: len(self.plan.layers)]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": []}

    @contextmanager
    def _steps(
        self, inputs: Sequence[Array], outputs: Sequence[Array], sizes: Mapping[Var, int]
    ) -> Iterator[list[Callable[[], object]]]:
        plan, needed = self.plan, int(self.plan.arena.evaluate(sizes))
        try:
            arena = self._idle.pop()
        except IndexError:
            arena = np.empty(0, np.uint8)
        arena = arena if arena.size >= needed else aligned_empty((needed,), np.uint8)
        memory: dict[Buffer | None, Array] = {b: arena[int(at.evaluate(sizes)) :] for b, at in plan.offsets.items()}
        ports = zip((*plan.inputs, *plan.outputs), (*inputs, *outputs), strict=True)
        for buffer, array in (*plan.constants.items(), *((port.buffer, array) for port, array in ports)):
            memory[buffer] = array.reshape(-1).view(np.uint8)

        def view(buffer: Buffer | None, shape: tuple[int, ...], dtype: str) -> Array:
            return np.empty(shape, dtype) if buffer is None else np.ndarray(shape, dtype, memory[buffer])

        steps: list[Callable[[], object]] = []
        for layer, kernel in zip(plan.layers, self._kernels, strict=True):
            own = {var: int(n.evaluate(sizes)) for var, n in zip(kernel.workload.size_vars, layer.sizes, strict=True)}
            pairs = zip((*kernel.inputs, *kernel.workload.outputs), (*layer.inputs, *layer.outputs), strict=True)
            arrays = [view(buffer, shape_at(tensor, own), tensor.dtype) for tensor, buffer in pairs]
            steps.append(partial(kernel.__call__, *arrays[: len(layer.inputs)], out=tuple(arrays[len(layer.inputs) :])))
        for source, target in plan.copies:
            steps.append(partial(np.copyto, memory[target], memory[source][: prod(memory[target].shape)]))
        try:
            yield steps
        finally:
            self._idle.append(arena)


def _bound(kernel: Kernel, layer: Layer, shared: MutableMapping[Any, Kernel] | None) -> Kernel:
    if not layer.constants or shared is None:
        return kernel.bind(*layer.constants) if layer.constants else kernel
    arrays = list(map(np.ascontiguousarray, layer.constants))
    key = id(kernel.compiled), *(hashlib.sha256(array.view(np.uint8).data).digest() for array in arrays)
    if (found := shared.get(key)) is None:
        shared[key] = found = kernel.bind(*arrays)
    return found


def _seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start
