"""Operators that only move elements."""

import operator
from collections.abc import Callable, Sequence
from functools import reduce
from itertools import accumulate
from math import prod
from typing import Any

from tilewright.kernels.errors import DefinitionError
from tilewright.kernels.expr.arrays import permuted
from tilewright.kernels.expr.define import broadcast_index, compute, placeholder
from tilewright.kernels.expr.functions import maximum, minimum, where
from tilewright.kernels.expr.nodes import Tensor, Var
from tilewright.kernels.expr.terms import Term, as_term, extent_term
from tilewright.kernels.index.affine import ONE, ZERO, Affine, product
from tilewright.kernels.index.polynomials import identical
from tilewright.kernels.ops.arguments import Ints, axes_of, per_axis, replaced


def transpose(x: Tensor, axes: Sequence[int] | None = None, name: str = "transpose") -> Tensor:
    """Dimension `d` of the result is dimension `axes[d]` of `x`; by default they are reversed."""
    order = axes_of(x, range(x.ndim)[::-1] if axes is None else axes)
    if len(order) != x.ndim:
        raise DefinitionError(f"transpose needs an order for all {x.ndim} axes of {x!r}, not {axes!r}")
    return permuted(x, order, name)


def move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != source]
    return x if source == destination else transpose(x, [*order[:destination], source, *order[destination:]])


def reshape(x: Tensor, shape: Sequence[Any], name: str = "reshape") -> Tensor:
    """The same elements in row-major order, in another shape."""
    _checked_extents(x, shape)

    def element(*index: Term) -> Term:
        flat = sum(axis * prod(shape[place + 1 :]) for place, axis in enumerate(index))
        return x[tuple(flat // prod(x.shape[place + 1 :]) % extent for place, extent in enumerate(x.shape))]

    return compute(shape, element, name)


def regroup(x: Tensor, shape: Sequence[Any], name: str = "reshape") -> Tensor:
    """`reshape`, with each run of axes split or joined on its own. That divides by no symbolic extent needlessly."""
    extents = _checked_extents(x, shape)
    if extents == x.extents:
        return x
    if ZERO in extents:
        return full(shape, 0, x.dtype, name)
    axes, source = tuple(Var(f"i{place}", extent) for place, extent in enumerate(extents)), dict[int, Any]()
    for old, new in _equal_runs(x.extents, extents):
        flat = ravel([Term(axes[axis], weak=True) for axis in new], [shape[axis] for axis in new])
        source |= zip(old, unravel(flat, [x.shape[axis] for axis in old]), strict=True)
    # It cannot leave `x`, but that is beyond the prover where extents are products of quotients.
    return Tensor(name, extents, x.dtype, axes, x[tuple(source.get(axis, 0) for axis in range(x.ndim))].node)


def _checked_extents(x: Tensor, shape: Sequence[Any]) -> tuple[Affine, ...]:
    extents = placeholder(shape, name="reshape").extents
    if not identical(product(extents), product(x.extents)):
        raise DefinitionError(f"cannot reshape {x!r} to {tuple(shape)}: the number of elements differs")
    return extents


def _equal_runs(old: Sequence[Affine], new: Sequence[Affine]) -> list[tuple[list[int], list[int]]]:
    """The shortest runs of axes, one of each shape, that hold as many elements. Axes of extent 1 are in none."""
    left, right = ([axis for axis, extent in enumerate(shape) if extent != ONE] for shape in (old, new))
    runs = []
    while left and right:
        i, j = next(
            (i, j)
            for i in range(1, len(left) + 1)
            for j in range(1, len(right) + 1)
            if identical(product(old[axis] for axis in left[:i]), product(new[axis] for axis in right[:j]))
        )
        runs.append((left[:i], right[:j]))
        left, right = left[i:], right[j:]
    return runs


def ravel(index: Sequence[Any], shape: Sequence[Any]) -> Any:
    """The row-major position of `index`."""
    return reduce(lambda flat, pair: flat * pair[1] + pair[0], zip(index[1:], shape[1:], strict=True), index[0])


def unravel(flat: Any, shape: Sequence[Any]) -> list[Any]:
    index: list[Any] = []
    for extent in reversed(shape[1:]):
        flat, index = flat // extent, [flat % extent, *index]
    return [flat, *index]


def expand_dims(x: Tensor, axes: Sequence[int]) -> Tensor:
    """With an extent of 1 at each of `axes`, which count the result's dimensions."""
    rank, extents = x.ndim + len(axes), iter(x.shape)
    new = axes_of(placeholder([1] * rank, name="the result"), axes)
    return regroup(x, [1 if axis in new else next(extents) for axis in range(rank)])


def squeeze(x: Tensor, axes: Sequence[int]) -> Tensor:
    gone = axes_of(x, axes)
    return regroup(x, [extent for axis, extent in enumerate(x.shape) if axis not in gone])


def full(shape: Sequence[Any], value: Any, dtype: str, name: str = "full") -> Tensor:
    return array(shape, [value], dtype, name)


def array(shape: Sequence[Any], values: Sequence[Any], dtype: str, name: str = "array") -> Tensor:
    """A few numbers or sizes as a tensor, in row-major order. One value alone fills any shape."""
    terms = [as_term(value).astype(dtype) for value in values]
    return compute(shape, lambda *index: _pick(ravel(index, shape) if terms[1:] else 0, terms), name)


def _pick(at: Any, terms: Sequence[Term], first: int = 0) -> Term:
    half = len(terms) // 2
    if not half:
        return terms[0]
    return where(at < first + half, _pick(at, terms[:half], first), _pick(at, terms[half:], first + half))


def broadcast_to(x: Tensor, shape: Sequence[Any], name: str = "broadcast") -> Tensor:
    extents = placeholder(shape, name=name).extents
    if x.ndim > len(extents) or any(a not in (ONE, b) for a, b in zip(x.extents[::-1], extents[::-1], strict=False)):
        raise DefinitionError(f"cannot broadcast {x!r} to {tuple(shape)}")
    return x if extents == x.extents else compute(shape, lambda *index: x[broadcast_index(x, index)], name)


def tile(x: Tensor, repeats: Sequence[Any], name: str = "tile") -> Tensor:
    if len(repeats) != x.ndim:
        raise DefinitionError(f"tile needs a count for each of the {x.ndim} dimensions of {x!r}, not {repeats!r}")
    shape = [extent * count for extent, count in zip(x.shape, repeats, strict=True)]

    def element(*index: Any) -> Term:
        axes = zip(index, x.shape, x.extents, strict=True)
        return x[tuple(at if at.node.extent == extent else at % n for at, n, extent in axes)]

    return full(shape, 0, x.dtype, name) if ZERO in x.extents else compute(shape, element, name)


def strided_slice(x: Tensor, axis: int, start: Any, count: Any, step: int = 1, name: str = "slice") -> Tensor:
    """`count` entries along `axis`, from `start` in steps of `step`."""
    shape = replaced(x.shape, axis, count)
    if step == 1 and placeholder(shape).extents == x.extents:
        return x
    return compute(shape, lambda *index: x[replaced(index, axis, index[axis] * step + start)], name)


def roll(x: Tensor, axis: int, shift: Any) -> Tensor:
    """By a `shift` within the extent. Each of the two runs of elements is read in order."""

    def element(*index: Term) -> Term:
        at = index[axis] - shift
        return where(at >= 0, x[replaced(index, axis, at)], x[replaced(index, axis, at + x.shape[axis])])

    return compute(x.shape, element, "roll")


def concatenate(parts: Sequence[Tensor], axis: int, name: str = "concat") -> Tensor:
    (axis,) = axes_of(parts[0], axis)
    if len({replaced(part.extents, axis, None) for part in parts}) > 1:
        raise DefinitionError(f"cannot concatenate {' and '.join(map(repr, parts))} along axis {axis}")
    parts = [part for part in parts if part.extents[axis] != ZERO] or parts[:1]
    edges = [extent_term(edge) for edge in accumulate((part.extents[axis] for part in parts), initial=ZERO)]

    def among(index: Sequence[Term], first: int, end: int) -> Term:
        if end - first == 1:
            return parts[first][replaced(index, axis, index[axis] - edges[first])]
        middle = (first + end) // 2
        return where(index[axis] < edges[middle], among(index, first, middle), among(index, middle, end))

    if len(parts) == 1:
        return parts[0]
    return compute(replaced(parts[0].shape, axis, edges[-1]), lambda *index: among(index, 0, len(parts)), name)


def pad(x: Tensor, widths: Sequence[Ints], value: float = 0, name: str = "pad") -> Tensor:
    """Surrounds `x` with `value`. Each dimension has a width, or a pair (before, after). No padding gives `x`."""
    if len(widths) != x.ndim:
        raise DefinitionError(f"pad needs a width for each of the {x.ndim} dimensions of {x!r}, not {widths!r}")
    return surround(x, [per_axis("a width of pad", width, 2, least=0) for width in widths], value, name=name)


def surround(x: Tensor, margins: Sequence[Any], value: Any = 0, mode: str = "constant", name: str = "pad") -> Tensor:
    """`pad` by pairs that may be symbolic, with a number, a tensor of rank 0, or by a mode of `PAD_MODES`."""
    wide = [[not isinstance(width, int) or width > 0 for width in margin] for margin in margins]
    if not any(map(any, wide)):
        return x

    def element(*index: Term) -> Term:
        inside, source = [], []
        for at, extent, (before, _), (early, late) in zip(index, x.shape, margins, wide, strict=True):
            inside += [at >= before] if early else []
            inside += [at < extent + before] if late else []
            source.append(PAD_MODES[mode](at - before if early else at, extent) if early or late else at)
        return where(reduce(operator.and_, inside), x[tuple(source)], value) if mode == "constant" else x[tuple(source)]

    return compute([extent + sum(margin) for extent, margin in zip(x.shape, margins, strict=True)], element, name)


def _reflected(at: Term, extent: Any) -> Term:
    period = max(1, 2 * (extent - 1)) if isinstance(extent, int) else maximum(1, 2 * (extent - 1))
    return minimum(minimum(at % period, period - at % period), extent - 1)


def _mirrored(at: Term, extent: Any) -> Term:
    return minimum(minimum(at % (2 * extent), 2 * extent - 1 - at % (2 * extent)), extent - 1)


# Where each reads, for a position that may lie outside of `range(extent)`.
PAD_MODES: dict[str, Callable[[Term, Any], Term]] = {
    "constant": lambda at, _: at,
    "edge": lambda at, extent: minimum(maximum(at, 0), extent - 1),
    "reflect": _reflected,
    "symmetric": _mirrored,
    "wrap": operator.mod,
}


def depth_to_space(x: Tensor, size: int, blocks_first: bool) -> Tensor:
    """`x[n, c, h, w]`, whose channels hold `size` × `size` blocks. `blocks_first` if those vary slowest."""
    n, c, h, w = x.shape
    depth = c // size**2
    split = regroup(x, (n, size, size, depth, h, w) if blocks_first else (n, depth, size, size, h, w))
    moved = transpose(split, (0, 3, 4, 1, 5, 2) if blocks_first else (0, 1, 4, 2, 5, 3))
    return regroup(moved, (n, depth, h * size, w * size))


def space_to_depth(x: Tensor, size: int, blocks_first: bool) -> Tensor:
    n, c, h, w = x.shape
    split = regroup(x, (n, c, h // size, size, w // size, size))
    moved = transpose(split, (0, 3, 5, 1, 2, 4) if blocks_first else (0, 1, 3, 5, 2, 4))
    return regroup(moved, (n, c * size**2, h // size, w // size))
