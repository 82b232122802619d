"""The policies of `define_split`, `define_reorder` and `define_annotate`."""

import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from functools import lru_cache

from tilewright.kernels.errors import InputError
from tilewright.tasks.template.axes import AxisLike, position_of
from tilewright.tasks.template.entities import AnnotateEntity, ReorderEntity, SplitEntity
from tilewright.tasks.template.knobs import Knob, ListedKnob, Path, TreeKnob

Filter = Callable[[SplitEntity], object]
Chains = Sequence[Sequence[AxisLike]]
_POLICY_WORDS = {"none": "none", "try": "none", "unroll": "unroll", "vec": "vec"}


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


def reorder_knob(
    name: str,
    axes: Sequence[AxisLike],
    policy: str,
    interval: Sequence[int] | None,
    candidate: Chains | None,
    spatial: Chains | None,
    reduce: Chains | None,
) -> Knob:
    def positions(chains: Chains | None) -> list[list[int]]:
        return [[position_of(name, axis, axes) for axis in chain] for chain in chains or ()]

    match policy:
        case "identity":
            return ListedKnob([ReorderEntity(range(len(axes)))])
        case "all":
            return PermutationKnob(range(len(axes)), range(len(axes)))
        case "interval_all":
            if interval is None or len(interval) != 2 or not 0 <= interval[0] <= interval[1] <= len(axes):
                raise InputError(f"knob {name!r}: give interval=(begin, end) within 0..{len(axes)}, not {interval}")
            return PermutationKnob(range(len(axes)), range(*interval))
        case "candidate":
            return ListedKnob([ReorderEntity(order) for order in positions(candidate)])
        case "interleave" | "interleave_cuda":
            if spatial is None and reduce is None:
                raise InputError(f"knob {name!r}: policy {policy} needs spatial= and reduce=, lists of chains of axes")
            return ListedKnob([ReorderEntity(_interleave(positions(spatial), positions(reduce), policy))])
    raise RuntimeError(
        f"knob {name!r}: unknown reorder policy {policy!r}; use identity, all, interval_all, candidate, interleave or "
        "interleave_cuda"
    )


class PermutationKnob(TreeKnob):
    """Every order of the positions in `slots`, lexicographically; the other positions stay."""

    kind = ReorderEntity

    def branches(self, path: Path) -> Sequence[tuple[int, int]]:
        left = [position for position in self._slots if position not in path]
        leaves = math.factorial(len(left) - 1)
        return [(position, leaves) for position in left]


def _interleave(spatial: list[list[int]], reduce: list[list[int]], policy: str) -> list[int]:
    outer = _merge([chain[:-1] for chain in spatial])
    innermost = [chain[-1:] for chain in spatial]
    if policy == "interleave":
        return outer + _merge(innermost + reduce)
    return outer + _merge(reduce) + _merge(innermost)


def _merge(chains: list[list[int]]) -> list[int]:
    """Keeps taking the front of the chain with most axes left, the earliest on ties."""
    longest = max(map(len, chains), default=0)
    return [chain[-left] for left in range(longest, 0, -1) for chain in chains if len(chain) >= left]


def annotate_knob(name: str, axes: int, policy: str, num_anchor: int | None) -> Knob:
    if policy in ("bind_gpu", "bind_gpu_virtual"):
        return ListedKnob([AnnotateEntity(_gpu_words(name, axes, policy))])
    if policy == "locate_cache":
        if num_anchor is None or num_anchor < 0:
            raise InputError(f"knob {name!r}: policy locate_cache needs num_anchor, the number of places to choose")
        return AnchorKnob(axes, num_anchor)
    words = str(policy).split("_")
    if not set(words) <= _POLICY_WORDS.keys():
        raise RuntimeError(
            f"knob {name!r}: unknown annotate policy {policy!r}; join try, none, unroll and vec with _, or use "
            "bind_gpu, bind_gpu_virtual or locate_cache"
        )
    return WordKnob(axes, [_POLICY_WORDS[word] for word in words])


class WordKnob(TreeKnob):
    """One of `words` for each axis, with `vec` at most once."""

    kind = AnnotateEntity

    def __init__(self, axes: int, words: list[str]) -> None:
        super().__init__(["none"] * axes, range(axes))
        self._words = words

    def branches(self, path: Path) -> Sequence[tuple[str, int]]:
        later = len(self._slots) - len(path) - 1
        vec = self._words.count("vec")
        plain = len(self._words) - vec
        without_vec = plain**later
        if "vec" in path:
            return [(word, without_vec) for word in self._words if word != "vec"]
        with_vec = later * vec * plain ** max(later - 1, 0)
        return [(word, without_vec + (0 if word == "vec" else with_vec)) for word in self._words]


class AnchorKnob(TreeKnob):
    """Every rising list of `anchors` axis positions."""

    kind = AnnotateEntity
    ordered = True

    def __init__(self, axes: int, anchors: int) -> None:
        super().__init__([0] * anchors, range(anchors))
        self._axes = axes

    def branches(self, path: Path) -> Sequence[tuple[int, int]]:
        later = len(self._slots) - len(path) - 1
        first = path[-1] + 1 if path else 0
        return [(position, math.comb(self._axes - 1 - position, later)) for position in range(first, self._axes)]


def _gpu_words(name: str, axes: int, policy: str) -> list[str]:
    levels = ["blockIdx.{}", "threadIdx.{}"] if policy == "bind_gpu" else ["blockIdx.{}", "vthread", "threadIdx.{}"]
    rank = min(axes // len(levels), 3)
    if rank == 0:
        raise RuntimeError(f"knob {name!r}: policy {policy} needs at least {len(levels)} axes, not {axes}")
    tail = [level.format(dimension) for level in levels for dimension in "zyx"[-rank:]]
    return ["fuse"] * (axes - len(tail)) + tail
