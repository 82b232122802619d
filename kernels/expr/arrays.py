"""What a tensor's own operators come to: arithmetic, `@`, `.T` and slices, each a stage like any other."""

import operator
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from tilewright.kernels.errors import DefinitionError
from tilewright.kernels.expr import functions
from tilewright.kernels.expr.define import broadcast_index, broadcast_shape, compute, elementwise, reduce_axis
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.terms import Term, as_term, read
from tilewright.kernels.expr.walk import free_variables


def apply(name: str, *operands: Any) -> Any:
    """The function of that name in `operator`, element by element. Tensors of rank 0 join an expression as values."""
    function = getattr(operator, name)
    if any(isinstance(each, Term) for each in operands) and not any(getattr(each, "ndim", 0) for each in operands):
        return function(*map(as_term, operands))
    return functions.mapped(function, operands, name.strip("_"))


def astype(x: Tensor, dtype: Any, name: str = "cast") -> Tensor:
    """Converts each element. Floats are truncated to integers."""
    return elementwise(lambda value: value.astype(dtype), x, name=name)


def matmul(a: Tensor, b: Tensor, transpose_b: bool = False, name: str = "matmul") -> Tensor:
    """`a[..., m, k] @ b[..., k, n]`, or `b[..., n, k]` if transposed. Vectors and broadcasting are as in NumPy."""
    if not all(isinstance(x, Tensor) and x.ndim for x in (a, b)):
        raise DefinitionError(f"{name} takes tensors of one dimension or more, not {a!r} and {b!r}")
    inner = b.ndim - 1 if transpose_b or b.ndim == 1 else b.ndim - 2
    if a.extents[-1] != b.extents[inner]:
        raise DefinitionError(f"{name} needs dimension {a.ndim - 1} of {a!r} to equal dimension {inner} of {b!r}")
    batch = broadcast_shape(name, (a, b), skip=2)
    rows, columns = a.shape[-2:-1], b.shape[-2:-1] if transpose_b else b.shape[1:][-1:]
    k = reduce_axis(a.shape[-1])

    def element(*index: Term) -> Term:
        outer, i, j = index[: len(batch)], index[len(batch) :][: len(rows)], index[len(batch) + len(rows) :]
        left = a[(*broadcast_index(a, outer, skip=2), *i, k)]
        right = b[(*broadcast_index(b, outer, skip=2), *((*j, k) if transpose_b else (k, *j)))]
        return functions.sum(left * right, k)

    # A stage's loops are named after its function's parameters.
    named: dict[int, Callable[..., Term]] = {2: lambda i, j: element(i, j), 3: lambda b, i, j: element(b, i, j)}
    shape = [*batch, *rows, *columns]
    return compute(shape, named.get(len(shape), element), name)


def permuted(x: Tensor, order: Sequence[int], name: str = "transpose") -> Tensor:
    """Dimension `d` of the result is dimension `order[d]` of `x`."""
    places = [order.index(axis) for axis in range(x.ndim)]
    return compute([x.shape[axis] for axis in order], lambda *index: x[tuple(index[at] for at in places)], name)


def subscript(x: Tensor, parts: tuple[Any, ...]) -> Any:
    """An element; or with a slice, `None` or `...` among the parts, a tensor."""
    if not any(isinstance(part, slice) or part is None or part is Ellipsis for part in parts):
        return read(x, parts)
    given = sum(part is not None and part is not Ellipsis for part in parts)
    dots = [place for place, part in enumerate(parts) if part is Ellipsis] or [len(parts)]
    if given > x.ndim or len(dots) > 1:
        raise DefinitionError(f"{x!r} takes at most {x.ndim} indices and one `...`")
    shape, extents = [], iter(x.shape)
    walks: list[tuple[Any, int, int]] = []  # for each dimension of x: the start, the step, and the result's axis
    for part in (*parts[: dots[0]], *[slice(None)] * (x.ndim - given), *parts[dots[0] + 1 :]):
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            start, count, step = _steps(x, part, next(extents))
            walks.append((start, step, len(shape)))
            shape.append(count)
        else:
            walks.append((_position(x, part, next(extents)), 0, 0))

    def element(*index: Term) -> Term:
        return read(x, tuple(start + index[axis] * step if step else start for start, step, axis in walks))

    return compute(shape, element, f"{x.name}.slice")


def _steps(x: Tensor, part: slice, extent: Any) -> tuple[Any, Any, int]:
    """The start, count and step of a slice. Of a symbolic extent, the ends that are numbers are cut to fit."""
    step = 1 if part.step is None else part.step
    if not isinstance(step, Integral) or step == 0:
        raise DefinitionError(f"the step of a slice of {x.name} must be an integer other than 0, not {step!r}")
    step = int(step)
    if isinstance(extent, int) and all(end is None or isinstance(end, Integral) for end in (part.start, part.stop)):
        steps = range(extent)[part]
        return steps.start, len(steps), step
    first, last = (0, extent) if step > 0 else (extent - 1, -1)
    start = first if part.start is None else _position(x, part.start, extent)
    stop = last if part.stop is None else _position(x, part.stop, extent)
    low, high = (start, stop) if step > 0 else (stop, start)
    if isinstance(given := part.start if step > 0 else part.stop, Integral) and int(given) < 0:
        low = functions.maximum(low, first if step > 0 else last)
    if isinstance(high, int):
        high = functions.minimum(high, last if step > 0 else first)
    return low if step > 0 else high, (high - low + abs(step) - 1) // abs(step), step


def _position(x: Tensor, given: Any, extent: Any) -> Any:
    if isinstance(given, Integral):
        return int(given) + extent if int(given) < 0 else int(given)
    if not isinstance(given, Term) or any(var.kind != "size" for var in free_variables(given.node)):
        raise DefinitionError(
            f"a slice of {x.name} takes numbers and sizes, not `{given}`: inside tw.compute, give one index for each "
            "dimension, with a tw.reduce_axis for a range"
        )
    return given
