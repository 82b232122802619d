"""Winograd's 3×3 convolution, which makes an m×m tile of outputs from (m + 2)² products instead of 9 m².

The image is cut into overlapping patches, each transformed along its rows and its columns. One batched matrix product
with the transformed weights then sums over the channels, and two more transforms give the tiles. Each step is an
ordinary small matrix product, tuned like any other.
"""

from collections.abc import Callable, Sequence
from math import prod

import numpy as np

from tilewright.kernels.expr import functions as f
from tilewright.kernels.expr.define import reduce_axis
from tilewright.kernels.expr.terms import Term
from tilewright.kernels.onnx.operators.linear import product
from tilewright.kernels.onnx.operators.movement import padded, sliced
from tilewright.kernels.onnx.values import Index, Reader, Shape, Value, constant, reshape, transpose
from tilewright.kernels.runtime.arrays import Array

# Tile size: the points at which the polynomials are evaluated, besides infinity. Points near 1 keep rounding small.
_POINTS = {2: (0, 1, -1), 4: (0, 0.625, -0.625, 1.5, -1.5)}

# In multiply-adds. They are the same for every machine, so that a model has the same workloads everywhere.
_COST_OF_A_WEIGHT = 10  # it comes from main memory, and the transform makes more of them
_COST_OF_A_TRANSFORMED_VALUE = 30
_WORTHWHILE = 0.85  # of the direct convolution's cost


def best_tile(shape: Shape, channels: int) -> int | None:
    """The tile size for a result of `shape`, or None where the direct convolution is expected to be as quick."""
    batch, filters, *image = shape

    def cost(tile: int) -> int:
        tiles = batch * prod(-(-extent // tile) for extent in image)
        transforms = tiles * (channels + filters) * _COST_OF_A_TRANSFORMED_VALUE
        return (tile + 2) ** 2 * (channels * filters * (tiles + _COST_OF_A_WEIGHT) + transforms)

    tile = min(_POINTS, key=cost)
    direct = 9 * channels * filters * (batch * prod(image) + _COST_OF_A_WEIGHT)
    return tile if cost(tile) < _WORTHWHILE * direct else None


def winograd(x: Value, weights: Array, before: Sequence[int], shape: Shape, tile: int) -> Value:
    """The convolution of `x`, which has `before` zeros above and to the left, whose result has `shape`."""
    (batch, filters, height, width), channels, patch = shape, x.shape[1], tile + 2
    down, across = -(-height // tile), -(-width // tile)
    of_outputs, of_weights = _evaluations(tile, tile), _evaluations(tile, 3)
    forward, back = constant(np.linalg.inv(_evaluations(tile, patch)).T, x.dtype), constant(of_outputs.T, x.dtype)
    spread = np.kron(of_weights, of_weights) @ weights.transpose(2, 3, 1, 0).reshape(9, -1)
    sides = zip(before, (down, across), x.shape[2:], strict=True)
    margins = [(margin, tiles * tile + 2 - margin - extent) for margin, tiles, extent in sides]
    image = padded(x, [(0, 0), (0, 0), *margins], constant(0, x.dtype))

    # u and v count through a patch, i and j through a tile, and t and s through the tiles, down and across.
    rows = _transform(
        forward,
        image,
        (batch, down, patch, image.shape[3], channels),
        lambda k, n, t, u, column, c: (u, (n, c, t * tile + k, column)),
    )
    patches = _transform(
        forward,
        rows,
        (patch, patch, batch, down, across, channels),
        lambda k, u, v, n, t, s, c: (v, (n, t, u, s * tile + k, c)),
    )
    products = product(
        reshape(patches, (patch**2, batch * down * across, channels)),
        constant(spread.reshape(patch**2, channels, filters), x.dtype),
    )
    columns = _transform(
        back,
        reshape(products, (patch, patch, batch, down, across, filters)),
        (batch, down, patch, across, tile, filters),
        lambda k, n, t, u, s, j, c: (j, (u, k, n, t, s, c)),
    )
    tiles = _transform(
        back,
        reshape(columns, (batch * down, patch, across * tile * filters)),
        (batch * down, tile, across * tile * filters),
        lambda k, t, i, rest: (i, (t, k, rest)),
    )
    result = transpose(reshape(tiles, (batch, down * tile, across * tile, filters)), (0, 3, 1, 2))
    return sliced(sliced(result, 2, range(height)), 3, range(width))


def _evaluations(tile: int, coefficients: int) -> Array:
    """The matrix that takes a polynomial's coefficients to its values at the points, and last at infinity."""
    return np.vstack([np.vander(_POINTS[tile], coefficients, increasing=True), np.eye(coefficients)[-1]])


def _transform(matrix: Value, x: Value, shape: Shape, reads: Callable[..., tuple[Term, Index]]) -> Value:
    """`reads(k, *index)` gives the row of `matrix`, and the element of `x` that its column `k` multiplies."""

    def element(read: Reader, index: Index) -> Term:
        k = reduce_axis(matrix.shape[1])
        row, source = reads(k, *index)
        return f.sum(read(matrix, (row, k)) * read(x, source), k)

    return Value("anchor", "winograd", shape, x.dtype, (x, matrix), element)
