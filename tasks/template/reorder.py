"""The policies of `define_reorder`."""

import math
from collections.abc import Sequence

from tilewright.kernels.errors import InputError
from tilewright.tasks.template.axes import AxisLike, position_of
from tilewright.tasks.template.entities import ReorderEntity
from tilewright.tasks.template.knobs import Knob, ListedKnob, Path, TreeKnob

Chains = Sequence[Sequence[AxisLike]]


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
