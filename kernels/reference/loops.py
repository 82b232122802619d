"""Scans, scatters and time loops by NumPy, and how far a correct kernel may be from each."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import isqrt, prod
from typing import Any, TypeAlias

import numpy as np

from tilewright.kernels.expr.dtypes import is_float
from tilewright.kernels.expr.forms import RunningTotal, previous_in, running_total, scatter_fill
from tilewright.kernels.expr.nodes import (
    COMPARISONS,
    ROUNDINGS,
    Binary,
    Cast,
    Const,
    Expr,
    Read,
    Scan,
    Scatter,
    Select,
    Tensor,
    Unary,
)
from tilewright.kernels.expr.recurrences import composable_step
from tilewright.kernels.expr.walk import children, postorder
from tilewright.kernels.reference import estimate
from tilewright.kernels.reference.estimate import Estimate, carrier, rounding_unit, settled

# From an expression, an index array for each of the stage's axes, and any value of `prev`, to the value.
Evaluate: TypeAlias = Callable[[Expr, Sequence[Any], Estimate | None], Estimate]

_UFUNCS: dict[str, np.ufunc] = {"+": np.add, "sum": np.add, "max": np.maximum, "min": np.minimum}
_WIDE_STEP = 4096  # elements, below which a step's time goes to Python
_MOST_STEPS = 20_000  # of such narrow steps
_REGROUPED_ROUNDINGS = 8  # that a term may meet within a vector
_MOST_LANES = 64
_SAFETY = 8  # the tolerance of a time loop, over what its roundings were seen to grow to


def scanned(tensor: Tensor, grid: Sequence[Any], evaluate: Evaluate, block: int) -> Estimate:
    """The scan on a `grid` of index arrays, which has the whole of its axis."""
    form = tensor.form
    assert isinstance(form, Scan) and tensor.body is not None
    shape = [len(indices) for indices in grid]
    length = shape.pop(form.axis)
    steps = np.arange(length)[::-1] if form.reverse else np.arange(length)

    def at(expr: Expr, positions: Any, previous: Estimate | None = None) -> Estimate:
        """With the steps along the first dimension."""
        first, *points = np.ix_(steps[positions], *(x for n, x in enumerate(grid) if n != form.axis))
        points.insert(form.axis, first)
        return evaluate(expr, points, previous).mapped(lambda x: np.broadcast_to(x, (len(positions), *shape)))

    if running := running_total(tensor.body):
        result = joined(list(_accumulated(running, length, at, max(1, block // prod(shape)))))
    else:
        narrow = length > _MOST_LANES and prod(shape) < _WIDE_STEP and length * prod(shape) <= block
        result = (narrow and _composed(tensor.body, length, at)) or _recurrence(tensor.body, length, at, prod(shape))
    return result.mapped(lambda x: np.moveaxis(x[steps], 0, form.axis).copy())


def _accumulated(running: RunningTotal, length: int, at: Callable[..., Estimate], rows: int) -> Iterator[Estimate]:
    """Each addition rounds a total so far. A kernel may first add up neighbouring terms, which rounds those too."""
    dtype, combine = running.term.dtype, _UFUNCS[running.op]
    last = at(running.previous.initial, [0])
    whole, magnitude = is_float(dtype) and estimate.is_whole(last), np.abs(last.value)
    for start in range(0, length, rows):
        terms = at(running.term, np.arange(start, min(start + rows, length)))
        both = joined([last, terms])
        value = combine.accumulate(both.value, dtype=carrier(dtype))
        if running.op == "+" and is_float(dtype):
            sizes = np.abs(both.value)
            magnitude = magnitude + sizes[1:].sum(0)
            whole = whole and estimate.is_whole(terms) and bool(np.all(magnitude < estimate.largest_whole(dtype)))
            rounded = (not whole) * (np.abs(value) + _REGROUPED_ROUNDINGS * sizes)
            own = rounding_unit(dtype) * np.where(np.isfinite(value), rounded, 0.0)
            own[0] = 0
            result = settled(value, np.cumsum(own + both.bound, 0), dtype, [])
            overflows = np.isfinite(value) & (magnitude > np.finfo(dtype).max)  # on the way, in some order
            result = Estimate(np.where(overflows, value, result.value), np.where(overflows, np.inf, result.error))
        else:
            result = Estimate(value, None if both.error is None else np.maximum.accumulate(both.error))
        last = result.mapped(lambda x: x[-1:])
        yield result.mapped(lambda x: x[1:])


def _composed(body: Expr, length: int, at: Callable[..., Estimate]) -> Estimate | None:
    """All steps at once, by doubling, and then each from the one before to confirm it. None if that does not."""
    additions = [x for x in postorder(body) if isinstance(x, Binary) and x.op in ("+", "-") and previous_in(x)]
    if (step := composable_step(body)) is None or len(additions) > 1:
        return None
    positions, zero, dtype = np.arange(length), Const(0, body.dtype), body.dtype
    keeps, gain = at(step.keeps, positions), at(step.gain or zero, positions)
    bound = at(Select(step.keeps, step.bound or zero, step.restart or zero, dtype), positions)
    initial = at(previous_in(body)[0].initial, [0])
    guess = _doubled(step.op, initial.value, keeps.value, gain.value, bound.value)
    before = np.concatenate([initial.value, guess[:-1]])
    own = at(body, positions, Estimate(before))
    if not is_float(dtype):
        exact = not any(np.any(each.bound) for each in (own, initial, gain, keeps))
        return own if exact and np.array_equal(own.value, guess) else None
    sizes = [np.where(np.isfinite(x), np.abs(x), 0.0) for x in (before, gain.value)]
    if np.any(keeps.bound) or not np.all(_equal(own.value, guess) | (np.abs(own.value - guess) <= 1e-15 * sum(sizes))):
        return None
    rounds = bool(additions) and not (estimate.is_whole(gain) and estimate.is_whole(Estimate(before)))
    growth = gain.bound + rounds * rounding_unit(dtype) * (sizes[0] + _REGROUPED_ROUNDINGS * sizes[1])
    start, local = initial.bound + np.zeros(initial.value.shape), own.bound + np.zeros(guess.shape)
    error = _doubled("max", start, keeps.value, growth, local)
    if step.op:  # where `prev` loses by more than any error, its own goes no further
        loses = np.abs(before + gain.value - own.value) > 2 * error
        error = _doubled("max", start, keeps.value & ~loses, growth, local)
    return Estimate(own.value, error if error.any() else None)


def _doubled(op: str | None, initial: Any, keeps: Any, gain: Any, bound: Any) -> Any:
    """Each `op(prev + gain, bound) if keeps else bound`, down the first dimension."""

    def applied(previous: Any, rows: slice) -> Any:
        moved = previous + gain[rows]
        return np.where(keeps[rows], _UFUNCS[op](moved, bound[rows]) if op else moved, bound[rows])

    keeps, gain, bound = (np.array(np.broadcast_to(x, bound.shape)) for x in (keeps, gain, bound))
    for distance in (1 << level for level in range((len(bound) - 1).bit_length())):
        later, earlier = slice(distance, None), slice(-distance)
        bound[later] = applied(bound[earlier], later)
        gain[later], keeps[later] = gain[later] + gain[earlier], keeps[later] & keeps[earlier]
    return applied(initial, slice(None))


def _recurrence(body: Expr, length: int, at: Callable[..., Estimate], width: int) -> Estimate:
    """A long, narrow scan is cut into pieces that run side by side, each from where the one before it last ended.

    Round `r` gets `r` pieces right, and most recurrences soon forget their start, so that a round changes nothing.
    What is still unsettled when the time is up goes unchecked.
    """
    count = max(1, min(isqrt(length), _WIDE_STEP // width)) if length > _WIDE_STEP else 1
    size = -(-length // count)
    starts = np.arange(0, length, size)
    initial = at(previous_in(body)[0].initial, [0]) if previous_in(body) else at(body, [0])
    opening, composed = joined([initial] * len(starts)), composable_step(body)
    gain = composed.gain if composed and is_float(body.dtype) else None
    for _ in range(max(2, _MOST_STEPS // size)):
        rows = [opening]
        for step in range(size):
            positions, previous = np.minimum(starts + step, length - 1), rows[-1]
            rows.append(
                at(body, positions, _regrouped(previous, at(gain, positions), body.dtype) if gain else previous)
            )
        used, opening = opening, joined([initial, rows[-1].mapped(lambda x: x[:-1])])
        same = _equal(used.value, opening.value) & _equal(used.bound, opening.bound)
        if (settled_pieces := np.append(same.reshape(len(starts), -1).all(1), False).argmin()) == len(starts):
            break
    stacked = joined([row.mapped(lambda x: x[None]) for row in rows[1:]])
    result = stacked.mapped(lambda x: x.swapaxes(0, 1).reshape(-1, *x.shape[2:])[:length])
    if settled_pieces == len(starts):
        return result
    error = np.zeros(result.value.shape) + result.bound
    error[settled_pieces * size :] = np.inf
    return Estimate(result.value, error)


def _regrouped(previous: Estimate, gain: Estimate, dtype: str) -> Estimate:
    """As in a running sum, a kernel may add up neighbouring gains before they meet `previous`."""
    sizes = np.where(np.isfinite(gain.value), np.abs(gain.value), 0.0)
    if estimate.is_whole(gain) and np.all(sizes < estimate.largest_whole(dtype) / _MOST_LANES):
        return previous
    return Estimate(previous.value, previous.bound + _REGROUPED_ROUNDINGS * rounding_unit(dtype) * sizes)


def scattered(
    tensor: Tensor, shape: tuple[int, ...], blocks: Iterable[tuple[Sequence[Estimate], Estimate]]
) -> Estimate:
    """Each block has an index into every dimension, and the values, in the order of the terms.

    A term whose index rounding decides may land anywhere. Only a sum then still tells something.
    """
    form = tensor.form
    assert isinstance(form, Scatter)
    dtype, size = tensor.dtype, prod(shape)
    value = np.full(size, scatter_fill(form, dtype).value, carrier(dtype))
    rounds = form.combine == "sum" and is_float(dtype)
    error, magnitude, count, astray = np.zeros(size), np.zeros(size * rounds), np.zeros(size * rounds), 0.0
    for indices, terms in blocks:
        doubts = sum(index.bound for index in indices)
        arrays = np.broadcast_arrays(*(index.value for index in indices), terms.value, terms.bound, doubts)
        *at, values, bounds, doubts = map(np.ravel, arrays)
        flat = np.ravel_multi_index(at, shape, mode="clip")
        if form.combine == "set":
            landed, place = np.unique(flat[::-1], return_index=True)
            value[landed], error[landed] = values[::-1][place], bounds[::-1][place]
        else:
            _UFUNCS[form.combine].at(value, flat, values)
            _UFUNCS["sum" if form.combine == "sum" else "max"].at(error, flat, bounds)
        if rounds:
            np.add.at(magnitude, flat, np.abs(values))
            np.add.at(count, flat, 1.0)
        if doubts.any():
            sizes = np.abs(values, dtype=np.float64) + bounds
            astray += np.nan_to_num(sizes[doubts > 0].sum(), nan=np.inf) if form.combine == "sum" else np.inf
    result = Estimate(value, error + astray if astray or error.any() else None)
    if rounds:
        rounded = np.maximum(count - 1, 0) * np.where(np.isfinite(value), magnitude, 0)
        error = result.bound + rounding_unit(dtype) * rounded
        error = np.where((magnitude > np.finfo(dtype).max) & np.isfinite(value), np.inf, error)
        result = settled(value, error, dtype, [Estimate(0.0, np.where(np.isinf(error), np.inf, 0.0))])
    return result.mapped(lambda x: x.reshape(shape))


def is_smooth(stages: Iterable[Tensor]) -> bool:
    """Whether these stages take no decision on the floats that they compute, so that a small error stays small."""
    inside = set(stages)
    for stage in inside:
        varying: set[Expr] = set()
        for node in postorder(stage.body) if stage.body else ():
            operands = children(node)
            if (isinstance(node, Read) and node.tensor in inside) or not varying.isdisjoint(operands):
                varying.add(node)
                decides = isinstance(node, Unary | Binary) and node.op in (*COMPARISONS, *ROUNDINGS)
                truncates = isinstance(node, Cast) and not is_float(node.dtype)
                if (decides or truncates) and is_float(operands[0].dtype):
                    return False
    return True


class ShadowRun:
    """A second run of a time loop, pushed off course at each step by about as much as rounding may.

    Bounds that are carried from step to step grow exponentially even where the loop is stable, as a wave equation is,
    since they cannot cancel. The shadow's errors do, so its distance shows what the loop really makes of roundings.
    """

    def __init__(self, states: Mapping[Tensor, Estimate]) -> None:
        self._random = np.random.default_rng(0)
        self._furthest: dict[Tensor, float] = {}
        self.states = {tensor: self._pushed(tensor, state) for tensor, state in states.items()}

    def tightened(self, tensor: Tensor, carried: Estimate, own: Estimate) -> Estimate:
        """`carried` with a smaller bound, given the shadow's `own` result for the same state or output."""
        self.states[tensor] = pushed = self._pushed(tensor, own)
        if carried.error is None or not is_float(tensor.dtype):
            return carried
        distance = np.max(np.abs(pushed.value - carried.value) + own.bound, where=np.isfinite(carried.value), initial=0)
        self._furthest[tensor] = np.maximum(self._furthest.get(tensor, 0.0), distance)
        return Estimate(carried.value, np.fmin(carried.error, _SAFETY * self._furthest[tensor]))

    def _pushed(self, tensor: Tensor, state: Estimate) -> Estimate:
        if state.error is None or not is_float(tensor.dtype):
            return state
        finite = np.isfinite(state.value)  # equal values round alike, so a part of the push leans one way
        lean = np.sum(state.error, where=finite) / (np.sum(np.abs(state.value), where=finite) or 1) / 8
        return Estimate(state.value * (1 + lean) + state.error * self._random.uniform(-0.5, 0.5, finite.shape))


def joined(parts: Sequence[Estimate]) -> Estimate:
    value = np.concatenate([part.value for part in parts])
    if all(part.error is None for part in parts):
        return Estimate(value)
    return Estimate(value, np.concatenate([np.broadcast_to(part.bound, part.value.shape) for part in parts]))


def _equal(first: Any, second: Any) -> Any:
    return (first == second) | ((first != first) & (second != second))
