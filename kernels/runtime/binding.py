"""The general path of a call, in Python: it takes whatever the native path in `fastcall.py` declines."""

from collections.abc import Mapping, Sequence
from ctypes import Structure, addressof, c_int64, c_void_p
from itertools import combinations
from typing import Any

import numpy as np

from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.runtime.arrays import (
    ArgumentError,
    Array,
    address_of,
    aligned_empty,
    input_array,
    is_plain,
    output_array,
)
from tilewright.kernels.runtime.native import raise_for_status, runtime
from tilewright.kernels.runtime.program import Program, block_offsets
from tilewright.kernels.runtime.shapes import Shape, Sizes, check_shape, check_sizes, shape_at, solve_sizes

KEPT_SCRATCH = 32 << 20  # an arena larger than this is freed when a kernel is dropped
_REMEMBERED_SHAPES = 64


class KernelRecord(Structure):
    """`%kernel` of `ir/invoke.ll`."""

    _fields_ = (
        ("run", c_void_p),
        ("prepare", c_void_p),
        ("threads", c_int64),
        ("first_packed", c_int64),
        ("packed_count", c_int64),
        ("offsets", c_void_p),
    )


class Signature:
    """What a call must pass, on any device, once the constants of the shapes in `bound` are fixed."""

    def __init__(self, workload: Workload, bound: Mapping[Tensor, Shape]) -> None:
        self.workload, self.bound_shapes = workload, dict(bound)
        self.inputs = tuple(tensor for tensor in workload.inputs if tensor not in bound)
        self._solved: dict[tuple[Shape, ...], tuple[Sizes, list[Shape]]] = {}

    def _solve(self, shapes: tuple[Shape, ...]) -> tuple[Sizes, list[Shape]]:
        """The symbolic sizes and the outputs' shapes for inputs of these shapes."""
        if solved := self._solved.get(shapes):
            return solved
        sizes = solve_sizes(self.bound_shapes | dict(zip(self.inputs, shapes, strict=True)))
        check_sizes(self.workload, sizes)
        if len(self._solved) >= _REMEMBERED_SHAPES:
            self._solved.clear()
        self._solved[shapes] = solved = sizes, [shape_at(tensor, sizes) for tensor in self.workload.outputs]
        return solved

    def _misuse(self, count: int, keywords: Sequence[str]) -> ArgumentError:
        usage = f"{self.workload.name} takes {len(self.inputs)} inputs ({names(self.inputs)})"
        if keywords:
            return ArgumentError(f"{usage} by position, and no keyword but out=; got {keywords[0]}=")
        forgot_keyword = count == len(self.inputs) + len(self.workload.outputs)
        return ArgumentError(f"{usage}, not {count}" + ("; pass outputs as out=" if forgot_keyword else ""))


class Binding(Signature):
    """A program with its thread count and any bound constants. Nothing that a call depends on ever changes."""

    def __init__(self, workload: Workload, program: Program, threads: int, constants: Mapping[Tensor, Array]) -> None:
        self.runtime = runtime()
        self.runtime.respect_limits()
        super().__init__(workload, {tensor: array.shape for tensor, array in constants.items()})
        self.program, self.constants = program, constants
        self.positions = {tensor: place for place, tensor in enumerate((*workload.inputs, *workload.outputs))}

        prepared = program.compiled.prepared
        self._offsets = (c_int64 * (len(prepared) + 1))(*block_offsets(prepared))
        self.record = KernelRecord(
            program.run, program.prepare, threads, len(self.positions), len(prepared), addressof(self._offsets)
        )
        self.fixed_sizes = solve_sizes(self.bound_shapes)
        self.fixed_buffers = (c_void_p * (len(self.positions) + len(prepared)))()
        for tensor, array in constants.items():
            self.fixed_buffers[self.positions[tensor]] = address_of(array)
        if constants:
            self._pack()

    def __del__(self) -> None:
        self.runtime.trim_scratch(KEPT_SCRATCH)

    def call(self, *arguments: object, out: Any = None, **unknown: object) -> Any:
        if unknown or len(arguments) != len(self.inputs):
            raise self._misuse(len(arguments), list(unknown))
        inputs = [input_array(given, tensor) for given, tensor in zip(arguments, self.inputs, strict=True)]
        sizes, shapes = self._solve(tuple(array.shape for array in inputs))
        tensors = self.workload.outputs
        if out is None:
            results = [aligned_empty(shape, tensor.dtype) for shape, tensor in zip(shapes, tensors, strict=True)]
            self._run(inputs, results, sizes)
            return results[0] if len(results) == 1 else tuple(results)
        outputs = self._given_outputs(out, shapes, sizes)
        # The kernel writes only to plain memory that it does not read. Any other output is filled from a copy.
        results = [
            array
            if is_plain(array) and not any(np.may_share_memory(array, other) for other in inputs)
            else aligned_empty(array.shape, tensor.dtype)
            for array, tensor in zip(outputs, tensors, strict=True)
        ]
        self._run(inputs, results, sizes)
        for array, result in zip(outputs, results, strict=True):
            if result is not array:
                array[...] = result
        return out

    def size_words(self, sizes: Sizes, otherwise: int = 0) -> Any:
        variables = self.workload.size_vars
        return (c_int64 * len(variables))(*[sizes.get(size, otherwise) for size in variables])

    def _pack(self) -> None:
        self._packed = aligned_empty((self._offsets[-1],), np.uint8)
        sizes = self.size_words(self.fixed_sizes, otherwise=1)  # packing reads no size that the constants lack
        raise_for_status(self.runtime.pack(addressof(self.record), self.fixed_buffers, sizes, address_of(self._packed)))
        self.record.packed_count = 0  # nothing is left for a call to pack

    def _run(self, inputs: Sequence[Array], outputs: Sequence[Array], sizes: Sizes) -> None:
        buffers = type(self.fixed_buffers).from_buffer_copy(self.fixed_buffers)
        for tensor, array in zip((*self.inputs, *self.workload.outputs), (*inputs, *outputs), strict=True):
            buffers[self.positions[tensor]] = address_of(array)
        raise_for_status(self.runtime.call(addressof(self.record), buffers, self.size_words(sizes)))

    def _given_outputs(self, out: Any, shapes: Sequence[Shape], sizes: Sizes) -> list[Array]:
        tensors = self.workload.outputs
        given = out if isinstance(out, tuple | list) else (out,)
        if len(given) != len(tensors):
            raise ArgumentError(f"out= must hold an array for each output ({names(tensors)}), and holds {len(given)}")
        arrays = [output_array(each, tensor) for each, tensor in zip(given, tensors, strict=True)]
        for array, tensor, shape in zip(arrays, tensors, shapes, strict=True):
            if array.shape != shape:
                check_shape("output", tensor, array.shape, sizes)
        if len(arrays) > 1 and any(np.shares_memory(first, second) for first, second in combinations(arrays, 2)):
            raise ArgumentError(f"the outputs ({names(tensors)}) share memory: give each its own array")
        return arrays


def names(tensors: Sequence[Tensor]) -> str:
    return ", ".join(tensor.name for tensor in tensors)
