"""The sizes that rules offer for tiles and blocks."""

from tilewright.kernels.index.affine import ceil_div

_LADDER = sorted({step << shift for shift in range(40) for step in (1, 3)})


def ladder(limit: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, ... up to `limit`."""
    return [size for size in _LADDER if size <= max(1, limit)]


def even_blocks(extent: int, least: int = 1, multiple: int = 1) -> list[int]:
    """Sizes that cut `extent` into nearly equal blocks, from `least` up to the whole, ascending."""
    units = ceil_div(extent, multiple)
    sizes = {min(extent, ceil_div(units, count) * multiple) for count in (*ladder(units), units)}
    return sorted(size for size in sizes if size >= min(least, extent))


def largest_within(sizes: list[int], limit: float) -> int:
    return max((size for size in sizes if size <= limit), default=sizes[0])
