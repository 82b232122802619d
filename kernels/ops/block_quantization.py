"""Weights of a few bits each, with a scale for each block of a row, as language models are shipped."""

from typing import Any

from tilewright.kernels.errors import DefinitionError
from tilewright.kernels.expr import functions as f
from tilewright.kernels.expr.define import compute, reduce_axis
from tilewright.kernels.expr.dtypes import is_float
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.terms import Term, as_term

_LARGEST_LEVEL = 127
_LEAST_STEP = 2.0**-126  # whose reciprocal is finite


def field(packed: Tensor, row: tuple[Any, ...], place: Any, bits: int) -> Term:
    """The row's `place`-th number of `bits` bits, as int32. The first of a byte is in its lowest bits."""
    count = 8 // bits
    byte = packed[(*row, place // count)].astype("int32")
    return byte if count == 1 else (byte >> as_term(place % count * bits).astype("int32")) & (1 << bits) - 1


def unpack(packed: Tensor, count: Any, bits: int) -> Tensor:
    """The first `count` numbers of each row, as uint8."""
    shape = (*packed.shape[:-1], count)
    return compute(shape, lambda *at: field(packed, at[:-1], at[-1], bits).astype("uint8"), "unpacked")


def take_rows(table: Tensor, rows: Tensor, scales: Tensor, zeros: Tensor | None, bits: int, block: int) -> Tensor:
    """The weights in some `rows` of a packed table. `zeros` are packed too, and a negative row counts from the end."""

    def element(*at: Term) -> Term:
        pick, k = rows[at[: rows.ndim]].astype("int64"), at[-1]
        row = (f.where(pick < 0, pick + table.shape[0], pick), *at[rows.ndim : -1])
        zero = field(zeros, row, k // block, bits) if zeros else 1 << bits - 1
        return (field(table, row, k, bits) - zero).astype("float32") * scales[(*row, k // block)].astype("float32")

    return compute((*rows.shape, *table.shape[1:-1], table.shape[-1] * (8 // bits)), element, "rows")


def quantize_blocks(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """`x[..., k]` as int8 `[..., k / block, block]`, and the blocks' scales: the largest magnitude over 127."""
    shape, t = (*x.shape[:-1], x.shape[-1] // block), reduce_axis(block, "t")
    largest = compute(shape, lambda *at: f.max(abs(x[(*at[:-1], at[-1] * block + t)]), t), "largest")
    scales = compute(shape, lambda *at: largest[at] / _LARGEST_LEVEL, "steps")

    def level(*at: Term) -> Term:
        *row, b, place = at
        ratio = x[(*row, b * block + place)] * (1 / f.maximum(scales[(*row, b)], _LEAST_STEP))
        # Where the input is not finite, neither is the scale, which carries that on.
        return f.round(f.where(ratio == ratio, ratio, 0)).astype("int32").astype("int8")

    return compute((*shape, block), level, "levels"), scales


def block_matmul(
    x: Tensor,
    weights: Tensor,
    scales: Tensor,
    zeros: Tensor | None = None,
    bits: int = 4,
    activations: str = "float32",
    name: str = "matmul",
) -> Tensor:
    """`x[..., k] @ w.T`, where `w = (q - zeros[n, blocks]) * scales[n, blocks]` and `weights[n, blocks, :]` packs `q`.

    Without `zeros`, the middle level stands for zero. With int8 `activations`, each block of `x` is rounded first.
    """
    n, blocks, width = weights.shape
    block = width * 8 // bits
    if x.shape[-1] != blocks * block or scales.extents != weights.extents[:2]:
        raise DefinitionError(
            f"{name} of {x!r} needs weights and scales that cover its rows, not {weights!r} and {scales!r}"
        )
    b, t = reduce_axis(blocks, "b"), reduce_axis(block, "t")

    def level(j: Term) -> Term:
        whole = field(weights, (j, b), t, bits)
        if zeros and is_float(zeros.dtype):
            return whole.astype("float32") - zeros[j, b].astype("float32")
        return whole - (zeros[j, b].astype("int32") if zeros else 1 << bits - 1)

    if activations == "int8":
        levels, steps = quantize_blocks(x, block)

        def element(*at: Term) -> Term:
            exact = f.sum(levels[(*at[:-1], b, t)].astype("int32") * level(at[-1]), t)
            return f.sum(exact.astype("float32") * (steps[(*at[:-1], b)] * scales[at[-1], b].astype("float32")), b)

    else:

        def element(*at: Term) -> Term:
            weight = level(at[-1]).astype("float32") * scales[at[-1], b].astype("float32")
            return f.sum(x[(*at[:-1], b * block + t)] * weight, [b, t])

    return compute((*x.shape[:-1], n), (lambda i, j: element(i, j)) if x.ndim == 2 else element, name)
