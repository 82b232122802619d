"""Random expression graphs: every type, function, reduction and kind of index, on awkward shapes."""

import operator
from functools import reduce
from math import prod

import tilewright as tw
from tilewright import ops
from tilewright.kernels.expr.dtypes import is_float
from tilewright.kernels.expr.walk import tensors_in_order

EXTENTS = (1, 1, 2, 3, 4, 5, 7, 7, 8, 9, 13, 16, 17, 23, 31, 32, 37, 61, 67)
FLOATS = ("float32",) * 8 + ("float64",) * 2 + ("float16", "bfloat16")
DTYPES = (*FLOATS, "int8", "int16", "uint16", "uint32", "uint8", "int32", "int64")
MOST_POINTS = 40_000
LARGEST_SIZE = 24  # of a symbolic extent


def random_sizes(rng, workload):
    return {size.name: rng.choice([1, 2, 3, 7, 8, 9, 17, LARGEST_SIZE]) for size in workload.size_vars}


def random_workload(rng, for_gpu=False):
    graph = _Graph(rng, for_gpu)
    for _ in range(rng.choice([1, 1, 2, 2, 3, 3, 4, 6])):
        graph.stages.append(graph.operator() if rng.random() < 0.25 else graph.stage())
    outputs = [stage for stage in graph.stages[:-1] if rng.random() < 0.15] + graph.stages[-1:]
    outputs = list(dict.fromkeys(outputs))
    inputs = [tensor for tensor in tensors_in_order(outputs) if tensor.body is None]
    inputs += [tw.placeholder(size, name=f"sets_{size}") for size in graph.sizes]
    rng.shuffle(inputs)
    constants = [tensor for tensor in inputs if rng.random() < 0.2]
    workload = tw.Workload(inputs, outputs, constants=constants)
    return workload.with_sizes(**random_sizes(rng, workload))


def random_operator(rng):
    """A workload of the table, which is what the space's rules are tuned for."""

    def some(*names, among=EXTENTS):
        return ",".join(f"{name}={rng.choice(among)}" for name in names)

    kernel, groups, dilation = rng.choice([1, 2, 3, 3, 5]), rng.choice([1, 1, 1, 2, 5]), rng.choice([1, 1, 2])
    span = (kernel - 1) * dilation
    window = f"{some('n', among=(1, 2))},{some('h', 'w', among=[span + n for n in EXTENTS[:-4]])},kernel={kernel},"
    window += f"stride={rng.choice([1, 1, 2, 3])},pad={rng.randrange(kernel)}"
    channels = some("c", "f", among=[groups * n for n in ((1, 3, 8, 17) if groups == 1 else (1, 1, 2, 3))])
    any_type, floats = f"dtype={rng.choice(DTYPES)}", f"dtype={rng.choice(FLOATS)}"
    spec = rng.choice(
        [
            f"matmul:{some('m', 'n', 'k', among=(*EXTENTS, 127, 130))},{any_type}",
            f"batch_matmul:{some('b', among=(1, 3))},{some('m', 'n', 'k')},{any_type}",
            f"dense:{some('m', 'n', 'k')},activation={rng.choice(['none', 'relu', 'gelu'])},{floats}",
            f"conv2d:{window},{channels},groups={groups},dilation={dilation},{any_type}",
            f"conv2d_bn_relu:{window},{channels},groups={groups},{floats}",
            f"max_pool2d:{window},{some('c', among=(1, 3, 9))},{any_type}",
            f"avg_pool2d:{window},{some('c', among=(1, 3, 9))},{floats}",
            f"{rng.choice(['softmax', 'layer_norm'])}:{some('rows', 'cols', among=(*EXTENTS, 257))},{floats}",
            f"{rng.choice(['row_sum', 'transpose'])}:{some('rows', 'cols', among=(*EXTENTS, 257))},{any_type}",
            f"attention:{some('heads', among=(1, 3))},{some('seq', 'dim')},{floats}",
        ]
    )
    workload = tw.workload(spec)
    return workload.with_constants(*range(1, len(workload.inputs))) if rng.random() < 0.25 else workload


def _last_positive(value, axes):
    return tw.reducer(lambda a, b: tw.where(b > 0, b, a), 0)(tw.where(value > 0, value, 0), axes)


def _spread(value, axes):
    """The total, and the largest value above 0, in one pass."""
    both = tw.reducer(lambda a, b: (a[0] + b[0], tw.maximum(a[1], b[1])), (0, 0), commutative=True)
    total, largest = both((value, tw.maximum(value, 0)), axes)
    return total - largest


def _points(shape):
    return prod(extent if isinstance(extent, int) else LARGEST_SIZE for extent in shape)


def _same(first, second):
    return str(first) == str(second)


class _Graph:
    def __init__(self, rng, for_gpu):
        self.rng, self.for_gpu, self.dtype = rng, for_gpu, rng.choice(DTYPES)
        self.sizes = [tw.var(name) for name in "nm"[: rng.choice([0, 0, 0, 0, 0, 1, 1, 2])]]
        self.stages, self.inputs = [], []

    def chance(self, probability):
        return self.rng.random() < probability

    def extent(self):
        return self.rng.choice(self.sizes if self.sizes and self.chance(0.5) else EXTENTS)

    def placeholder(self, shape, dtype=None, prefix="x"):
        dtype = dtype or (self.dtype if self.chance(0.85) else self.rng.choice(DTYPES))
        self.inputs.append(tw.placeholder(shape, dtype, f"{prefix}{len(self.inputs)}"))
        return self.inputs[-1]

    def shape(self):
        shape = [self.extent() for _ in range(self.rng.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4, 5, 6]))]
        while _points(shape) > MOST_POINTS // 8:
            shape[self.rng.randrange(len(shape))] = self.rng.choice([1, 2, 3])
        return shape

    def operator(self):
        """One of the library's operators on the latest stage, where one fits."""
        rng, name = self.rng, f"s{len(self.stages)}"
        x = self.stages[-1] if self.stages else self.placeholder(self.shape())
        options = [lambda: ops.relu(x, name), lambda: ops.add(x, self.placeholder(x.shape[1:]), name)]
        if x.ndim:
            axis = rng.randrange(x.ndim)
            options.append(lambda: ops.transpose(x, rng.sample(range(x.ndim), x.ndim), name))
            options.append(lambda: rng.choice([ops.sum, ops.max, ops.min])(x, axis, self.chance(0.3), name))
        if x.ndim and _points(x.shape) < MOST_POINTS // 16:
            options.append(lambda: ops.pad(x, [(1, 2) if d == axis else 0 for d in range(x.ndim)], 1, name))
        if x.ndim and is_float(x.dtype):
            options.append(lambda: ops.softmax(x, axis, name))
            options.append(lambda: ops.layer_norm(x, *(self.placeholder(x.shape[-1:]) for _ in "gb"), name=name))
        if x.ndim >= 2 and _points(x.shape) < MOST_POINTS // 8:
            options += [lambda: ops.matmul(x, self.placeholder((x.shape[-1], self.extent()), x.dtype), name=name)] * 3
        if x.ndim >= 2 and not self.sizes:
            options.append(lambda: ops.reshape(x, x.shape[::-1], name))
        return rng.choice(options)()

    def stage(self):
        rng, latest = self.rng, self.stages[-1] if self.stages else None
        shape, reduced = self.shape() if latest is None or self.chance(0.15) else list(latest.shape), []
        if self.chance(0.15):
            rng.shuffle(shape)
        for _ in range(rng.choice([0, 0, 0, 1, 1, 1, 2])):
            if shape and self.chance(0.5):
                reduced.append(shape.pop(rng.randrange(len(shape))))
            if len(shape) < 6 and _points([*shape, *reduced, extent := self.extent()]) <= MOST_POINTS:
                rng.choice([shape, reduced]).append(extent)

        def element(*index):
            spatial = list(zip(index, shape, strict=True))
            ranges = [self.bounds(index, n, place == 0) if self.chance(0.25) else n for place, n in enumerate(reduced)]
            reduce_axes = [tw.reduce_axis(each, f"k{place}") for place, each in enumerate(ranges)]
            axes = spatial + list(zip(reduce_axes, reduced, strict=True))
            first = self.read(axes, latest)
            if not reduced:
                return self.expression(first, axes, rng.choice([0, 1, 2, 3]))
            if self.chance(0.5):
                total = tw.sum(first * self.read(axes), reduce_axes)
            else:
                reducers = [tw.sum, tw.max, tw.min, tw.prod]
                if not self.for_gpu:
                    reducers += [_last_positive, _spread, *[tw.argmax, tw.argmin] * (len(reduced) == 1)]
                total = rng.choice(reducers)(self.expression(first, axes, rng.randrange(3)), reduce_axes)
            return self.expression(total, spatial, rng.choice([0, 0, 0, 1]))

        return tw.compute(shape, element, f"s{len(self.stages)}")

    def bounds(self, index, extent, from_data):
        """A start and a stop within `range(extent)`."""
        rng, i = self.rng, self.rng.choice([*index, 1])
        ends = rng.choice([(0, i), (i, extent), (i - 2, i + 3), (1, extent), (i // 2, extent - i), (0, 2 * i + 1)])
        if from_data and not self.for_gpu and self.chance(0.5):
            table = self.placeholder(7, rng.choice(DTYPES[-3:]), "at")
            ends = rng.choice([(table[i % 6], table[i % 6 + 1]), (0, table[i % 7]), (table[0], extent)])
        return tw.maximum(ends[0], 0), tw.minimum(ends[1], extent)

    def expression(self, value, axes, depth):
        for _ in range(depth):
            kind = self.rng.random()
            if kind < 0.35:
                value = self.unary(value)
            elif kind < 0.85:
                value = self.binary(value, self.operand(axes, value))
            else:
                other = self.operand(axes, value)
                value = tw.where(self.condition(axes, value), *self.rng.sample([value, other], 2))
        return value

    def operand(self, axes, value):
        kind = self.rng.random()
        if kind < 0.15:
            return self.rng.choice([2, 3, 0.5, -1.25] if is_float(value.dtype) else [1, 2, 3])
        if kind < 0.25 and axes:
            return (self.rng.choice(axes)[0] % 5).astype(value.dtype)
        return value if kind < 0.3 else self.expression(self.read(axes), axes, int(self.chance(0.25)))

    def unary(self, x):
        options = [lambda: -x, lambda: abs(x), lambda: x**2, lambda: tw.maximum(x, 0)]
        if is_float(x.dtype):
            options += [lambda f=f: f(x) for f in (tw.tanh, tw.erf, tw.sin, tw.cos, tw.sign)]
            options += [lambda f=f: f(x * 4) for f in (tw.floor, tw.ceil, tw.round)]
            options += [lambda: tw.log1p(abs(x)), lambda: tw.expm1(tw.minimum(x, 2))]
            options += [lambda f=f: f(abs(x) + 0.5) for f in (tw.log, tw.sqrt, lambda y: y**-1.5, lambda y: y**0.3)]
            options.append(lambda: tw.exp(tw.minimum(x, 2)))
            options.append(lambda: (tw.tanh(x) * 50 + 50.25).astype(self.rng.choice(DTYPES)))
        else:
            options += [lambda: x // 3, lambda: ~x, lambda: x % 7, lambda: x.astype(self.rng.choice(DTYPES))]
        return self.rng.choice(options)()

    def binary(self, x, y):
        options = [operator.add, operator.add, operator.sub, operator.mul, operator.mul, tw.maximum, tw.minimum]
        if is_float((x + y).dtype):
            options += [lambda a, b: a / (abs(b) + 1), tw.atan2]
        else:
            options += [operator.floordiv, operator.mod, operator.and_, operator.xor, operator.lshift, operator.rshift]
        return self.rng.choice(options)(*self.rng.sample([x, y], 2))

    def condition(self, axes, value):
        rng = self.rng
        compare = rng.choice([operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne])
        if axes and self.chance(0.6):
            first, second = rng.choice(axes)[0], rng.choice(axes)[0]
            holds = compare(rng.choice([first, first % 3, first + second]), rng.choice([second, 1, 4]))
        else:
            holds = compare(value, rng.choice([0, 1]))
        if self.chance(0.1):
            holds ^= self.new_input(axes, "bool")
        if self.chance(0.25):
            holds = rng.choice([operator.and_, operator.or_])(holds, self.condition(axes, value))
        return ~holds if self.chance(0.15) else holds

    def read(self, axes, source=None):
        """An element of `source`, of an earlier tensor or of a new input, guarded if an index may leave it."""
        earlier = [tensor for tensor in self.stages + self.inputs if tensor.name[:2] != "at" and tensor.dtype != "bool"]
        if source is None and earlier and self.chance(0.45):
            source = self.rng.choice(earlier)
        if source is None:
            return self.new_input(axes)
        unused, guards, indices = list(axes), [], []
        for extent in source.shape:
            matching = [at for at, (_, n) in enumerate(unused) if _same(n, extent)]
            if matching and self.chance(0.85):
                indices.append(unused.pop(matching[0] if self.chance(0.8) else matching[-1])[0])
            else:
                indices.append(self.index(axes, extent, guards))
        value = source[tuple(indices)]
        return tw.where(reduce(operator.and_, guards), value, self.rng.choice([0, 1])) if guards else value

    def new_input(self, axes, dtype=None):
        chosen = [axis for axis in axes if self.chance(0.75)]
        if self.chance(0.3):
            self.rng.shuffle(chosen)
        if len(chosen) >= 2 and self.chance(0.3):
            (window, width), (start, count) = chosen.pop(), chosen.pop()
            stride = self.rng.choice([1, 1, 2, 3])
            chosen.append((start * stride + window, (count - 1) * stride + width))
        return self.placeholder([extent for _, extent in chosen], dtype)[tuple(axis for axis, _ in chosen)]

    def index(self, axes, extent, guards):
        rng, kind = self.rng, self.rng.random()
        if not axes or kind < 0.1:
            return rng.choice([0, extent - 1])
        (first, count), (second, _) = rng.choice(axes), rng.choice(axes)
        if kind < 0.25:
            chosen = rng.sample(axes, min(len(axes), rng.randrange(3)))
            table = self.placeholder([n for _, n in chosen], rng.choice(DTYPES[-3:]), "at")
            return table[tuple(axis for axis, _ in chosen)]
        shift = rng.choice([-2, -1, 1, 3])
        forms = [first, first + shift, first + shift, count - 1 - first, first * 2 + shift, first // rng.choice([2, 3])]
        index = rng.choice([*forms, first + second + shift, first - second, first * 3 + second, first * second])
        if kind < 0.5:
            return index % extent
        if kind < 0.75:
            return tw.minimum(tw.maximum(index, 0), extent - 1)
        guards += [index >= 0, index < extent]
        return index
