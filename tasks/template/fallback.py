"""The configuration that a template runs with when nothing has been tuned."""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from typing import Any

from tilewright.kernels.errors import InputError
from tilewright.tasks.template.config import ConfigSpace
from tilewright.tasks.template.entities import Entity, SplitEntity
from tilewright.tasks.template.split import divisors


class FallbackConfigEntity(ConfigSpace):
    """Every knob starts at its first entity. A template sees `cfg.is_fallback`, and may set better ones."""

    is_fallback = True

    def __setitem__(self, name: str, entity: Entity) -> None:
        self._entities[name] = entity.copy() if isinstance(entity, Entity) else entity

    def fallback_split(self, name: str, constraints: Sequence[int]) -> None:
        """Sets a split knob to the largest sizes that divide its extent, given a limit per output (-1: none)."""
        self[name] = self._largest_sizes(name, constraints)

    def fallback_with_reference_log(self, ref_log: Iterable[tuple[Any, Any]]) -> None:
        """Copies the logged configuration whose tile sizes suit our extents best, refitting its splits."""
        extents = {name: knob.extent for name, knob in self.space_map.items() if knob.extent is not None}
        configs = [entry.config for entry, _ in ref_log if self._has_our_knobs(entry.config)]
        if not extents or not configs:
            return
        best = max(configs, key=lambda config: sum(_shared(extents[name], config[name].size) for name in extents))
        self._entities |= {
            name: self._largest_sizes(name, [-1, *best[name].size[1:]]) if name in extents else best[name].copy()
            for name in self.space_map
        }

    def _has_our_knobs(self, config: ConfigSpace) -> bool:
        names = set(iter(config))
        ours = {name: knob[0] for name, knob in self.space_map.items()}
        return all(
            name in names and type(config[name]) is type(entity) and config[name].width == entity.width
            for name, entity in ours.items()
        )

    def _largest_sizes(self, name: str, limits: Sequence[int]) -> SplitEntity:
        knob = self.space_map.get(name)
        if knob is None or knob.extent is None:
            raise InputError(f"knob {name!r} is not a split of a known extent: call define_split on one first")
        if len(limits) != knob[0].width:
            raise InputError(f"knob {name!r} has {knob[0].width} outputs, so give as many limits, not {len(limits)}")
        left, sizes = knob.extent, []
        for limit in reversed(limits):
            size = max((divisor for divisor in divisors(left) if limit == -1 or divisor <= limit), default=None)
            if size is None:
                raise RuntimeError(f"knob {name!r}: no size is within the limit {limit}; give 1 or more, or -1")
            sizes.append(size)
            left //= size
        if left > 1:
            raise RuntimeError(
                f"knob {name!r}: the limits {list(limits)} cannot cover {knob.extent}; make the first of them -1"
            )
        return SplitEntity(reversed(sizes))


def _shared(extent: int, sizes: Sequence[int]) -> Fraction:
    """The share of the extent's divisors that also divide the product of `sizes`."""
    product = math.prod(size for size in sizes if size != -1)
    return Fraction(sum(product % divisor == 0 for divisor in divisors(extent)), len(divisors(extent)))
