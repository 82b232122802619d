"""Random reductions nested in conditionals and in each other, against NumPy.

The reference evaluator sees a workload only after these have become stages, so it cannot check that step.
"""

import operator
from random import Random
from typing import Any, NamedTuple

import numpy as np
import pytest

import tilewright as tw
from tests.kernels.fuzz.conditionals import COMPARISONS

N = 5


class _Value(NamedTuple):
    """The arrays have one dimension for the output's axis, and one for each reduction axis."""

    term: Any
    array: Any
    strays: Any = False  # where a gather that counts leaves its tensor


def _apply(ours, theirs, *operands):
    terms, arrays, strays = zip(*operands, strict=True)
    return _Value(ours(*terms), theirs(*arrays), np.any(np.broadcast_arrays(*strays), axis=0))


def _where(condition, then, otherwise):
    value = _apply(tw.where, np.where, condition, then, otherwise)
    return value._replace(strays=condition.strays | np.where(condition.array, then.strays, otherwise.strays))


def _reduced(reducer, value, axis, place):
    array, strays = (np.broadcast_to(each, (N, N, N)) for each in value[1:])
    array = getattr(array, reducer)(place, keepdims=True)
    return _Value(getattr(tw, reducer)(value.term, axis.term), array, strays.any(place, keepdims=True))


def _expression(rng, x, i):
    axes = list(map(_Value, (i, tw.reduce_axis(N), tw.reduce_axis(N)), np.indices((N, N, N))))

    def read(at):
        outside = (at.array < 0) | (at.array >= N)
        return _Value(x.term[at.term], x.array[at.array.clip(0, N - 1)], at.strays | outside)

    def condition():
        if conditions and rng.random() < 0.3:
            op = rng.choice([operator.and_, operator.or_, lambda a, _: ~a, lambda a, _: a])
            first = rng.choice(conditions)
            return _apply(op, op, first, rng.choice(conditions) if op in (operator.and_, operator.or_) else first)
        op, limit = rng.choice(COMPARISONS), rng.randrange(N)
        conditions.append(_apply(op, op, rng.choice(rng.choice([axes, values])), _Value(limit, limit)))
        return conditions[-1]

    values, conditions = list(map(read, axes)), []
    for _ in range(rng.randint(2, 8)):
        kind, a, b, place = rng.random(), rng.choice(values[-2:]), rng.choice(values), rng.choice([1, 2])
        if kind < 0.35:
            values.append(_reduced(rng.choice(["sum", "max", "min"]), a, axes[place], place))
        elif kind < 0.65:
            values.append(_where(condition(), *rng.sample([a, b], 2)))
        elif kind < 0.8:
            conditions.append(_apply(*[lambda at: (at >= 0) & (at < N)] * 2, b))
            gathered = _apply(operator.add, operator.add, read(b), a)
            if rng.random() < 0.5:
                gathered = _reduced("sum", gathered, axes[place], place)
            values.append(_where(conditions[-1] if rng.random() < 0.8 else condition(), gathered, a))
        else:
            values.append(_apply(*[rng.choice([operator.add, operator.sub, operator.mul])] * 2, a, b))
    result = values[-1]
    for place in rng.sample([1, 2], 2):
        result = _reduced(rng.choice(["sum", "sum", "max"]), result, axes[place], place)
    return result


def check_case(seed):
    x = _Value(tw.placeholder(N, "int64"), np.random.default_rng(seed).integers(-2, N + 1, N))
    made = []

    def element(i):
        made.append(_expression(Random(seed), x, i))
        return made[0].term

    kernel = tw.build(tw.Workload([x.term], [tw.compute(N, element)]), threads=1)
    if made[0].strays.any():
        with pytest.raises(IndexError):
            kernel(x.array)
    else:
        np.testing.assert_array_equal(kernel(x.array), made[0].array[:, 0, 0])
