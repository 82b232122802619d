"""Reading and assigning through a view, which puts the element at its `axes` at the indices `at` of a tensor.

The caller has shown that the view lies inside, perhaps from the bounds of loops that only it knows.
"""

from collections.abc import Sequence

from tilewright.kernels.expr.define import compute, reduce_axis
from tilewright.kernels.expr.functions import sum as total
from tilewright.kernels.expr.functions import where
from tilewright.kernels.expr.nodes import Const, Index, Patch, Read, Select, Tensor, Var
from tilewright.kernels.expr.normal import all_of, as_expr, denormalize, holds
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.index.affine import ONE, ZERO, Affine, affine


def view(x: Tensor, axes: Sequence[Var], at: Sequence[Affine]) -> Tensor:
    extents = tuple(axis.extent or ONE for axis in axes)
    return Tensor("slice", extents, x.dtype, tuple(axes), Read(x, tuple(map(as_expr, at))))


def assign(x: Tensor, axes: Sequence[Var], at: Sequence[Affine], value: Tensor) -> Tensor:
    """`x` with `value`, which has the view's shape, in place of the view. That must not overlap itself."""
    own = tuple(Var(f"i{place}", extent) for place, extent in enumerate(x.extents))
    solved, tests = {axis: ZERO for axis in axes if axis.extent == ONE}, list[Affine]()
    for position, place in zip(own, at, strict=True):
        moving, start = place.substitute(solved).partition(axes)
        steps = sorted(((axis, moving.terms[axis]) for axis in axes if axis in moving.terms), key=lambda s: -abs(s[1]))
        reaches = [((axis.extent or ONE) - 1) * step for axis, step in steps]
        lowest = sum((reach for reach, (_, step) in zip(reaches, steps, strict=True) if step < 0), start)
        highest = sum((reach for reach, (_, step) in zip(reaches, steps, strict=True) if step > 0), start)
        rest = affine(position) - lowest
        tests += [rest, highest - affine(position)]
        for number, (axis, step) in enumerate(steps):
            count, rest = divmod(rest, abs(step))
            solved[axis] = count if step > 0 else (axis.extent or ONE) - 1 - count
            tests += [(axis.extent or ONE) - 1 - count] if number else []
        tests += [-rest] if steps else []
    inside, new = all_of(*map(holds, tests)), Read(value, tuple(Index(solved[axis]) for axis in axes))
    if isinstance(inside, Const):
        return Tensor("assign", x.extents, x.dtype, own, denormalize(new)) if inside.value else x
    body = denormalize(Select(inside, new, Read(x, own), x.dtype))
    return Tensor("assign", x.extents, x.dtype, own, body, form=Patch())


def assign_at(x: Tensor, axis: int, position: Tensor, value: Tensor) -> Tensor:
    """`x` with `value` as its slice at `position`, a tensor of rank 0 that lies within `axis`."""

    def element(*index: Term) -> Term:
        return where(index[axis] == position[()], value[(*index[:axis], *index[axis + 1 :])], x[index])

    return compute(x.shape, element, "assign")


def sum_between(x: Tensor, start: Tensor, stop: Tensor) -> Tensor:
    """Of `x[start:stop]` along its first axis, in its own type. The bounds have rank 0."""
    k = reduce_axis((start[()], stop[()]))
    return compute(x.shape[1:], lambda *index: total(x[(k, *index)], k), "sum")
