"""The arithmetic of tile sizes: ordered factorisations of an extent, and sizes that need not divide it."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import comb, isqrt, prod
from typing import Any

from tilewright.kernels.index.affine import ceil_div

_LADDER = sorted({step << shift for shift in range(40) for step in (1, 3)})


@lru_cache(maxsize=4096)
def divisors(extent: int) -> tuple[int, ...]:
    small = [d for d in range(1, isqrt(extent) + 1) if extent % d == 0]
    return tuple(sorted({*small, *(extent // d for d in small)}))


@lru_cache(maxsize=4096)
def count_factorisations(extent: int, parts: int) -> int:
    """The number of ordered ways to write `extent` as a product of `parts` positive integers."""
    exponents = []
    for prime in divisors(extent)[1:]:
        exponent = 0
        while extent % prime == 0:
            extent, exponent = extent // prime, exponent + 1
        exponents.append(exponent)
    return prod(comb(exponent + parts - 1, exponent) for exponent in exponents)


def draw_perfect_tile(extent: int, parts: int, innermost_limit: int, pick: Callable[..., Any]) -> list[int]:
    """Picks the factors from the innermost outwards, by `pick(level, options, weights)`.

    Weighting a factor by the ways to finish the tiling makes the outer factors uniform as a whole.
    """
    factors: list[int] = []
    for level in range(parts - 1, 0, -1):
        if level == parts - 1 and innermost_limit != -1:
            factor = pick(level, tuple(d for d in divisors(extent) if d <= innermost_limit), None)
        else:
            factor = pick(
                level, divisors(extent), tuple(count_factorisations(extent // d, level) for d in divisors(extent))
            )
        factors.insert(0, factor)
        extent //= factor
    return [extent, *factors]


def repair_perfect_tile(extent: int, decision: Sequence[int]) -> list[int]:
    """From the innermost outwards, a factor that does not divide what is left becomes all that is left."""
    factors: list[int] = []
    for factor in reversed(decision[1:]):
        factors.insert(0, factor if extent % factor == 0 else extent)
        extent //= factors[0]
    return [extent, *factors]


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
