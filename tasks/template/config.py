"""The `cfg` that a template receives: a whole space of configurations, or one of them."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilewright.kernels.errors import InputError
from tilewright.tasks.template.axes import Axis, AxisLike, new_axis
from tilewright.tasks.template.entities import Entity, OtherOptionEntity, SplitEntity, entity_from_json
from tilewright.tasks.template.knobs import Knob, ListedKnob
from tilewright.tasks.template.policies import (
    Chains,
    Filter,
    annotate_knob,
    count_outputs,
    divisors,
    reorder_knob,
    split_knob,
)


class ConfigSpace:
    """Collects the knobs that a template defines. `cfg[name]` is the knob's first entity.

    An axis is a loop, a tensor's axis, an integer extent, or a handle from `axis` or from a `define_*` call. In an
    entity's `apply(sch, op, ...)`, `op` is the stage: a block, a tensor or a name.
    """

    is_fallback = False

    def __init__(self) -> None:
        self.space_map: dict[str, Knob] = {}
        self.errors: list[str] = []
        self.flop: float = 0
        self.code_hash: str | None = None
        self.cost: float | None = None
        self._entities: dict[str, Entity] = {}

    @staticmethod
    def axis(source: AxisLike) -> Axis:
        """A distinct handle for an integer extent, a loop, an axis of a tensor or another handle."""
        return new_axis(source)

    reduce_axis = axis

    def define_split(
        self,
        name: str,
        axis: AxisLike,
        policy: str = "factors",
        *,
        num_outputs: int | None = None,
        max_factor: int = 2**31,
        no_tail: bool | None = None,
        filter: Filter | None = None,
        candidate: Iterable[Sequence[int]] | None = None,
    ) -> list[Axis]:
        """Offers `num_outputs` tile sizes for `axis`, and returns a handle per new loop.

        `cfg[name].size` lists them outermost first, with -1 for what is left. `policy` is one of:

        - `factors`: divisors of the extent; `power2`: powers of two; `verbose`: both.
        - `candidate`: exactly those listed. Only this serves a symbolic extent, or a handle that `define_*` returned.

        `max_factor` is the largest inner size. With `no_tail`, the default for `factors` only, the product must divide
        the extent. `filter` keeps the entities for which it is true.
        """
        listed = list(candidate) if policy == "candidate" and candidate is not None else None
        outputs = count_outputs(name, num_outputs, listed)
        self._define(
            name, lambda: split_knob(name, new_axis(axis).extent, policy, outputs, max_factor, no_tail, filter, listed)
        )
        return [Axis() for _ in range(outputs)]

    def define_reorder(
        self,
        name: str,
        axes: Sequence[AxisLike],
        policy: str,
        *,
        interval: Sequence[int] | None = None,
        candidate: Chains | None = None,
        spatial: Chains | None = None,
        reduce: Chains | None = None,
    ) -> list[Axis]:
        """Offers orders of `axes`: new position `i` holds `axes[cfg[name].perm[i]]`. Returns a handle per position.

        `policy` is one of:

        - `identity`: the given order; `all`: every order; `candidate`: exactly those listed.
        - `interval_all`: with `interval=(b, e)`, every order of positions `b` to `e - 1`.
        - `interleave`: one order. `spatial` and `reduce` list chains of axes, outermost first, to merge level by level.
        - `interleave_cuda`: the same, with every reduction axis outside the innermost spatial ones.
        """
        self._define(name, lambda: reorder_knob(name, axes, policy, interval, candidate, spatial, reduce))
        return [Axis() for _ in axes]

    def define_annotate(
        self, name: str, axes: Sequence[AxisLike], policy: str, *, num_anchor: int | None = None
    ) -> list[Axis]:
        """Offers ways to unroll, vectorize or bind `axes`, as `cfg[name].anns`. Returns a handle per axis.

        `policy` is one of:

        - `try_unroll`, `try_vec`, `try_unroll_vec`, `unroll` and so on: each axis takes one of the words, where `try`
          means `none`. At most one axis is `vec`.
        - `bind_gpu`, `bind_gpu_virtual`: one entity, which binds the last axes to the GPU's, and fuses the rest.
        - `locate_cache`: each rising list of `num_anchor` positions.
        """
        self._define(name, lambda: annotate_knob(name, len(axes), policy, num_anchor))
        return [Axis() for _ in axes]

    def define_knob(self, name: str, candidate: Iterable[Any]) -> list[Axis]:
        """Offers any values, as `cfg[name].val`."""
        self._define(name, lambda: ListedKnob([OtherOptionEntity(value) for value in candidate]))
        return []

    def _define(self, name: str, make: Callable[[], Knob]) -> None:
        knob = make()
        if not knob:
            raise InputError(f"knob {name!r} has no entities: loosen its filter, limits or policy, or list candidates")
        self._entities[name] = self._pick(name, knob)
        self.space_map[name] = knob

    def _pick(self, name: str, knob: Knob) -> Entity:
        return knob[0]

    def add_flop(self, flop: float) -> None:
        self.flop += flop

    def raise_error(self, message: str) -> None:
        """Marks this configuration invalid. The template carries on, and the result is never built."""
        self.errors.append(message)

    def valid(self) -> bool:
        return not self.errors

    @property
    def length(self) -> int:
        """The exact number of configurations. `len()` gives the same, but Python caps it at `sys.maxsize`."""
        return math.prod(knob.length for knob in self.space_map.values())

    def get(self, index: int) -> "ConfigEntity":
        """Configuration number `index`. The first knob changes fastest."""
        index = left = operator.index(index)
        if not 0 <= index < self.length:
            raise IndexError(f"index {index} is outside a space of {self.length} configurations")
        entities = {}
        for name, knob in self.space_map.items():
            left, position = divmod(left, knob.length)
            entities[name] = knob.entity_at(position)
        return ConfigEntity(index, self.code_hash, entities)

    def __getitem__(self, name: str) -> Any:
        if name not in self._entities:
            raise KeyError(f"no knob is named {name!r}; the knobs are {list(self._entities)}")
        return self._entities[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entities)

    def __len__(self) -> int:
        return self.length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        knobs = "".join(f"\n  {name}: {knob!r}" for name, knob in self.space_map.items())
        return f"{type(self).__name__} of {self.length} configurations{knobs}"


class ConfigEntity(ConfigSpace):
    """One configuration. `define_*` changes nothing, and `cfg[name]` is the chosen entity."""

    def __init__(self, index: int | None, code_hash: str | None, entity_map: Mapping[str, Entity]) -> None:
        super().__init__()
        self.index, self.code_hash, self._entities = index, code_hash, dict(entity_map)

    def _define(self, name: str, make: Callable[[], Knob]) -> None:
        pass

    def get_flatten_feature(self) -> NDArray[np.float32]:
        """The entities as numbers, knob by knob. Every configuration of a space gives the same length."""
        return np.array([slot for entity in self._entities.values() for slot in entity.features()], dtype=np.float32)

    def get_other_option(self) -> dict[str, Any]:
        """The values of the `define_knob` knobs, by name."""
        return {
            name: entity.copy().val for name, entity in self._entities.items() if isinstance(entity, OtherOptionEntity)
        }

    def to_json_dict(self) -> dict[str, Any]:
        rows = [[name, entity.tag, entity.copy().value] for name, entity in self._entities.items()]
        return {"index": self.index, "code_hash": self.code_hash, "entity": rows}

    @staticmethod
    def from_json_dict(data: Mapping[str, Any]) -> "ConfigEntity":
        entities = {name: entity_from_json(tag, value) for name, tag, value in data["entity"]}
        return ConfigEntity(data["index"], data["code_hash"], entities)

    def __repr__(self) -> str:
        values = {name: entity.value for name, entity in self._entities.items()}
        return f"ConfigEntity(index={self.index}, {values})"


class FallbackConfigEntity(ConfigSpace):
    """Every knob starts at its first entity. A template sees `cfg.is_fallback`, and may set better ones.

    `cfg[name] = SplitEntity([-1, 6])` sets any entity, unchecked, so the result need not lie inside the knobs.
    """

    is_fallback = True

    def __setitem__(self, name: str, entity: Entity) -> None:
        self._entities[name] = entity.copy() if isinstance(entity, Entity) else entity

    def fallback_split(self, name: str, constraints: Sequence[int]) -> None:
        """Sets a split knob to the largest sizes that divide its extent, given a limit per output (-1: none)."""
        self[name] = self._largest_sizes(name, constraints)

    def fallback_with_reference_log(self, ref_log: Iterable[tuple[Any, Any]]) -> None:
        """Of `(input, result)` pairs, copies the `input.config` whose tile sizes suit our extents best.

        Its splits are refitted to these extents.
        """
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
