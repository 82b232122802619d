"""The operators in NumPy, as an expert would write them: through BLAS where possible, and into ready buffers."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache, partial
from itertools import product

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from threadpoolctl import threadpool_limits

from tilewright.kernels.runtime.arrays import Array
from tilewright.tasks.bench.peers import Call, Problem

_COLUMN_BYTES = (1 << 20, 1 << 28)  # of the im2col matrix at a time: within the cache, or as a rule whole


def using_threads(threads: int) -> AbstractContextManager[object]:
    limits: AbstractContextManager[object] = threadpool_limits(threads, "blas")
    return limits


def calls(problem: Problem) -> Iterator[Call]:
    return _OPERATORS[problem.operator](problem)


def _matmul(problem: Problem) -> Iterator[Call]:
    (a, b), out = problem.inputs, problem.out
    yield lambda: np.matmul(a, b, out)
    if a.ndim == 2:
        yield lambda: a.dot(b, out)


def _qmatmul(problem: Problem) -> Iterator[Call]:
    """BLAS takes no integers. Floats hold these sums exactly: float32 up to 512 terms."""
    (a, b), out = problem.inputs, problem.out
    exact = np.float32 if a.shape[1] <= 512 else np.float64
    weights = _ahead(problem, lambda: b.astype(exact))

    def multiply() -> Array:
        np.copyto(out, a.astype(exact) @ weights(), "unsafe")
        return out

    yield multiply


def _matmul_4bit(problem: Problem) -> Iterator[Call]:
    (x, packed, scales), out = problem.inputs, problem.out

    def unpacked() -> Array:
        levels = np.stack([packed & 15, packed >> 4], -1).reshape(*scales.shape, -1)
        return np.reshape((levels - np.float32(8)) * scales[..., None], (len(scales), -1)).T

    def rounded() -> Array:
        blocks = x.reshape(len(x), scales.shape[1], -1)
        steps = np.abs(blocks).max(-1, keepdims=True) / 127
        return np.reshape(np.rint(blocks / np.where(steps, steps, 1)) * steps, x.shape)

    weights = _ahead(problem, unpacked)
    yield lambda: np.matmul(rounded() if problem.parameters["activations"] == "int8" else x, weights(), out)


def _ahead(problem: Problem, convert: Callable[[], Array]) -> Callable[[], Array]:
    """Once, if all the weights are constant."""
    return cache(convert) if set(problem.constants) >= set(range(1, len(problem.inputs))) else convert


def _dense(problem: Problem) -> Iterator[Call]:
    (x, weights, bias), out = problem.inputs, problem.out
    transposed, activation = weights.T, problem.parameters["activation"]

    def dense() -> Array:
        np.add(np.matmul(x, transposed, out), bias, out)
        if activation == "relu":
            np.maximum(out, 0, out=out)
        elif activation == "gelu":
            for start in range(0, out.size, 1 << 15):  # in pieces that stay in the cache
                _gelu_in_place(out.reshape(-1)[start : start + (1 << 15)])
        return out

    yield dense


def _gelu_in_place(x: Array) -> None:
    """NumPy has no erf: this is formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7."""
    magnitude = np.abs(x)
    t = 1 / (1 + (0.3275911 / math.sqrt(2)) * magnitude)
    tail = t * (1.061405429 / 2)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        tail += coefficient / 2
        tail *= t
    tail *= np.exp(-0.5 * x * x)
    tail *= magnitude
    np.subtract(np.maximum(x, 0, out=x), tail, x)


def _windows(problem: Problem, fill: float) -> tuple[Callable[[], None], Array]:
    """A function that pads the image, and a view of the result as [n, c, kernel, kernel, height, width]."""
    x, p = problem.inputs[0], problem.parameters
    pad, stride, dilation = p["pad"], p["stride"], p.get("dilation", 1)
    padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)], constant_values=fill) if pad else x
    reach = (p["kernel"] - 1) * dilation + 1
    windows = sliding_window_view(padded, (reach, reach), axis=(2, 3))[:, :, ::stride, ::stride, ::dilation, ::dilation]
    refresh = partial(np.copyto, padded[:, :, pad:-pad, pad:-pad], x) if pad else lambda: None
    return refresh, windows.transpose(0, 1, 4, 5, 2, 3)


def _conv2d(problem: Problem) -> Iterator[Call]:
    weights, out, groups = problem.inputs[1], problem.out, problem.parameters["groups"]
    pad, windows = _windows(problem, 0)
    count, filters, height, width = out.shape
    matrix, result = weights.reshape(groups, filters // groups, -1), out.reshape(count, groups, filters // groups, -1)

    def by_columns(rows: int, memory: Array) -> Array:
        pad()
        for image, top in product(range(count), range(0, height, rows)):
            part = windows[image, ..., top : top + rows, :]
            columns = part if part.flags.c_contiguous else memory[: part.size].reshape(part.shape)
            if columns is not part:
                np.copyto(columns, part)
            pixels = result[image, ..., top * width : (top + rows) * width]
            np.matmul(matrix, columns.reshape(groups, matrix.shape[2], -1), pixels)
        return out

    row = windows[0, ..., 0, :]
    for rows in {min(height, max(1, limit // row.nbytes)) for limit in _COLUMN_BYTES}:
        yield partial(by_columns, rows, np.empty(rows * row.size, out.dtype))


def _conv2d_bn_relu(problem: Problem) -> Iterator[Call]:
    bias, scale, offset = (vector[:, None, None] for vector in problem.inputs[2:])

    def fused(convolve: Call) -> Array:
        out: Array = convolve()
        out *= scale
        out += bias * scale + offset
        np.maximum(out, 0, out=out)
        return out

    return (partial(fused, convolve) for convolve in _conv2d(problem))


def _pool2d(problem: Problem) -> Iterator[Call]:
    out, kernel, average = problem.out, problem.parameters["kernel"], problem.operator == "avg_pool2d"
    lowest = -np.inf if out.dtype.kind == "f" else np.iinfo(out.dtype).min
    pad, windows = _windows(problem, 0 if average else lowest)
    combine = np.add if average else np.maximum
    first, *others = (windows[:, :, i, j] for i, j in product(range(kernel), repeat=2))

    def by_taps() -> None:
        np.copyto(out, first)
        for tap in others:
            combine(out, tap, out=out)

    def pool(reduce: Call) -> Array:
        pad()
        reduce()
        return np.multiply(out, 1 / kernel**2, out) if average else out

    yield partial(pool, by_taps)
    yield partial(pool, partial(combine.reduce, windows, axis=(2, 3), out=out))


def _softmax_into(out: Array, x: Array) -> Array:
    np.exp(np.subtract(x, x.max(-1, keepdims=True), out), out)
    out *= 1 / out.sum(-1, keepdims=True)
    return out


def _by_rows(problem: Problem, function: Callable[[Array, Array], object]) -> Iterator[Call]:
    """`function(out, x)` on all rows at once, and on as many at a time as stay in the cache."""
    x, out = problem.inputs[0], problem.out

    def blocked(rows: int) -> Array:
        for top in range(0, len(x), rows):
            function(out[top : top + rows], x[top : top + rows])
        return out

    return (partial(blocked, rows) for rows in {len(x), min(len(x), max(1, (1 << 18) // x[0].nbytes))})


def _layer_norm(problem: Problem) -> Iterator[Call]:
    _, gamma, beta = problem.inputs
    share = np.full_like(gamma, 1 / len(gamma))

    def normalize(out: Array, x: Array) -> None:
        np.subtract(x, (x @ share)[:, None], out)
        out *= (1 / np.sqrt(np.vecdot(out, out) / len(gamma) + problem.parameters["eps"]))[:, None]
        out *= gamma
        out += beta

    return _by_rows(problem, normalize)


def _row_sum(problem: Problem) -> Iterator[Call]:
    (x,), out = problem.inputs, problem.out
    ones = np.ones(x.shape[1], x.dtype)
    yield lambda: np.add.reduce(x, 1, x.dtype, out=out)
    yield lambda: np.matmul(x, ones, out)


def _transpose(problem: Problem) -> Iterator[Call]:
    (x,), out = problem.inputs, problem.out

    def blocked(rows: int) -> Array:
        for top in range(0, len(x), rows):
            out[:, top : top + rows] = x[top : top + rows].T
        return out

    return (partial(blocked, rows) for rows in {len(x), min(len(x), 64)})


def _attention(problem: Problem) -> Iterator[Call]:
    (q, k, v), out = problem.inputs, problem.out
    heads, length, dim = q.shape

    def attend(scores: Array) -> Array:
        for first in range(0, heads, len(scores)):
            some = slice(first, first + len(scores))
            np.matmul(q[some] * dim**-0.5, k[some].transpose(0, 2, 1), scores)
            np.matmul(_softmax_into(scores, scores), v[some], out[some])
        return out

    return (partial(attend, np.empty((together, length, length), q.dtype)) for together in {1, heads})


_OPERATORS: dict[str, Callable[[Problem], Iterator[Call]]] = {
    "matmul": _matmul,
    "batch_matmul": _matmul,
    "qmatmul": _qmatmul,
    "matmul_4bit": _matmul_4bit,
    "dense": _dense,
    "conv2d": _conv2d,
    "conv2d_bn_relu": _conv2d_bn_relu,
    "max_pool2d": _pool2d,
    "avg_pool2d": _pool2d,
    "softmax": lambda problem: _by_rows(problem, _softmax_into),
    "row_sum": _row_sum,
    "transpose": _transpose,
    "layer_norm": _layer_norm,
    "attention": _attention,
}
