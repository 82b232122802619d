"""Lays a routine's temporary buffers out in one block. A buffer takes over the place of one that is no longer read."""

from collections.abc import Sequence
from typing import NamedTuple

from tilewright.kernels.expr.dtypes import DTYPES
from tilewright.kernels.expr.nodes import Buffer
from tilewright.kernels.index.affine import ZERO, Affine, ceil_div, maximum
from tilewright.kernels.lower.ir import Scratch
from tilewright.kernels.target import CACHE_LINE


class ScratchLayout(NamedTuple):
    """In bytes."""

    offsets: dict[Buffer, Affine]
    size: Affine


def lay_out(buffers: Sequence[Scratch]) -> ScratchLayout:
    places: list[list[Scratch]] = []
    sizes: list[Affine] = []
    for scratch in sorted(buffers, key=lambda each: each.first):
        size = ceil_div(scratch.buffer.size * DTYPES[scratch.buffer.dtype].bytes, CACHE_LINE) * CACHE_LINE
        free = [n for n, place in enumerate(places) if place[-1].last < scratch.first]
        if free:
            chosen = min(free, key=lambda n: abs(sizes[n].lo - size.lo))
            places[chosen].append(scratch)
            sizes[chosen] = maximum(sizes[chosen], size)
        else:
            places.append([scratch])
            sizes.append(size)
    offsets, end = {}, ZERO
    for place, size in zip(places, sizes, strict=True):
        offsets.update({scratch.buffer: end for scratch in place})
        end += size
    return ScratchLayout(offsets, end)
