"""Checks that the operators share. An extent is an integer, or an expression where it is symbolic."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

from tilewright.kernels.errors import DefinitionError
from tilewright.kernels.expr.dtypes import is_float
from tilewright.kernels.expr.nodes import Tensor

Ints = int | Sequence[int]


def check_rank(operator: str, rank: int, *tensors: Tensor) -> None:
    for tensor in tensors:
        if tensor.ndim != rank:
            raise DefinitionError(f"{operator} takes a tensor of rank {rank}, not {tensor!r}")


def check_same_extent(operator: str, first: Tensor, first_axis: int, second: Tensor, second_axis: int) -> None:
    if first.extents[first_axis] != second.extents[second_axis]:
        raise DefinitionError(
            f"{operator} needs dimension {first_axis % first.ndim} of {first!r} to equal "
            f"dimension {second_axis % second.ndim} of {second!r}"
        )


def check_float(operator: str, tensor: Tensor) -> None:
    if not is_float(tensor.dtype):
        raise DefinitionError(f"{operator} takes floats, not {tensor.dtype}")


def axes_of(tensor: Tensor, axis: Ints | None) -> list[int]:
    """One axis, several or (None) all, counted from the front, in the order given."""
    given: Sequence[Any] = range(tensor.ndim) if axis is None else axis if isinstance(axis, Sequence) else [axis]
    axes = [int(each) % tensor.ndim for each in given if each in range(-tensor.ndim, tensor.ndim)]
    if len(set(axes)) != len(given):
        raise DefinitionError(f"{axis!r} does not name distinct axes of {tensor!r}, which has {tensor.ndim}")
    return axes


def per_axis(name: str, value: Ints, count: int, least: int) -> tuple[int, ...]:
    """A setting for `count` dimensions, given once for all or once for each."""
    values = list(value) if isinstance(value, Sequence) else [value] * count
    if len(values) != count or not all(isinstance(each, Integral) and each >= least for each in values):
        raise DefinitionError(f"{name} must be an integer of at least {least}, or {count} of them, not {value!r}")
    return tuple(map(int, values))


def replaced(items: Sequence[Any], place: int, item: Any) -> tuple[Any, ...]:
    return (*items[:place], item, *items[place + 1 :])
