"""Winograd's convolution: an m×m tile of a 3×3 convolution from (m + 2)² products for each channel, not 9 m².

The image is cut into overlapping patches. Patches and filters are transformed, multiplied point by point with a sum
over the channels, which is a batch of matrix products, and transformed back. Channels come last in every new stage,
so that the transforms are plain vector arithmetic whatever the layout of the original.
"""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.kernels.expr.dtypes import is_float
from tilewright.kernels.expr.nodes import Binary, Const, Expr, Index, Read, Reducer, Select, Tensor, Var
from tilewright.kernels.expr.normal import all_of, element, fold, holds, share_equal_nodes, substitute
from tilewright.kernels.expr.walk import free_variables
from tilewright.kernels.index.affine import ZERO, Affine, affine, ceil_div
from tilewright.kernels.schedule.caches import derived_stage, restarted
from tilewright.kernels.schedule.state import Role, Stage, Stages, updated

# For each tile size, the points besides 0 and infinity at which the polynomials are evaluated, each with its negative.
# Points near 1 keep the rounding small.
POINTS = {2: (1.0,), 4: (0.625, 1.5)}
_ERROR_EPSILONS = 128


class Convolution(NamedTuple):
    """`sum(image[..., y + r, x + s, ...] * filters[..., r, s, ...])`, with any layout and any further axes."""

    image: Read
    filters: Read
    pixels: tuple[Var, ...]
    window: tuple[Var, ...]
    batch: tuple[Var, ...]
    channels: tuple[Var, ...]
    features: tuple[Var, ...]


def as_convolution(stage: Stage) -> Convolution | None:
    body, axes = stage.body, stage.all_axes
    if stage.reducer != "sum" or not isinstance(body, Binary) or body.op != "*" or not is_float(body.dtype):
        return None
    if any(axis.extent is None or axis.extent.terms for axis in axes):
        return None
    single = {axis: ZERO for axis in axes if axis.hi == 0}
    left, right = substitute(body.left, single), substitute(body.right, single)
    for image, filters in ((left, right), (right, left)):
        if not (isinstance(image, Read) and isinstance(filters, Read)):
            return None
        indices = [index.value for index in image.indices if isinstance(index, Index)]
        slides = [sorted(index.variables, key=lambda var: var.kind) for index in indices if _slides(index)]
        window, pixels = tuple(tap for tap, _ in slides), tuple(pixel for _, pixel in slides)
        seen, weighed = free_variables(image), free_variables(filters)
        batch = tuple(axis for axis in stage.tensor.axes if axis in seen and axis not in pixels)
        channels = tuple(axis for axis in stage.reduce_axes if axis.hi > 0 and axis not in window)
        features = tuple(axis for axis in stage.tensor.axes if axis.hi > 0 and axis not in seen)
        once = all(sum(var in index.variables for index in indices) == 1 for var in window + pixels)
        complete = len(indices) == len(image.indices) and len({*window, *pixels}) == 4
        if len(slides) == 2 and complete and once and channels and features and weighed.isdisjoint(batch + pixels):
            return Convolution(image, filters, pixels, window, batch, channels, features)
    return None


def winograd(stages: Stages, stage: Stage, conv: Convolution, tile: int) -> tuple[Stages, list[Stage]]:
    """The new state, and the stages that it adds: two copies, two transforms, the product, and the inverse."""
    dtype, patch, added = stage.tensor.dtype, tile + 2, list[Stage]()
    forward, spread, inverse = _matrices(tile)
    counts = [ceil_div(int(pixel.hi) + 1, tile) for pixel in conv.pixels]

    def fresh(*variables: Var) -> list[Var]:
        return [Var(var.name, var.extent) for var in variables]

    def new(names: str, extents: Sequence[int]) -> list[Var]:
        return [Var(name, extent) for name, extent in zip(names, extents, strict=True)]

    def add(name: str, axes: Sequence[Var], body: Expr, reducer: Reducer | None = None, *over: Var) -> Tensor:
        made = derived_stage(stages, f"{stage.name}.{name}", tuple(axes), share_equal_nodes(body), reducer, over)
        added.append(made._replace(role=Role.WINOGRAD, variant=f"{tile} {name}"))
        return made.tensor

    n, c, yx = fresh(*conv.batch), fresh(*conv.channels), new("yx", [count * tile + 2 for count in counts])
    values = _renamed(conv.batch + conv.channels + conv.pixels, n + c + yx) | dict.fromkeys(conv.window, ZERO)
    inside = all_of(*(holds(affine(int(pixel.hi) + 2) - affine(at)) for pixel, at in zip(conv.pixels, yx, strict=True)))
    image = add("image", n + yx + c, fold(Select(inside, substitute(conv.image, values), Const(0.0, dtype), dtype)))

    n, c, ts, uv = fresh(*conv.batch), fresh(*conv.channels), new("ts", counts), new("uv", [patch] * 2)
    top, left = (affine(var) * tile for var in ts)
    grid = [[element(image, *n, top + i, left + j, *c) for j in range(patch)] for i in range(patch)]
    patches = add("patches", uv + n + ts + c, _transformed(forward, grid, uv, _by_parity(patch)))

    c, rs, f = fresh(*conv.channels), fresh(*conv.window), fresh(*conv.features)
    copied = substitute(conv.filters, _renamed(conv.channels + conv.window + conv.features, c + rs + f))
    filters = add("filters", c + rs + f, copied)

    c, f, uv = fresh(*conv.channels), fresh(*conv.features), new("uv", [patch] * 2)
    grid = [[element(filters, *c, affine(r), affine(s), *f) for s in range(3)] for r in range(3)]
    weights = add("weights", uv + c + f, _transformed(spread, grid, uv, _by_parity(3)))

    n, f, ts, uv = fresh(*conv.batch), fresh(*conv.features), new("ts", counts), new("uv", [patch] * 2)
    k = [Var(axis.name, axis.extent, "reduce") for axis in conv.channels]
    term = Binary("*", element(patches, *uv, *n, *ts, *k), element(weights, *uv, *k, *f), dtype)
    products = add("products", uv + n + ts + f, term, "sum", *k)

    n, f, (t, s), (i, j) = fresh(*conv.batch), fresh(*conv.features), new("ts", counts), new("ij", [tile] * 2)
    grid = [[element(products, affine(u), affine(v), *n, t, s, *f) for v in range(patch)] for u in range(patch)]
    pairs = [[0], *([point, point + 1] for point in range(1, patch - 1, 2)), [patch - 1]]
    tiles = add("tiles", [*n, t, i, s, j, *f], _transformed(inverse, grid, [i, j], pairs))

    y, x = map(affine, conv.pixels)
    result = element(tiles, *conv.batch, y // tile, y % tile, x // tile, x % tile, *conv.features)
    return updated(stages, restarted(stage, stage.block, result, None, ()), before=tuple(added)), added


def added_error(stages: Stages) -> float:
    """The bound on what the rewrites in `stages` add to an output's error, as a share of its largest magnitude."""
    products = [stage for stage in stages if stage.reducer and stage.role is Role.WINOGRAD]
    return sum(_ERROR_EPSILONS * float(np.finfo(stage.tensor.dtype).eps) for stage in products)


def _slides(index: Affine) -> bool:
    """Whether it is a spatial axis plus a reduction axis of extent 3."""
    kinds = sorted((var.kind, var.hi) for var, weight in index.terms.items() if isinstance(var, Var) and weight == 1)
    return len(index.terms) == len(kinds) == 2 and kinds[0] == ("reduce", 2) and kinds[1][0] == "spatial"


def _matrices(tile: int) -> tuple[NDArray[np.float64], ...]:
    """For the patches, the filters and the results. Every division is left to that of the filters."""
    points = [0.0, *(sign * point for point in POINTS[tile] for sign in (1, -1))]

    def evaluations(coefficients: int) -> NDArray[np.float64]:
        return np.vstack([np.vander(points, coefficients, increasing=True), np.eye(coefficients)[-1]])

    others = [np.delete(points, place) for place in range(len(points))]
    forward = np.array([[*np.poly(roots)[::-1], 0] for roots in others] + [np.poly(points)[::-1]])
    scales = [*(np.prod(point - roots) for point, roots in zip(points, others, strict=True)), 1]
    return forward, evaluations(3) / np.array(scales)[:, None], evaluations(tile).T


def _transformed(
    matrix: NDArray[np.float64], grid: list[list[Read]], axes: Sequence[Var], groups: list[list[int]]
) -> Expr:
    """Element `axes` of `matrix @ grid @ matrix.T`, as a case for each value of the axes, which are to be unrolled."""

    def product(values: Sequence[Expr], axis: Var) -> Expr:
        *cases, chosen = (_combination(row, values, groups) for row in matrix)
        for number in reversed(range(len(cases))):
            chosen = Select(holds(affine(number) - affine(axis)), cases[number], chosen, chosen.dtype)
        return chosen

    return product([product(column, axes[0]) for column in zip(*grid, strict=True)], axes[1])


def _combination(weights: NDArray[np.float64], values: Sequence[Expr], groups: list[list[int]]) -> Expr:
    """Sums each group first, scaled by its last weight: the rows for a point and its negative then share those sums."""
    parts = []
    for group in groups:
        if used := [place for place in group if weights[place]]:
            scale = float(weights[used[-1]])
            parts.append((scale, _weighted_sum([(float(weights[place]) / scale, values[place]) for place in used])))
    return _weighted_sum(parts)


def _weighted_sum(terms: list[tuple[float, Expr]]) -> Expr:
    def scaled(weight: float, value: Expr) -> Expr:
        return value if weight == 1 else Binary("*", Const(weight, value.dtype), value, value.dtype)

    def add(total: Expr, term: tuple[float, Expr]) -> Expr:
        return Binary("-" if term[0] == -1 else "+", total, term[1] if term[0] == -1 else scaled(*term), total.dtype)

    first, *rest = sorted(terms, key=lambda term: term[0] != 1)
    return reduce(add, rest, scaled(*first))


def _by_parity(count: int) -> list[list[int]]:
    return [list(range(start, count, 2)) for start in (0, 1)]


def _renamed(old: Sequence[Var], new: Sequence[Var]) -> dict[Var, Affine]:
    return dict(zip(old, map(affine, new), strict=True))
