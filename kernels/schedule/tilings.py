"""The arithmetic of perfect tilings: ordered factorisations of an extent."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from math import comb, isqrt, prod
from typing import Any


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
