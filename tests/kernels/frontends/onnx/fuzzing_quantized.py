"""Random quantised networks, in each form that tools write, held to NumPy exactly.

Scales are powers of two, so no step rounds but a conversion, and ties are common.
"""

import tempfile
import warnings
from typing import NamedTuple

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

import tilewright as tw
from tests.kernels.frontends.onnx.graphs import GraphWriter

MICROSOFT = {"domain": "com.microsoft"}


class Levels(NamedTuple):
    names: tuple  # of the levels, the scale and the zero point
    real: np.ndarray
    scale: np.ndarray
    dtype: str


class RandomNetwork:
    def __init__(self, seed):
        self.rng, self.g, self.feeds = np.random.default_rng(seed), GraphWriter(opset=19), {}
        self.variable_share = self.pick([0, 0, 0.3])
        shape = (self.pick([1, 2]), self.pick([1, 3, 8, 18]), self.pick([1, 3, 6]), self.pick([2, 7, 19]))
        self.feeds["x"] = x = np.float32(self.rng.integers(-600, 600, shape) / 4)
        self.made = [
            self.quantized(self.g.input("x", [self.pick([n, None]) if n != shape[1] else n for n in shape]), x)
        ]
        for _ in range(self.rng.integers(1, 5)):
            self.made.append(self.pick(STEPS)(self, self.made[-1]))
        kept = [self.made[-1], *(each for each in self.made[:-1] if self.rng.random() < 0.15)]
        self.outputs = {self.widened(each): np.float32(each.real) for each in kept}

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def given(self, array):
        if self.rng.random() >= self.variable_share:
            return self.g.name(array)
        self.feeds[name := f"given{len(self.feeds)}"] = array = np.asarray(array)
        return self.g.input(name, array.shape, array.dtype)

    def zero(self, dtype, shape=()):
        limits = np.iinfo(dtype)
        anywhere = self.rng.integers(limits.min, limits.max, shape, endpoint=True)
        return np.full(shape, self.pick([0, limits.min, anywhere, anywhere]), dtype)

    def levels_for(self, real, dtype=None):
        """With no name yet. The largest values may saturate."""
        dtype = dtype or self.pick(["uint8", "int8"])
        scale = np.float32(2.0 ** (np.ceil(np.log2(np.abs(real).max() or 1)) - self.pick([6, 7, 8])))
        zero, limits = self.zero(dtype), np.iinfo(dtype)
        real = (np.clip(np.rint(real / scale) + int(zero), limits.min, limits.max) - int(zero)) * np.float64(scale)
        return Levels((None, self.given(scale), self.given(zero)), real, scale, dtype)

    def quantized(self, name, real, like=None):
        y = like._replace(real=real) if like else self.levels_for(real)
        return named(y, self.g.QuantizeLinear(name, *y.names[1:]))

    def widened(self, x, **attributes):
        return self.g.DequantizeLinear(*x.names, **attributes)

    def weights(self, shape, axis):
        dtype, each = self.pick(["int8", "int8", "uint8"]), self.pick([(), shape[axis : axis + 1]])
        limits, spread = np.iinfo(dtype), [shape[axis] if each and n == axis else 1 for n in range(len(shape))]
        levels = self.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True)
        levels = np.full_like(levels, limits.max) if self.rng.random() < 0.1 else levels
        scale, zero = np.float32(2.0 ** self.rng.integers(-9, -5, each)), self.zero(dtype, each)
        real = (np.float64(levels) - zero.reshape(spread)) * scale.reshape(spread)
        return Levels(tuple(map(self.given, (levels, scale, zero))), real, scale, dtype)

    def activated(self, name, real):
        return (self.g.Relu(name), np.maximum(real, 0)) if self.rng.random() < 0.4 else (name, real)


def named(x, name):
    return x._replace(names=(name, *x.names[1:]))


def windows(x, size, stride, fill):
    padded = np.pad(x, [(0, 0), (0, 0), (size // 2,) * 2, (size // 2,) * 2], constant_values=fill)
    return sliding_window_view(padded, (size, size), (2, 3))[:, :, ::stride, ::stride]


def convolution(r, x):
    channels, size, stride = x.real.shape[1], r.pick([1, 3]), r.pick([1, 1, 2])
    size, groups = size if channels < 24 else 1, r.pick([1, 1, 1, channels])
    filters = channels if groups > 1 else r.pick([channels, channels, 5, 18])
    w, settings = r.weights((filters, channels // groups, size, size), 0), {"pads": [size // 2] * 4, "group": groups}
    settings["strides"], bias = [stride] * 2, r.rng.integers(-9999, 9999, filters, "int32")
    formula = "nchwrs,fcrs->nfhw" if groups == 1 else "nfhwrs,fcrs->nfhw"
    step = x.scale * w.scale
    real = np.einsum(formula, windows(x.real, size, stride, 0), w.real) + (bias * step)[:, None, None]
    if (form := r.pick(["QDQ", "QDQ", "QLinear", "Integer"])) == "QLinear":
        y = r.levels_for(real)
        return named(y, r.g.QLinearConv(*x.names, *w.names, *y.names[1:], bias, **settings))
    if form == "Integer":
        sums = r.g.ConvInteger(x.names[0], w.names[0], x.names[2], w.names[2], **settings)
        name = r.g.Mul(r.g.Cast(r.g.Add(sums, bias[:, None, None]), to=1), step.reshape(-1, 1, 1))
    else:
        name = r.g.Conv(r.widened(x), r.widened(w, axis=0), r.g.DequantizeLinear(bias, step, axis=0), **settings)
    return r.quantized(*r.activated(name, real))


def product(r, x):
    w = r.weights((x.real.shape[-1], r.pick([x.real.shape[-1], 1, 17])), 1)
    real = x.real @ w.real
    if (form := r.pick(["QDQ", "QLinear", "Integer", "ToFloat"])) == "QLinear":
        y = r.levels_for(real)
        return named(y, r.g.QLinearMatMul(*x.names, *w.names, *y.names[1:]))
    if form == "Integer":
        sums = r.g.MatMulInteger(x.names[0], w.names[0], x.names[2], w.names[2])
        name = r.g.Mul(r.g.Cast(sums, to=1), r.g.Mul(x.names[1], w.names[1]))
    elif form == "ToFloat":
        name = r.g.MatMulIntegerToFloat(*(each.names[n] for n in range(3) for each in (x, w)), **MICROSOFT)
    else:
        name = r.g.MatMul(r.widened(x), r.widened(w, axis=1))
    return r.quantized(*r.activated(name, real))


def partner(r, x):
    """An earlier tensor that float32 can add to `x` exactly."""
    return r.pick([y for y in r.made if y.real.shape == x.real.shape and 2**-12 < y.scale / x.scale < 2**12])


def residual(r, x):
    other = partner(r, x)
    if other.dtype == x.dtype and r.rng.random() < 0.3:
        y = r.levels_for(x.real + other.real, x.dtype)
        return named(y, r.g.QLinearAdd(*x.names, *other.names, *y.names[1:], **MICROSOFT))
    return r.quantized(*r.activated(r.g.Add(r.widened(x), r.widened(other)), x.real + other.real))


def joining(r, x):
    other = partner(r, x)
    return r.quantized(r.g.Concat(r.widened(x), r.widened(other), axis=1), np.concatenate([x.real, other.real], 1))


def pooling(r, x):
    stride = r.pick([1, 2])
    name = r.g.MaxPool(r.widened(x), kernel_shape=[3, 3], strides=[stride] * 2, pads=[1] * 4)
    return r.quantized(name, windows(x.real, 3, stride, -np.inf).max((4, 5)), like=r.pick([x, None]))


def transposition(r, x):
    order = r.rng.permutation(4).tolist()
    return r.quantized(r.g.Transpose(r.widened(x), perm=order), x.real.transpose(order), like=r.pick([x, None]))


STEPS = [convolution, convolution, convolution, product, product, residual, residual, joining, pooling, transposition]


def check_case(seed):
    network = RandomNetwork(seed)
    shapes = {name: array.shape for name, array in network.feeds.items()} if seed % 2 else None
    with tempfile.TemporaryDirectory() as store, warnings.catch_warnings(action="ignore", category=tw.UntunedWarning):
        model = network.g.model(*network.outputs).SerializeToString()
        results = tw.load_model(model, 1 + (seed % 3 == 0), store, shapes=shapes)(**network.feeds)
    for (name, wanted), result in zip(
        network.outputs.items(), results if type(results) is tuple else [results], strict=True
    ):
        np.testing.assert_array_equal(result, wanted, err_msg=name, strict=True)


def show_case(seed):
    network = RandomNetwork(seed)
    print(onnx.printer.to_text(network.g.model(*network.outputs)))
