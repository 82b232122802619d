"""Programs whose right result is known to the last bit, in the space that tuning searches unless told otherwise.

A tolerance hides an error of one unit in the last place, or one that spreads from an outlier, until a cast, a
comparison or a gather follows. Here NumPy's result must come out exactly, and a long sum's within 1e-5.
"""

import operator
from functools import partial
from math import prod
from random import Random

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from tests.kernels.fuzz.cases import RUNNABLE
from tests.kernels.fuzz.data import OUTLIER, awkward
from tests.kernels.fuzz.schedules import random_schedule
from tilewright import ops
from tilewright.kernels.backends.derive import default_schedule, derive

FLOATS, INTEGERS = ("float32", "float32", "float64"), ("int8", "uint8", "int32", "int64")
EXTENTS = (1, 3, 7, 8, 17, 41, 49)
DIVISORS = (3, 7, 41, 47, 49, 55, 61, 97, 107)


def convolution(rng, numbers):
    """An outlier, a NaN or a masked region reaches only the windows that read it."""
    dtype, (c, f), size = rng.choice(FLOATS), rng.choices((3, 8, 8, 9, 9, 16), k=2), rng.choice([3] * 6 + [1, 2])
    pad, stride = rng.randrange(size), rng.choice([1] * 7 + [2])
    image = awkward(numbers, (1, c, rng.randint(3, 9), rng.randint(3, 19)), dtype)
    image.flat[rng.randrange(image.size)] = rng.choice([np.nan, OUTLIER])
    filters = numbers.integers(-3, 4, (f, c, size, size)).astype(dtype)
    windows = _windows(image, size, pad, stride)
    wanted = (windows[:, None] * filters[None, :, :, None, None]).sum((2, 5, 6))
    return [image, filters], lambda x, w: ops.conv2d(x, w, stride, pad), wanted


def matrix_product(rng, numbers):
    dtype, (m, n, k) = rng.choice(FLOATS + INTEGERS), rng.choices(EXTENTS, k=3)
    a, b = awkward(numbers, (m, k), dtype), awkward(numbers, (k, n), dtype, outliers=False)
    return [a, b], ops.matmul, (a[:, :, None] * b).sum(1, dtype)


def average(rng, numbers):
    """Equal terms have a whole mean, which a reciprocal misses."""
    dtype, size = rng.choice(FLOATS), rng.choice([3, 5, 7, 11, 14])
    image = np.broadcast_to(numbers.integers(256, size=(1, 9, 1, 1)), (1, 9, size, size + 2)).astype(dtype)
    if rng.random() < 0.5:
        return [image], lambda x: ops.mean(x, (2, 3)), image.mean((2, 3))
    return [image], lambda x: ops.avg_pool2d(x, size), _windows(image, size, 0, 1).mean((4, 5))


def integer_sum(rng, numbers):
    shape, axis = rng.choices(EXTENTS, k=2), rng.choice([None, 0, 1])
    x = awkward(numbers, shape, rng.choice(INTEGERS))
    return [x], lambda x: ops.sum(x, axis), x.sum(axis)


def arithmetic(rng, numbers):
    """Each step is rounded once, so NumPy has the same bits. A gather follows where the result is a small integer."""
    dtype, divisor = rng.choice(FLOATS), rng.choice(DIVISORS)
    x = awkward(numbers, rng.choices(EXTENTS, k=2), dtype) * divisor
    steps = [
        lambda _, v: v / divisor,
        lambda _, v: v / -float(divisor),
        lambda _, v: divisor / v,
        lambda _, v: v * divisor / divisor,
        lambda _, v: v / divisor * divisor,
        lambda _, v: v / v,
        lambda _, v: v * 0,
        lambda _, v: v - v,
        lambda xp, v: xp.sqrt(v * v),
        lambda xp, v: xp.maximum(v, 0),
        lambda xp, v: xp.minimum(-v, 3),
        lambda xp, v: xp.where(v > 0, v, 0),
        lambda xp, v: xp.where(v != v, 1, v),
    ]
    chosen = [steps[0]] * (rng.random() < 0.5) + rng.choices(steps, k=rng.randrange(3))
    compare, table = rng.choice([operator.ge, operator.eq, operator.lt]), numbers.permutation(9).astype(dtype)

    def whole(xp, v):
        return xp.where(abs(v) < 9, abs(v), 0).astype("int64")

    ending = rng.choice(
        [
            lambda xp, v, _: v,
            lambda xp, v, _: whole(xp, v),
            lambda xp, v, rows: rows[whole(xp, v)],
            lambda xp, v, _: compare(v, 2).astype("uint8"),
        ]
    )

    def formula(xp, v, rows):
        for step in chosen:
            v = step(xp, v)
        return ending(xp, v, rows)

    return [x, table], lambda x, rows: tw.compute(x.shape, lambda *at: formula(tw, x[at], rows)), formula(np, x, table)


def long_sum(rng, numbers):
    """Terms of one sign, all equal or nearly so, whose roundings lean one way."""
    terms = rng.choice([(50_021,), (300_000,), (130, 701), (20_011, 3), (5, 40_000)])
    shape = list(terms)
    shape.insert(place := rng.randrange(len(terms) + 1), rng.choice([1, 2, 5]))
    axes = tuple(axis for axis in range(len(shape)) if axis != place)
    x = (rng.choice([0.1, 0.7, 255]) * (1 + numbers.random(shape) * rng.choice([0, 1e-3]))).astype("float32")
    if len(terms) == 1 and rng.random() < 0.5:
        other = np.ones((prod(terms), rng.choice([1, 3, 17])), "float32")
        left = np.ascontiguousarray(x.T if place else x)
        return [left, other], ops.matmul, (left.astype(float) @ other).astype("float32")
    return [x], lambda x: ops.sum(x, axes), x.sum(axes, float).astype("float32")


PROGRAMS = (convolution, matrix_product, arithmetic, arithmetic, average, integer_sum, long_sum)


def draw_case(seed):
    rng, program = Random(seed), PROGRAMS[seed % len(PROGRAMS)]
    with np.errstate(all="ignore"):
        arrays, define, wanted = program(rng, np.random.default_rng(seed))
    shapes, sizes = [list(array.shape) for array in arrays], {}
    if len(arrays) == 1 and program is not average and rng.random() < 0.3:
        shapes[0][rng.randrange(len(shapes[0]))], sizes = tw.var("n"), {"n": rng.choice([8, 1000, 100_000])}
    inputs = [tw.placeholder(shape, array.dtype) for shape, array in zip(shapes, arrays, strict=True)]
    workload = tw.Workload(inputs, [define(*inputs)], constants=[t for t in inputs if rng.random() < 0.3], sizes=sizes)
    kind, target, threads = rng.random(), rng.choice(RUNNABLE), rng.choice([1, 2, 64])
    if kind < 0.15:
        schedule = default_schedule(workload, target, threads)
    elif kind < 0.8:
        schedule = derive(workload, target, threads, partial(_unusual, rng))
    else:
        schedule = random_schedule(rng, workload)
    return schedule, target, arrays, wanted, 1e-5 if program is long_sum else 0


def show_case(seed):
    print(draw_case(seed)[0], flush=True)


def check_case(seed):
    schedule, target, arrays, wanted, tolerance = draw_case(seed)
    result = tw.build(schedule, threads=2, target=target)(*arrays)
    if tolerance:
        np.testing.assert_allclose(result, wanted, rtol=tolerance, strict=True)
    else:
        np.testing.assert_array_equal(result, wanted, strict=True)


def _unusual(rng, choice):
    """Seldom the default, which other tests cover."""
    return rng.choices(choice.options, [1 if option == choice.default else 5 for option in choice.options])[0]


def _windows(image, size, pad, stride):
    padded = np.pad(image, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
    return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]
