"""A knob is a sequence of entities that makes each on demand, so its size costs no memory."""

import json
import operator
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Protocol, overload

from tilewright.kernels.schedule.choice import nearest
from tilewright.tasks.template.entities import Entity, is_number

Path = tuple[Any, ...]


class Choose(Protocol):
    """Puts one named decision to the search, as `Schedule.choose` does."""

    def __call__(self, name: str, options: Sequence[Any], /, *, default: Any, ordered: bool) -> Any: ...


class Knob(Sequence[Entity]):
    """The entities that one `define_*` call offers. Each look-up gives a new object, which the caller may keep."""

    extent: int | None = None  # of the axis that a split knob divides, where it is known

    @property
    @abstractmethod
    def length(self) -> int:
        """The number of entities. Unlike `len()`, it is not capped."""

    @abstractmethod
    def entity_at(self, index: int) -> Entity: ...

    @abstractmethod
    def decide(self, name: str, choose: Choose, default: Entity | None) -> Entity:
        """Picks an entity through named decisions, which default to the values in `default`."""

    def __len__(self) -> int:
        return self.length

    def __bool__(self) -> bool:
        return self.length > 0

    def __iter__(self) -> Iterator[Entity]:
        return map(self.entity_at, range(self.length))

    @overload
    def __getitem__(self, index: int) -> Entity: ...
    @overload
    def __getitem__(self, index: slice) -> list[Entity]: ...
    def __getitem__(self, index: int | slice) -> Entity | list[Entity]:
        if isinstance(index, slice):
            return [self.entity_at(position) for position in range(self.length)[index]]
        if not -self.length <= index < self.length:
            raise IndexError(f"entity {index} is outside a knob of {self.length}")
        return self.entity_at(operator.index(index) % self.length)

    def __repr__(self) -> str:
        return f"<{self.length} entities from {self[0]!r}>" if self else "<no entities>"


class ListedKnob(Knob):
    """Entities that were given one by one. The search makes one decision, under the knob's own name."""

    def __init__(self, entities: Sequence[Entity], extent: int | None = None) -> None:
        self._entities, self.extent = entities, extent

    @property
    def length(self) -> int:
        return len(self._entities)

    def entity_at(self, index: int) -> Entity:
        return self._entities[index].copy()

    def decide(self, name: str, choose: Choose, default: Entity | None) -> Entity:
        positions: dict[Any, int] = {}
        for position, entity in enumerate(self._entities):
            positions.setdefault(as_option(entity.stored_value, f"#{position}"), position)
        ordered = all(is_number(option) and not isinstance(option, bool) for option in positions)
        options = sorted(positions) if ordered else list(positions)
        matching = (option for option, position in positions.items() if self._entities[position].acts_like(default))
        preferred = next(matching, next(iter(positions)))
        return self.entity_at(positions[choose(name, options, default=preferred, ordered=ordered)])


def as_option(value: object, otherwise: str) -> object:
    """A JSON scalar that stands for `value` in every process. `otherwise` serves where JSON cannot."""
    if value is None or isinstance(value, str | int | float):
        return value
    try:
        return json.dumps(value, sort_keys=True, separators=(",", ":"))
    except TypeError:
        return otherwise


class TreeKnob(Knob):
    """Entities that are the leaves of a tree, whose levels fill in `slots` of the list `base` one after another.

    Counting leaves gives indexing without enumeration. Each level is also a decision of its own, `name[slot]`, so
    the search can step one tile size or one annotation at a time.
    """

    kind: type[Entity]
    ordered = False  # whether a level's options are numbers with meaningful neighbours

    def __init__(self, base: Sequence[Any], slots: Sequence[int]) -> None:
        self._base, self._slots = base, slots

    @abstractmethod
    def branches(self, path: Path) -> Sequence[tuple[Any, int]]:
        """The values that the next slot can take after `path`, in order, each with the number of leaves below it."""

    @cached_property
    def length(self) -> int:
        return sum(leaves for _, leaves in self.branches(())) if self._slots else 1

    def leaf(self, path: Path) -> Entity:
        values = list(self._base)
        for slot, value in zip(self._slots, path, strict=True):
            values[slot] = value
        return self.kind(values)

    def entity_at(self, index: int) -> Entity:
        path: Path = ()
        for _ in self._slots:
            for value, leaves in self.branches(path):
                if index < leaves:
                    path += (value,)
                    break
                index -= leaves
        return self.leaf(path)

    def decide(self, name: str, choose: Choose, default: Entity | None) -> Entity:
        wanted = default.value if isinstance(default, self.kind) and default.width == len(self._base) else None
        path: Path = ()
        for slot in self._slots:
            options = list(dict.fromkeys(value for value, leaves in self.branches(path) if leaves))
            preferred = wanted[slot] if wanted else options[0]
            if preferred not in options:
                preferred = nearest(tuple(options), preferred) if self.ordered and is_number(preferred) else options[0]
            path += (choose(f"{name}[{slot}]", options, default=preferred, ordered=self.ordered),)
        return self.leaf(path)
