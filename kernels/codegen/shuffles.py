"""Rearrangements of elements between registers."""

from collections.abc import Sequence

from tilewright.kernels.codegen.builder import Value
from tilewright.kernels.expr.dtypes import DTYPES

_CHEAP_SHUFFLE_BYTES = 16  # x86 moves elements fastest within each 128 bits


def concatenated(parts: Sequence[Value]) -> Value:
    """Parts of one width, and of more than one lane, joined end to end. The result may have lanes to spare."""
    while len(parts) > 1:
        padded = [*parts, parts[-1]]
        parts = [padded[n].shuffle(range(2 * parts[0].lanes), padded[n + 1]) for n in range(0, len(parts), 2)]
    return parts[0]


def transposed_blocks(vectors: Sequence[Value]) -> list[Value]:
    """Seen as the rows of a matrix, `vectors` hold square blocks side by side; this transposes each block.

    Their number is a power of two. For `n` of them, lane `g * n + c` of row `r` becomes lane `g * n + r` of row `c`.
    """
    rows, lanes = list(vectors), vectors[0].lanes
    small = min(len(rows), max(2, _CHEAP_SHUFFLE_BYTES // DTYPES[rows[0].dtype].bytes))
    half = small // 2
    zips = [[j - j % small + start + j % small // 2 + j % 2 * lanes for j in range(lanes)] for start in (0, half)]
    for _ in range(small.bit_length() - 1):
        rows = [
            rows[group + n].shuffle(picks, rows[group + n + half])
            for group in range(0, len(rows), small)
            for n in range(half)
            for picks in zips
        ]
    distance = small
    while distance < len(rows):  # then whole small blocks trade places
        low = [j - distance + lanes if j & distance else j for j in range(lanes)]
        high = [j + lanes if j & distance else j + distance for j in range(lanes)]
        rows = [
            rows[n & ~distance].shuffle(high if n & distance else low, rows[n | distance]) for n in range(len(rows))
        ]
        distance *= 2
    return rows
