"""`x[key]` and `x[key] = value`. Slices and integers make a view; arrays and masks then pick from that."""

import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tilewright.kernels.expr.loops import scatter
from tilewright.kernels.expr.nodes import Var
from tilewright.kernels.frontends.numpy.arrays import (
    HOOKS,
    Counter,
    Symbolic,
    Traced,
    as_index,
    concrete,
    fresh,
    is_constant,
    lift,
    refuse_selection,
    xp,
)
from tilewright.kernels.frontends.numpy.broadcasting import (
    aligned,
    are_equal,
    assign,
    broadcast,
    common_extents,
    parts_as,
)
from tilewright.kernels.frontends.numpy.dispatch import evaluated, is_selection
from tilewright.kernels.frontends.numpy.selections import Positions, Selection
from tilewright.kernels.frontends.numpy.trace import TraceError, current
from tilewright.kernels.frontends.numpy.views import Pick, ViewWindow, index_of
from tilewright.kernels.index.affine import ZERO, Affine, affine, ceil_div, maximum, minimum
from tilewright.kernels.ops import indexing

COMBINERS = {"add": np.add, "max": np.maximum, "min": np.minimum}


class _Subscript(NamedTuple):
    """`view` has a whole axis for each index array. Their broadcast shape stands at `first` in the result."""

    view: Traced
    arrays: dict[int, Any]
    first: int
    is_element: bool


def get(x: Traced, key: Any) -> Any:
    view, arrays, first, is_element = _subscript(x, key)
    if not arrays:
        if is_element and view.is_constant:
            return concrete(view)[()]
        return fresh(view.content) if is_element else view
    if (selection := _selected(view, arrays)) is not None:
        return refuse_selection() if isinstance(selection, _Trailing) else selection
    if view.is_constant and all(map(is_constant, arrays.values())):
        picked = evaluated(
            operator.getitem, xp.moveaxis(view, list(arrays), range(len(arrays))), tuple(arrays.values())
        )
        rank = picked.ndim - view.ndim + len(arrays)
        return xp.moveaxis(picked, range(rank), range(first, first + rank))
    if any(map(is_selection, arrays.values())):
        chosen = next(each for each in arrays.values() if isinstance(each, Selection))
        if first or len(arrays) > 1 or chosen.ndim > 1:
            refuse_selection()
        return chosen.holding(view[chosen.values if chosen.bounds else xp.where(chosen.mask, chosen.values, 0)])
    indices = dict(zip(arrays, (each.tensor for each in _positions(view, arrays)), strict=True))
    return fresh(tuple(indexing.pick(part, indices, first) for part in view.parts))


def put(x: Traced, key: Any, value: Any, combine: str = "set") -> None:
    """`combine` is as for `tw.scatter`."""
    view, arrays, first, _ = _subscript(x, key)
    if not arrays and combine == "set":
        return assign(view, lift(value))
    if not arrays:
        return assign(view, COMBINERS[combine](view, value))
    if (selection := _selected(view, arrays)) is not None:
        new, old = lift(selection.spread(value)), selection.values
        new = new if combine == "set" else lift(COMBINERS[combine](old, new))
        return assign(view, xp.where(selection.everywhere, fresh(parts_as(new, view.dtype), "array"), old))
    leading = xp.moveaxis(view, list(arrays), range(len(arrays)))
    positions = _positions(view, arrays)
    picked, rest = common_extents([each.extents for each in positions]), leading.extents[len(arrays) :]
    values = broadcast(fresh(parts_as(lift(value), view.dtype), "array"), (*rest[:first], *picked, *rest[first:]))
    values = xp.moveaxis(values, range(first, first + len(picked)), range(len(picked)))
    if ZERO in values.extents:
        return None
    if combine != "set" and view.dtype.kind == "b":
        combine = "min" if combine == "min" else "max"
    index = tuple(each.tensor for each in positions)
    pairs = zip(leading.parts, values.parts, strict=True)
    return assign(leading, fresh(tuple(scatter(old.shape, index, new, combine, old) for old, new in pairs)))


def _subscript(x: Traced, key: Any) -> _Subscript:
    items = [each for item in (key if isinstance(key, tuple) else (key,)) for each in _items(item)]
    used = sum(_axes_taken(item) for item in items)
    if used > x.ndim:
        raise IndexError(f"too many indices for array: array is {x.ndim}-dimensional, but {used} were indexed")
    if sum(item is Ellipsis for item in items) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    axes, at, picks, arrays = list[Var](), list[Affine](), dict[int, Traced](), dict[int, Any]()
    advanced = dict[int, int]()  # each item that counts as an array once there is one, with the axes before it

    def take(count: Affine, start: Affine = ZERO, step: int = 1) -> None:
        axes.append(Var(f"i{len(axes)}", count))
        at.append(start + index_of(axes[-1]) * step)

    for place, item in enumerate(items if any(item is Ellipsis for item in items) else [*items, ...]):
        if item is None:
            axes.append(Var(f"i{len(axes)}", 1))
        elif item is Ellipsis:
            for extent in x.extents[len(at) :][: x.ndim - used]:
                take(extent)
        elif isinstance(item, slice) and not any(map(_is_data, (item.start, item.stop))):
            take(*_steps(item, x.extents[len(at)]))
        elif not isinstance(item, slice | Traced | Selection):
            advanced[place] = len(axes) - len(picks)
            at.append(_position(item, x.extents[len(at)], len(at)))
        else:
            advanced[place] = len(axes) - len(picks)
            if isinstance(item, Traced) and not item.ndim and item.dtype.kind != "b":
                picks[len(axes)] = item
            else:
                arrays[len(axes) - len(picks)] = item
            for extent in x.extents[len(at) :][: _axes_taken(item)]:
                take(extent)
    view = x.view_by(ViewWindow(tuple(axes), tuple(at)))
    for axis, position in reversed(picks.items()):
        (checked,) = _positions(view, {axis: position})
        view = view.view_by(Pick((*view.extents[:axis], *view.extents[axis + 1 :]), axis, checked.tensor))
    together = max(advanced, default=0) - min(advanced, default=0) < len(advanced)
    first = min(advanced.values()) if together else 0
    return _Subscript(view, arrays, first, len(advanced) == len(items) and not view.ndim)


def _items(item: Any) -> Iterator[Any]:
    """A constant mask becomes its positions, and an integer that Python can know becomes that."""
    if isinstance(item, Positions):
        yield item.mask
    elif item is None or item is Ellipsis or isinstance(item, slice | Counter | Selection) or type(item) is int:
        yield item
    elif (array := lift(item)).dtype.kind not in "biu" and (ZERO not in array.extents or isinstance(item, Traced)):
        raise IndexError("only integers, slices, ellipsis, None and integer or boolean arrays are valid indices")
    elif array.dtype.kind == "b":
        if array.is_constant and not array.ndim:
            raise TraceError("indexing with a single constant boolean is not traced: write an `if`")
        if array.is_constant:
            for axis, positions in enumerate(np.nonzero(concrete(array))):
                yield _FromMask.of(positions, array.extents[axis])
        else:
            yield array
    elif not array.ndim and (array.is_constant or array.known):
        yield operator.index(array)
    else:
        yield array if array.dtype.kind != "f" else array.astype(np.int64)


class _FromMask(Traced):
    """Positions that remember how long their mask is along this axis."""

    __slots__ = ("length",)

    @classmethod
    def of(cls, positions: Any, length: Affine) -> "_FromMask":
        made = cls(fresh(positions).storage)
        made.length = length
        return made


def _axes_taken(item: Any) -> int:
    if isinstance(item, Traced) and item.dtype.kind == "b":
        return item.ndim
    return int(item is not None and item is not Ellipsis)


def _is_data(bound: Any) -> bool:
    return isinstance(bound, Traced) and not (bound.is_constant or bound.known) and current().is_data(bound.parts)


def _position(item: Any, extent: Affine, axis: int) -> Affine:
    trace, index = current(), as_index(item)
    if not (trace.decides(index + extent, operator.ge) and trace.decides(index - extent, operator.lt)):
        raise IndexError(f"index {index} is out of bounds for axis {axis} with size {extent}")
    if trace.proves(index) or trace.proves(-index - 1):
        return index if trace.proves(index) else index + extent
    return index % extent if not extent.terms else index if trace.decides(index, operator.ge) else index + extent


def _steps(part: slice, extent: Affine) -> tuple[Affine, Affine, int]:
    """The count, start and step."""
    trace, step = current(), 1 if part.step is None else operator.index(part.step)
    if step == 0:
        raise ValueError("slice step cannot be zero")
    low, high = (ZERO, extent) if step > 0 else (affine(-1), extent - 1)

    def clamped(bound: Any, default: Affine) -> Affine:
        if bound is None:
            return default
        if not trace.decides(index := as_index(bound), operator.ge):
            return index + extent if trace.proves(index + extent - low) else maximum(index + extent, low)
        return index if trace.proves(high - index) else minimum(index, high)

    start, stop = clamped(part.start, low if step > 0 else high), clamped(part.stop, high if step > 0 else low)
    count = ceil_div(stop - start if step > 0 else start - stop, abs(step))
    return count if trace.proves(count) else maximum(count, ZERO), start, step


def _positions(view: Traced, arrays: dict[int, Any]) -> list[Traced]:
    """The indices, counted from the start. Those from data are checked when the program runs."""
    found = []
    for (axis, given), index in zip(arrays.items(), aligned(list(map(lift, arrays.values()))), strict=True):
        size = view.shape[axis]
        if isinstance(given, _FromMask) and given.length != view.extents[axis]:
            raise IndexError(f"boolean index did not match indexed array along axis {axis}: {given.length}, not {size}")
        if index.is_constant and isinstance(size, int):
            array = np.asarray(concrete(index), np.int64)
            if (outside := array[(array < -size) | (array >= size)]).size:
                raise IndexError(f"index {outside[0]} is out of bounds for axis {axis} with size {size}")
            found.append(fresh(xp.where(array < 0, array + size, array)))
        else:
            signed = index.dtype.kind == "i"
            found.append(fresh(indexing.from_start(index.tensor, view.parts[0].shape[axis])) if signed else index)
    return found


def _selected(view: Traced, arrays: dict[int, Any]) -> Selection | None:
    """By a mask that is data, or by a slice whose bounds are."""
    masks = [x for x in arrays.values() if isinstance(x, slice) or (isinstance(x, Traced) and x.dtype.kind == "b")]
    if not masks:
        return None
    if len(arrays) > 1:
        refuse_selection()
    ((axis, mask),) = arrays.items()
    if isinstance(mask, slice):
        size = view.shape[axis]
        if axis or mask.step not in (None, 1):
            refuse_selection()
        ends = (0 if mask.start is None else mask.start, size if mask.stop is None else mask.stop)
        start, stop = (np.clip(xp.where(x < 0, x + size, x), 0, size) for x in (lift(e).astype(np.int64) for e in ends))
        places = fresh(indexing.arange(0, view.parts[0].shape[0], 1, "int64"))
        selection = Selection(view, (places >= start) & (places < stop), (start, stop))
        selection.is_view = True
        return selection
    if not all(map(are_equal, view.extents[axis:], mask.extents)):
        raise IndexError(f"boolean index of shape {mask.extents} did not match indexed array of shape {view.extents}")
    mask = fresh(broadcast(mask, view.extents[axis:][: mask.ndim]).content, "array")
    return _Trailing(view, mask, axis) if axis else Selection(fresh(view.content, "array"), mask)


class _Trailing(Selection):
    """By a mask of later axes, as in `x[:, mask]`. It can only be given a number."""

    __slots__ = ("axis",)

    def __init__(self, values: Traced, mask: Traced, axis: int) -> None:
        super().__init__(values, mask)
        self.axis = axis

    @property
    def everywhere(self) -> Any:
        rest = self.values.ndim - self.axis - self.mask.ndim
        return broadcast(self.mask[(..., *[None] * rest)], self.values.extents)

    def spread(self, operand: Any) -> Any:
        return refuse_selection() if isinstance(operand, Symbolic | list | tuple) and np.ndim(operand) else operand


HOOKS.get, HOOKS.put = get, put
