"""A call of a GPU kernel: finds its arguments a place on the GPU, and orders its launches with their owners' work."""

import threading
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilewright.kernels.backends.gpu.hardware import ALIGNMENT
from tilewright.kernels.backends.gpu.plan import Steps
from tilewright.kernels.backends.gpu.runtime.arrays import DeviceArray, device_array, download, empty_like, upload
from tilewright.kernels.backends.gpu.runtime.context import DEFAULT_STREAM, PER_THREAD_STREAM, DeviceMemory, current
from tilewright.kernels.backends.gpu.runtime.program import GpuProgram
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.platform.cuda import call
from tilewright.kernels.runtime.arrays import Array, input_array, output_array
from tilewright.kernels.runtime.native import raise_for_status
from tilewright.kernels.runtime.program import block_offsets
from tilewright.kernels.runtime.signature import Signature, Sizes, solve_sizes

Argument = DeviceArray | Array


class GpuBinding(Signature):
    """A program with any bound constants, which are copied to the GPU and prepared once."""

    def __init__(self, workload: Workload, program: GpuProgram, constants: Mapping[Tensor, object]) -> None:
        self.program, self._lock = program, threading.Lock()
        self._workspaces: dict[tuple[int, int], DeviceMemory] = {}  # calls on one stream take turns, and share one
        self._kept: list[DeviceMemory] = []
        self._prepared: list[int] | None = None
        self.bound: dict[Tensor, DeviceArray] = {}
        with current():
            given = {tensor: _input(value, tensor) for tensor, value in constants.items()}
            shapes = {tensor: array.shape for tensor, array in given.items()}
            super().__init__(workload, shapes)
            if given:
                self._bind(given, solve_sizes(shapes))

    def call(self, *arguments: object, out: Any = None, **unknown: object) -> Any:
        self._check_count(len(arguments), unknown)
        with current():
            inputs = [_input(given, tensor) for given, tensor in zip(arguments, self.inputs, strict=True)]
            sizes, shapes = self._solve(tuple(array.shape for array in inputs))
            if out is None:
                example = next((g for g, a in zip(arguments, inputs, strict=True) if isinstance(a, DeviceArray)), None)
                made = tuple(
                    np.empty(shape, tensor.dtype) if example is None else empty_like(example, shape, tensor.dtype)
                    for shape, tensor in zip(shapes, self.workload.outputs, strict=True)
                )
                out = made[0] if len(made) == 1 else made
            self._run(inputs, self._outputs(out, shapes, sizes, _output, _overlap), sizes)
        return out

    def _bind(self, given: Mapping[Tensor, Argument], sizes: Sizes) -> None:
        stream, _ = _choose_stream(list(given.values()))
        for tensor, array in given.items():
            self.bound[tensor] = DeviceArray(_copied(array, stream, self._kept), array.shape, array.nbytes)
        prepared = [DeviceMemory(size) for size in self.program.compiled.prepared]
        self._kept += prepared
        self._prepared = [memory.address for memory in prepared]
        tensors = (*self.workload.inputs, *self.workload.outputs)
        addresses = [self.bound[tensor].address if tensor in self.bound else 0 for tensor in tensors]
        self._launch([self.program.plan.prepare], addresses, sizes, stream)
        call("cuStreamSynchronize", stream)
        self._workspaces.clear()

    def _run(self, inputs: Sequence[Argument], outputs: Sequence[Argument], sizes: Sizes) -> None:
        """Whatever the kernel cannot use where it lies goes through a copy on the GPU."""
        stream, must_wait = _choose_stream([*inputs, *outputs])
        copies: list[DeviceMemory] = []
        places = {tensor: array.address for tensor, array in self.bound.items()}
        for tensor, array in zip(self.inputs, inputs, strict=True):
            places[tensor] = _in_place(array) or _copied(array, stream, copies)
        results = []
        for array in outputs:
            usable = None if any(_overlap(array, other) for other in inputs) else _in_place(array)
            results.append(usable or _reserved(array, copies))
        plan = self.program.plan
        routines = [plan.prepare, plan.run] if self._prepared is None else [plan.run]
        self._launch(routines, [*(places[tensor] for tensor in self.workload.inputs), *results], sizes, stream)
        for array, result in zip(outputs, results, strict=True):
            if not isinstance(array, DeviceArray):
                array[...] = download(result, array.shape, array.dtype.name, stream)
            elif result != array.address:
                call("cuMemcpyDtoDAsync", array.address, result, array.nbytes, stream)
        if must_wait or copies:
            call("cuStreamSynchronize", stream)

    def _launch(self, routines: Sequence[Steps], arguments: list[int], sizes: Sizes, stream: int) -> None:
        program, words = self.program, [sizes.get(size, 1) for size in self.workload.size_vars]
        unbound = program.compiled.prepared if self._prepared is None else ()
        *offsets, end = block_offsets([4, program.scratch_bytes(words), *unbound])
        key = stream, threading.get_ident() if stream == PER_THREAD_STREAM else 0
        with self._lock:
            if key not in self._workspaces or self._workspaces[key].size < end:
                self._workspaces[key] = DeviceMemory(end)
            status, scratch, *prepared = (self._workspaces[key].address + offset for offset in offsets)
            buffers = arguments + (self._prepared or prepared)
            if program.plan.gathers:
                call("cuMemsetD8Async", status, 0, 4, stream)
            for steps in routines:
                for launch in program.launches(steps, buffers, words, scratch, status):
                    launch.enqueue(stream)
            if program.plan.gathers:
                raise_for_status(int(download(status, (), "int32", stream)))


def _input(given: object, tensor: Tensor) -> Argument:
    return device_array(given, tensor, "input") or input_array(given, tensor)


def _output(given: object, tensor: Tensor) -> Argument:
    return device_array(given, tensor, "output") or output_array(given, tensor)


def _choose_stream(arrays: Sequence[Argument]) -> tuple[int, bool]:
    """The arrays' own stream, and whether the call must wait for it because some array does not follow it."""
    named = [array.stream if isinstance(array, DeviceArray) else None for array in arrays]
    stream, *others = dict.fromkeys(filter(None, named)) or [DEFAULT_STREAM]
    for other in others:
        call("cuStreamSynchronize", other)
    return stream, any(each != stream for each in named)


def _in_place(array: Argument) -> int | None:
    return array.address if isinstance(array, DeviceArray) and array.address % ALIGNMENT == 0 else None


def _reserved(array: Argument, holder: list[DeviceMemory]) -> int:
    holder.append(DeviceMemory(array.nbytes))
    return holder[-1].address


def _copied(array: Argument, stream: int, holder: list[DeviceMemory]) -> int:
    address = _reserved(array, holder)
    if isinstance(array, DeviceArray):
        call("cuMemcpyDtoDAsync", address, array.address, array.nbytes, stream)
    else:
        upload(address, array, stream)
    return address


def _overlap(first: Argument, second: Argument) -> bool:
    if isinstance(first, DeviceArray) or isinstance(second, DeviceArray):
        return isinstance(first, DeviceArray) and isinstance(second, DeviceArray) and first.overlaps(second)
    return bool(np.shares_memory(first, second))
