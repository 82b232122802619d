"""What a call of a kernel must pass, on any device."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any, Protocol, TypeVar

from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.runtime.arrays import ArgumentError, note_writes
from tilewright.kernels.runtime.shapes import Shape, Sizes, check_shape, check_sizes, shape_at, solve_sizes

_REMEMBERED_SHAPES = 64


class _Shaped(Protocol):
    @property
    def shape(self) -> Shape: ...


_Array = TypeVar("_Array", bound=_Shaped)


class Signature:
    """`inputs` are those that a call takes, once constants of the `bound_shapes` are fixed."""

    def __init__(self, workload: Workload, bound_shapes: Mapping[Tensor, Shape]) -> None:
        self.workload, self.bound_shapes = workload, dict(bound_shapes)
        self.inputs = tuple(tensor for tensor in workload.inputs if tensor not in bound_shapes)
        self._solved: dict[tuple[Shape, ...], tuple[Sizes, list[Shape]]] = {}

    def _check_count(self, count: int, keywords: Mapping[str, object]) -> None:
        if count == len(self.inputs) and not keywords:
            return
        usage = f"{self.workload.name} takes {len(self.inputs)} inputs ({names(self.inputs)})"
        if keywords:
            raise ArgumentError(f"{usage} by position, and no keyword but out=; got {next(iter(keywords))}=")
        forgot_keyword = count == len(self.inputs) + len(self.workload.outputs)
        raise ArgumentError(f"{usage}, not {count}" + ("; pass outputs as out=" if forgot_keyword else ""))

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

    def _outputs(
        self,
        out: Any,
        shapes: Sequence[Shape],
        sizes: Sizes,
        as_array: Callable[[object, Tensor], _Array],
        overlap: Callable[[_Array, _Array], bool],
    ) -> list[_Array]:
        """The arrays of `out=`, checked."""
        tensors = self.workload.outputs
        given = out if isinstance(out, tuple | list) else (out,)
        if len(given) != len(tensors):
            raise ArgumentError(f"out= must hold an array for each output ({names(tensors)}), and holds {len(given)}")
        arrays = list(map(as_array, given, tensors))
        for array, tensor, shape in zip(arrays, tensors, shapes, strict=True):
            if array.shape != shape:
                check_shape("output", tensor, array.shape, sizes)
        if len(arrays) > 1 and any(overlap(first, second) for first, second in combinations(arrays, 2)):
            raise ArgumentError(f"the outputs ({names(tensors)}) share memory: give each its own array")
        note_writes(given)
        return arrays


def names(tensors: Sequence[Tensor]) -> str:
    return ", ".join(tensor.name for tensor in tensors)
