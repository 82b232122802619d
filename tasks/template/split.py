"""The policies of `define_split`."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache

from tilewright.kernels.errors import InputError
from tilewright.tasks.template.entities import SplitEntity
from tilewright.tasks.template.knobs import Knob, ListedKnob, Path, TreeKnob

Filter = Callable[[SplitEntity], object]


def count_outputs(name: str, num_outputs: int | None, candidate: Sequence[Sequence[int]] | None) -> int:
    """The number of loops that a split makes, which listed candidates imply."""
    widths = {len(size) for size in candidate or ()}
    if num_outputs is not None:
        widths.add(operator.index(num_outputs))
    if not widths:
        raise InputError(f"knob {name!r}: give num_outputs, the number of loops to split into, or some candidates")
    if len(widths) > 1:
        raise InputError(f"knob {name!r}: num_outputs and the candidates' lengths must agree, not be {sorted(widths)}")
    if min(widths) < 1:
        raise InputError(f"knob {name!r}: num_outputs must be at least 1, not {min(widths)}")
    return widths.pop()


def split_knob(
    name: str,
    extent: int | None,
    policy: str,
    outputs: int,
    max_factor: int,
    no_tail: bool | None,
    accept: Filter | None,
    candidate: Sequence[Sequence[int]] | None,
) -> Knob:
    if policy == "candidate":
        entities = [SplitEntity(size) for size in candidate or ()]
        return ListedKnob([entity for entity in entities if accept is None or accept(entity.copy())], extent)
    if policy not in ("factors", "power2", "verbose"):
        raise RuntimeError(f"knob {name!r}: unknown split policy {policy!r}; use factors, power2, verbose or candidate")
    if extent is None:
        raise InputError(
            f"knob {name!r}: the extent of the axis is unknown; pass a constant extent, or list the sizes with "
            'policy="candidate"'
        )
    pool = set() if policy == "power2" else set(divisors(extent))
    if policy != "factors":
        pool.update(1 << bit for bit in range(extent.bit_length()))
    exact = policy == "factors" if no_tail is None else bool(no_tail)
    sizes = tuple(sorted(size for size in pool if size <= max_factor))
    if accept is None:
        return SplitKnob(extent, outputs, sizes, exact)
    return FilteredSplitKnob(extent, outputs, sizes, exact, accept)


class SplitKnob(TreeKnob):
    """Every way to take inner sizes from `pool`, innermost first, whose product fits (`exact`: divides) the extent."""

    kind = SplitEntity
    ordered = True
    extent: int

    def __init__(self, extent: int, outputs: int, pool: tuple[int, ...], exact: bool) -> None:
        super().__init__([-1] * outputs, range(outputs - 1, 0, -1))
        self.extent, self._pool, self._exact = extent, pool, exact

    def branches(self, path: Path) -> Sequence[tuple[int, int]]:
        return _branches(self.extent // math.prod(path), len(self._slots) - len(path), self._pool, self._exact)


class FilteredSplitKnob(SplitKnob):
    """A filter is arbitrary code, so it must be shown every entity once."""

    def __init__(self, extent: int, outputs: int, pool: tuple[int, ...], exact: bool, accept: Filter) -> None:
        super().__init__(extent, outputs, pool, exact)
        paths: list[Path] = [()]
        for _ in self._slots:
            paths = [(*path, size) for path in paths for size, _ in SplitKnob.branches(self, path)]
        kept = [path for path in paths if accept(SplitEntity([-1, *reversed(path)]))]
        self._leaves = Counter(path[:depth] for path, depth in itertools.product(kept, range(outputs)))

    @property
    def length(self) -> int:
        return self._leaves[()]

    def branches(self, path: Path) -> Sequence[tuple[int, int]]:
        return [(size, self._leaves[(*path, size)]) for size, _ in super().branches(path)]


@lru_cache(maxsize=1 << 14)
def _branches(room: int, levels: int, pool: tuple[int, ...], exact: bool) -> tuple[tuple[int, int], ...]:
    """The sizes that fit in `room`, each with the number of ways to fill the other levels after it."""

    def ways(left: int) -> int:
        return 1 if levels == 1 else sum(leaves for _, leaves in _branches(left, levels - 1, pool, exact))

    return tuple((size, ways(room // size)) for size in pool if size <= room and not (exact and room % size))


@lru_cache(maxsize=256)
def divisors(number: int) -> tuple[int, ...]:
    """Ascending. They are built from the prime factors, which is quick for huge powers too."""
    found, prime = {1}, 2
    while number > 1:
        if prime * prime > number:
            prime = number
        if number % prime:
            prime += 1
        else:
            number //= prime
            found |= {divisor * prime for divisor in found}
    return tuple(sorted(found))
