"""Random programs that share values and conditions, each written once for both NumPy and the expression language.

Neither the reference evaluator nor a tolerance takes part: floats are small whole numbers, infinities and NaN, and
integers wrap, so every order of evaluation gives the same result.
"""

import operator
from random import Random

import numpy as np

import tilewright as tw
from tests.kernels.fuzz.cases import RUNNABLE
from tests.kernels.fuzz.harness import guarded_call
from tests.kernels.fuzz.schedules import random_schedule
from tilewright.kernels.backends.compile import compile_schedule
from tilewright.kernels.backends.derive import default_schedule, derive

EXTENTS = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 33)
INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
COMPARISONS = (operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne)


class _Tilewright:
    where, maximum, minimum = map(staticmethod, (tw.where, tw.maximum, tw.minimum))

    def read(self, tensor, *index):
        return tensor[index]

    def stage(self, shape, element, reducer, depth):
        k = tw.reduce_axis(depth)
        if reducer:
            return tw.compute(shape, lambda i, j: getattr(tw, reducer)(element(i, j, k), k))
        return tw.compute(shape, lambda i, j: element(i, j, j))


class _NumPy:
    where, maximum, minimum = map(staticmethod, (np.where, np.maximum, np.minimum))

    def read(self, array, *index):
        return array[tuple(np.clip(at, 0, extent - 1) for at, extent in zip(index, array.shape, strict=True))]

    def stage(self, shape, element, reducer, depth):
        i, j, k = np.indices((*shape, depth if reducer else 1))
        values = element(i, j, k if reducer else j)
        return values.sum(2, values.dtype) if reducer == "sum" else getattr(values, reducer or "max")(2)


def _element(xp, rng, tensors, picks, axes):
    """Every guard is drawn once and used many times, as are the values under it."""
    dtype, (rows, columns), (i, j, _) = tensors[0].dtype, picks.shape, axes
    conditions, values = [], [xp.read(tensors[-1], i, j)]
    lanes_only = rng.random() < 0.6  # such tests are decided while compiling, which drops the arms that no lane takes

    def index():
        if lanes_only:
            return rng.choice([j, j, j, j % 3])
        a, b, shift = rng.choice(axes), rng.choice(axes), rng.randint(-3, 3)
        forms = [a, a, a + shift, a + shift, shift - a, a - b, a + b, 2 * a + shift, (a + shift) // 2, (a - b) % 3]
        return rng.choice(
            [*forms, (a + shift) // -2, a % -3 + 2, abs(a - 4), xp.minimum(a, b + shift), columns - 1 - a]
        )

    def condition():
        kind, compare = rng.random(), rng.choice(COMPARISONS)
        if conditions and kind < 0.45:
            a, b = rng.choice(conditions), rng.choice(conditions)
            conditions.append(rng.choice([a & b, a | b, a ^ b, ~a, a, a]))
        elif kind < 0.8:
            conditions.append(compare(index(), rng.choice([rng.randrange(8), 2, 4, 16, index(), columns - 1])))
        else:
            conditions.append(compare(rng.choice(values), rng.choice([0, 2, rng.choice(values)])))
        return conditions[-1]

    def guarded_read():
        at = rng.choice([i, i, index()]), rng.choice([j, index(), index(), xp.read(picks, i, j)])
        inside = (at[0] >= 0) & (at[0] < rows) & (at[1] >= 0) & (at[1] < columns)
        conditions.append(inside)
        value = xp.read(rng.choice(tensors), *at)
        for _ in range(rng.randrange(3)):
            value = combined(value, rng.choice(values))
        first, second = (xp.where(guard, value, rng.choice(values)) for guard in (inside, inside & condition()))
        return rng.choice([first, second, first + second, xp.where(~inside | condition(), first, value)])

    def combined(a, b):
        options = [operator.add, operator.sub, xp.maximum, xp.minimum, lambda a, _: abs(a), lambda a, _: -a]
        options += [lambda a, b: xp.where(condition(), a, b)] * 6
        options += [lambda a, _: xp.where(condition(), a, 3), lambda a, _: xp.where(condition(), 0, a)]
        options += [lambda a, _: a + index().astype(dtype), lambda a, _: a * condition().astype(dtype)]
        options += [lambda a, _: xp.maximum(a, 1), lambda a, _: xp.minimum(2, a)]
        if dtype in INTEGERS:
            options += [operator.mul, operator.floordiv, operator.mod, lambda a, _: a**3]
            options += [operator.and_, operator.or_, operator.xor, operator.lshift, operator.rshift, lambda a, _: ~a]
            options.append(lambda a, _: a.astype(rng.choice(INTEGERS)).astype(dtype))
        return rng.choice(options)(a, b)

    for _ in range(rng.randint(2, 7)):
        kind, a, b = rng.random(), rng.choice(values[-2:]), rng.choice(values)
        if kind < (0.6 if lanes_only else 0.15):
            values.append(xp.where(condition(), a, b + 1) + xp.where(condition(), 2, a))
        else:
            values.append(guarded_read() if rng.random() < 0.35 else combined(a, b))
    return combined(values[-1], values[-2])


def _program(xp, seed, x, y, picks):
    rng, tensors = Random(seed), [x, y]
    for _ in range(rng.choice([1, 1, 2, 3])):
        reducer, depth = rng.choice([None, None, None, "sum", "max", "min"]), rng.choice([1, 3, 9, x.shape[1]])
        tensors.append(xp.stage(x.shape, lambda *axes: _element(xp, rng, tensors, picks, axes), reducer, depth))
    return [tensor for tensor in tensors[2:-1] if rng.random() < 0.4] + tensors[-1:]


def _data(rng, shape, dtype):
    rare = [np.iinfo(dtype).min, np.iinfo(dtype).max] if dtype in INTEGERS else [np.nan, np.inf, -np.inf, -0.0]
    common = rng.integers(-4, 5, shape).astype(dtype)
    return np.where(rng.random(shape) < 0.04, rng.choice(np.array(rare, dtype), shape), common)


def check_case(seed):
    rng, numbers = Random(seed), np.random.default_rng(seed)
    dtype, shape = rng.choice([*INTEGERS, *["float32", "float64"] * 2]), (rng.choice(EXTENTS[:6]), rng.choice(EXTENTS))
    symbolic = rng.random() < 0.25
    inputs = [tw.placeholder((shape[0], tw.var("n")) if symbolic else shape, dtype)]
    inputs += [tw.placeholder(inputs[0].shape, each) for each in (dtype, rng.choice(["int8", "int32", "int64"]))]
    constants = [tensor for tensor in inputs if rng.random() < 0.2]
    workload = tw.Workload(inputs, _program(_Tilewright(), seed, *inputs), constants=constants)
    workload = workload.with_sizes(n=shape[1]) if symbolic else workload
    target = rng.choice(RUNNABLE)
    if seed % 4 == 0:
        schedule = default_schedule(workload, target, 2)
    else:
        schedule = derive(workload, target, 64, seed=seed) if seed % 4 == 1 else random_schedule(rng, workload)
    compiled = compile_schedule(schedule, target)

    for columns in [shape[1], 1, rng.choice(EXTENTS)] if symbolic else shape[1:]:
        shape = (shape[0], columns)
        arrays = [_data(numbers, shape, dtype), _data(numbers, shape, dtype)]
        arrays.append(numbers.integers(-2, columns + 2, shape, inputs[2].dtype))
        with np.errstate(all="ignore"):
            wanted = _program(_NumPy(), seed, *arrays)
        sized = workload.with_sizes(n=columns) if symbolic else workload
        threaded = tw.Kernel(workload, compiled, threads=2)(*arrays)
        results = [guarded_call(compiled, sized, arrays, guard_the_start) for guard_the_start in (False, True)]
        for outputs in [*results, threaded if isinstance(threaded, tuple) else [threaded]]:
            for output, expected in zip(outputs, wanted, strict=True):
                np.testing.assert_array_equal(output, expected, strict=True)
