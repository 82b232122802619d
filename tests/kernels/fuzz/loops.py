"""Random scans, scatters and time loops, nested in each other and among other stages.

Each program is written for both NumPy and the expression language. On integers NumPy's result is exact, and both the
kernel and the reference must give it. On floats the kernel must lie within the reference's tolerance.
"""

import json
from random import Random

import numpy as np

import tilewright as tw
from tests.kernels.fuzz.cases import RUNNABLE
from tests.kernels.fuzz.data import awkward
from tests.kernels.fuzz.harness import guarded_call
from tests.kernels.fuzz.schedules import random_schedule
from tilewright import ops
from tilewright.analysis import ComputeDAG
from tilewright.kernels.backends.compile import compile_schedule
from tilewright.kernels.backends.derive import default_schedule, derive
from tilewright.kernels.reference.reference import Reference

EXTENTS = (1, 2, 3, 5, 8, 9, 16, 17, 33, 37)
DTYPES = ("int8", "uint8", "int32", "int32", "int64", "float32", "float32", "float64", "float16")


class _Tilewright:
    where, maximum, minimum = map(staticmethod, (tw.where, tw.maximum, tw.minimum))
    compute, scan, scatter, iterate = map(staticmethod, (tw.compute, tw.scan, tw.scatter, tw.iterate))
    matmul = staticmethod(ops.matmul)

    def total(self, x, axis):
        k = tw.reduce_axis(x.shape[axis])
        return tw.compute(x.shape[:axis] + x.shape[axis + 1 :], lambda *at: tw.sum(x[*at[:axis], k, *at[axis:]], k))


class _NumPy:
    where, maximum, minimum, matmul = map(staticmethod, (np.where, np.maximum, np.minimum, np.matmul))

    def compute(self, shape, element):
        return np.broadcast_to(element(*np.indices(shape)), shape)

    def total(self, x, axis):
        return x.sum(axis, x.dtype)

    def scan(self, shape, element, axis, init, reverse):
        indices, rows = np.moveaxis(np.indices(shape), axis + 1, 0), []
        previous = np.broadcast_to(init, indices[0][0].shape)
        for index in indices[::-1] if reverse else indices:
            rows.append(previous := element(previous, *index))
        return np.stack(rows[::-1] if reverse else rows, axis)

    def scatter(self, shape, index, values, combine, init):
        limits = np.iinfo(values.dtype)
        fill = {"max": limits.min, "min": limits.max}.get(combine, 0) if init is None else init
        result = np.array(np.broadcast_to(fill, shape), values.dtype)
        if combine == "set":
            result[index] = values
        else:
            {"add": np.add, "max": np.maximum, "min": np.minimum}[combine].at(result, index, values)
        return result

    def iterate(self, count, step, state, over=None):
        outputs = []
        for t in range(count):
            state, output = (step(state), None) if over is None else step(state, over[t])
            outputs.append(output)
        return state if over is None else (state, np.stack(outputs))


class _Program:
    """Every value has one shape and type. A step's moves follow from a seed, since NumPy calls it many times."""

    def __init__(self, xp, x, y, weights, series):
        self.xp, self.weights, self.series, self.inputs = xp, weights, series, [x, y]
        self.shape, self.dtype = x.shape, str(x.dtype)

    def grown(self, rng, values, count, depth=0):
        values = list(values)
        moves = [self.pointwise, self.pointwise, self.reduction, self.scan, self.scan, self.scatter]
        for _ in range(count):
            if depth < 2 and rng.random() < (0.15 if depth else 0.3):
                values += self.loop(rng, values, depth)
            else:
                values.append(rng.choice(moves)(rng, rng.choice(values[-2:]), rng.choice(values)))
        return values

    def pointwise(self, rng, a, b):
        xp, (rows, columns) = self.xp, self.shape

        def shift(i):
            return (self.inputs[1][i, 0] > 0).astype("int32")

        elements = [
            lambda i, j: a[i, j] + b[i, j],
            lambda i, j: xp.maximum(a[i, j], b[i, j]) - 1,
            lambda i, j: a[xp.maximum(i - 1, 0), j] - b[i, xp.minimum(j + 1, columns - 1)],
            lambda i, j: a[i, j] * 2 - b[rows - 1 - i, j],
            lambda i, j: xp.where(i + j > 2, a[i, j], b[i, 0]),
            lambda i, j: a[(i - 1) % rows, (j + 1) % columns] + b[i, (j - 3) % columns],
            lambda i, j: xp.where(j >= shift(i), a[i, j - shift(i)], b[i, j]),
        ]
        return xp.compute(self.shape, rng.choice(elements))

    def reduction(self, rng, a, b):
        if rng.random() < 0.5:
            return self.xp.matmul(a, self.weights)
        total = self.xp.total(a, axis := rng.randrange(2))
        return self.xp.compute(self.shape, lambda *at: total[at[1 - axis]] + b[at])

    def scan(self, rng, a, b):
        xp, axis = self.xp, rng.randrange(2)
        elements = [
            lambda prev, i, j: prev + a[i, j],
            lambda prev, i, j: a[i, j] * b[i, j] + prev,
            lambda prev, i, j: xp.maximum(prev, a[i, j]),
            lambda prev, i, j: xp.minimum(a[i, 0] - b[i, j], prev),
            lambda prev, i, j: a[i, j] - prev,
            lambda prev, i, j: xp.where(a[i, j] > 1, b[i, j], prev + 1),
            lambda prev, i, j: xp.where(j % 3 == 1, a[i, j], prev - b[xp.maximum(i - 1, 0), j]),
            lambda prev, i, j: xp.minimum(xp.minimum(prev + 1, a[i, j]), b[i, j] - 1),
            lambda prev, i, j: a[i, j] + xp.maximum(prev, b[i, j]),
            lambda prev, i, j: xp.maximum(xp.where(j > 0, prev - a[i, j - 1], b[i, j]), 0) - 1,
            lambda prev, i, j: xp.where(b[i, j] > 0, xp.where(i > 0, prev, a[0, j]), a[i, j]),
        ]
        if "int" in self.dtype:
            elements.append(lambda prev, i, j: a[i, prev.astype("int64") % self.shape[1]] + b[i, j] * prev)
        else:
            elements.append(lambda prev, i, j: prev * 0.75 + a[i, j] / (abs(prev) + 1))
        init = np.dtype(self.dtype).type(2) if rng.random() < 0.6 else xp.total(b, axis)
        return xp.scan(self.shape, rng.choice(elements), axis, init, rng.random() < 0.35)

    def scatter(self, rng, a, b):
        xp, (rows, columns), source = self.xp, self.shape, self.inputs[1]

        def index(shape, extent):
            shift = rng.randrange(5)
            return xp.compute(
                shape, lambda i, j=0: ((source[i, j] > 0).astype("int64") * 3 + (i + j) // 2 + shift) % extent
            )

        combine, kind = rng.choice(["add", "add", "max", "min", "set"]), rng.randrange(3)
        init = rng.choice([None, None, 3, b if kind else None])
        if kind == 0:
            bins = rng.choice([1, 2, 19])
            counts = xp.scatter((bins,), index(self.shape, bins), a, combine, init)
            return xp.compute(self.shape, lambda i, j: counts[(i + j) % bins])
        at = index((rows,), rows) if kind == 1 else (index(self.shape, rows), index(self.shape, columns))
        return xp.scatter(self.shape, at, a, combine, init)

    def loop(self, rng, values, depth):
        seed, initial = rng.getrandbits(32), tuple(rng.choices(values, k=rng.choice([1, 1, 2, 3])))

        def step(state, *slices):
            own = Random(seed)
            inside = self.grown(own, [own.choice(values), *slices, *state], own.randint(1, 3), depth + 1)
            following = (inside[-1], *(own.choice([*inside, *state]) for _ in state[1:]))
            following = tuple(own.sample(following, len(following)))
            return (following, own.choice(inside)) if slices else following

        if rng.random() < 0.6:
            return list(self.xp.iterate(rng.randint(1, 5), step, initial))[: rng.randint(1, 3)]
        last, outputs = self.xp.iterate(self.series.shape[0], step, initial, over=self.series)
        return [*last, self.xp.total(outputs, 0)]


def _outputs(xp, seed, *inputs):
    rng = Random(seed)
    values = _Program(xp, *inputs).grown(rng, inputs[:2], rng.randint(1, 4))[2:]
    return [value for value in values[:-1] if rng.random() < 0.25] + values[-1:]


def draw_case(seed):
    rng = Random(-seed)
    sizes = {"rows": rng.choice(EXTENTS), "columns": rng.choice(EXTENTS), "steps": rng.randint(1, 4)}
    symbolic = [name for name in sizes if rng.random() < 0.15]
    rows, columns, steps = (tw.var(name) if name in symbolic else size for name, size in sizes.items())
    shapes, dtype = [(rows, columns)] * 2 + [(columns, columns), (steps, rows, columns)], rng.choice(DTYPES)
    inputs = [tw.placeholder(shape, dtype, name) for shape, name in zip(shapes, "xyws", strict=True)]
    constants = [tensor for tensor in inputs if rng.random() < 0.25]
    examples = {name: sizes[name] for name in symbolic}
    workload = tw.Workload(inputs, _outputs(_Tilewright(), seed, *inputs), constants=constants, sizes=examples)
    target, threads = rng.choice(RUNNABLE), rng.choice([1, 2, 64])
    if seed % 5 < 3:
        return rng, random_schedule(rng, workload, batch=8, tile_steps=16, hoist=3), target
    return (
        rng,
        default_schedule(workload, target, threads) if seed % 10 == 3 else derive(workload, target, threads, seed=seed),
        target,
    )


def show_case(seed):
    _, schedule, _ = draw_case(seed)
    print(ComputeDAG(schedule.mod), schedule.trace.simplified(), schedule, sep="\n\n", flush=True)


def check_case(seed):
    rng, drawn, target = draw_case(seed)
    schedule = tw.Schedule(workload := tw.Workload.from_json(drawn.mod.to_json()))
    tw.Trace.apply_json_to_schedule(json.dumps(drawn.trace.as_json()), schedule)
    assert (workload.key, schedule.fingerprint()) == (drawn.mod.key, drawn.fingerprint())
    compiled, numbers = compile_schedule(schedule, target), np.random.default_rng(seed)
    others = {name: rng.choice(EXTENTS[: 4 if name == "steps" else None]) for name in workload.sizes}
    for sized in [workload, *[workload.with_sizes(**others)] * bool(others)]:
        arrays = [awkward(numbers, sized.shape_of(tensor), tensor.dtype) for tensor in sized.inputs]
        exact = "int" in sized.inputs[0].dtype
        reference = Reference(sized, arrays if exact or seed % 2 else None)
        threaded = tw.Kernel(workload, compiled, threads=2)(*reference.inputs)
        results = [
            guarded_call(compiled, sized, reference.inputs, guard_the_start) for guard_the_start in (False, True)
        ]
        for outputs in [*results, threaded if isinstance(threaded, tuple) else [threaded]]:
            mismatch = reference.check(outputs)
            assert mismatch is None, f"at sizes {sized.sizes}, {mismatch}"
        if exact:
            with np.errstate(all="ignore"):
                wanted = _outputs(_NumPy(), seed, *arrays)
            for output, expected in zip(results[0], wanted, strict=True):
                np.testing.assert_array_equal(output, expected, strict=True)
