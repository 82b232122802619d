"""Runs a whole model on compiled kernels."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.index.affine import affine
from tilewright.kernels.onnx.memory import plan_memory
from tilewright.kernels.onnx.profile import LayerTime, Profile
from tilewright.kernels.onnx.values import Value
from tilewright.kernels.runtime.arrays import ArgumentError, Array, aligned_empty, input_array
from tilewright.kernels.runtime.kernel import Kernel
from tilewright.kernels.runtime.signature import names

if TYPE_CHECKING:
    from tilewright.kernels.onnx.network import Network


class _Slot(NamedTuple):
    """An array in the block of planned memory."""

    shape: tuple[int, ...]
    dtype: str
    offset: int

    def within(self, block: Array) -> Array:
        return np.ndarray(self.shape, self.dtype, block, self.offset)


class _Workspace(NamedTuple):
    """A block of memory, and every kernel call on it with its arguments in place."""

    inputs: list[Array]
    steps: list[Callable[[], object]]
    outputs: list[Array]


class Model:
    """An ONNX model with a kernel for each layer, and its weights packed. `tw.load_model` makes one.

    `model(a, b)` takes the inputs in order or by name, and returns a new array, or a tuple of them for several outputs.
    Any number of threads may call one model at once.
    """

    def __init__(self, network: Network, kernels: Mapping[str, Kernel], tuned: Collection[str] = ()) -> None:
        """`kernels` and `tuned` go by workload key. Nothing of `network` is kept, so its weights can be freed."""
        buffers = [buffer for _, _, buffer in network.outputs if buffer.array is None]
        offsets, self.memory = plan_memory(network.inputs.values(), network.layers, buffers)
        self.inputs = tuple(_tensor(name, value) for name, value in network.inputs.items())
        self.outputs = tuple(_tensor(name, value) for name, value, _ in network.outputs)
        self._input_slots = [_Slot(value.shape, value.dtype, offsets[value]) for value in network.inputs.values()]
        self._results = [
            _Slot(value.shape, value.dtype, offsets[buffer]) if buffer.array is None else buffer.array
            for _, value, buffer in network.outputs
        ]
        self._layers = [(layer.name, layer.workload, layer.workload.key in tuned) for layer in network.layers]
        self._calls: list[tuple[Kernel, list[_Slot]]] = []
        for layer in network.layers:
            kernel = kernels[layer.workload.key]
            kernel = kernel.bind(*layer.constants) if layer.constants else kernel
            pairs = zip((*kernel.inputs, *kernel.workload.outputs), (*layer.inputs, layer.output), strict=True)
            self._calls.append((kernel, [_Slot(tensor.shape, tensor.dtype, offsets[value]) for tensor, value in pairs]))
        self._idle = [self._new_workspace()]

    def __call__(self, /, *inputs: object, **named: object) -> Any:
        arrays = self._checked(inputs, named)
        with self._workspace() as space:
            _fill(space, arrays)
            for step in space.steps:
                step()
            results = tuple(output.copy() for output in space.outputs)
        return results[0] if len(results) == 1 else results

    def profile(self, /, *inputs: object, **named: object) -> Profile:
        """Each layer's median time over a second of whole runs, so that it meets the caches as it does in use."""
        arrays, runs = self._checked(inputs, named), list[list[float]]()
        deadline = time.perf_counter() + 1
        with self._workspace() as space:
            while len(runs) < 3 or (time.perf_counter() < deadline and len(runs) < 200):
                _fill(space, arrays)
                runs.append(list(map(_seconds, space.steps)))
        medians = map(statistics.median, zip(*runs, strict=True))
        return Profile(
            tuple(
                LayerTime(name, workload.name, seconds, workload.flops, tuned)
                for (name, workload, tuned), seconds in zip(self._layers, medians, strict=True)
            )
        )

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(repr, tensors)) for tensors in (self.inputs, self.outputs))
        return f"<Model ({inputs}) -> {outputs}, {len(self._layers)} layers>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_idle": []}  # pickled one by one, a workspace's arrays would no longer share memory

    @contextmanager
    def _workspace(self) -> Iterator[_Workspace]:
        try:
            space = self._idle.pop()
        except IndexError:
            space = self._new_workspace()
        try:
            yield space
        finally:
            self._idle.append(space)

    def _new_workspace(self) -> _Workspace:
        block = aligned_empty((self.memory,), np.uint8)
        steps: list[Callable[[], object]] = []
        for kernel, slots in self._calls:
            *arguments, out = (slot.within(block) for slot in slots)
            steps.append(partial(kernel.__call__, *arguments, out=out))
        outputs = [each.within(block) if isinstance(each, _Slot) else each for each in self._results]
        return _Workspace([slot.within(block) for slot in self._input_slots], steps, outputs)

    def _checked(self, ordered: Sequence[object], named: Mapping[str, object]) -> list[Array]:
        rest = [tensor.name for tensor in self.inputs[len(ordered) :]]
        if len(ordered) > len(self.inputs) or named.keys() != set(rest):
            got = f"{len(ordered)} in order" + (f" and {', '.join(named)} by name" if named else "")
            raise ArgumentError(f"the model takes the inputs ({names(self.inputs)}), each once; got {got}")
        arrays = list(map(input_array, (*ordered, *(named[name] for name in rest)), self.inputs))
        for array, tensor, slot in zip(arrays, self.inputs, self._input_slots, strict=True):
            if array.shape != slot.shape:
                raise ArgumentError(
                    f"input {tensor.name} must have the shape {slot.shape}, not {array.shape}: "
                    "load the model again, with shapes=, for another size of a dynamic dimension"
                )
        return arrays


def _tensor(name: str, value: Value) -> Tensor:
    return Tensor(name, tuple(map(affine, value.shape)), value.dtype)


def _fill(space: _Workspace, arrays: Sequence[Array]) -> None:
    for slot, array in zip(space.inputs, arrays, strict=True):
        slot[...] = array


def _seconds(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    return time.perf_counter() - start
