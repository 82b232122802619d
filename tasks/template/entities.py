"""The values that knobs take, and what each does to a schedule."""

from __future__ import annotations

import json
import math
import operator
import zlib
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from tilewright.kernels.errors import InputError
from tilewright.tasks.template.axes import as_block, as_loop, new_axis

if TYPE_CHECKING:
    from tilewright.kernels.schedule.schedule import Schedule

_THREADS = (*(f"{level}.{dimension}" for level in ("blockIdx", "threadIdx") for dimension in "xyz"), "vthread")
_WORDS = ("none", "vec", "unroll", *_THREADS, "fuse")  # in the order of their one-hot features


class InstantiationError(ValueError):
    """A configuration cannot be turned into a schedule. Tuning records it as error 1, and builds nothing."""


class Entity:
    """Entities of one kind are equal when their values are. An entity shares no list with whoever made it."""

    tag: ClassVar[str]  # names the kind in JSON
    attribute: ClassVar[str]  # under which templates read the value, and fallbacks may set it

    def __init__(self, value: Any) -> None:
        setattr(self, self.attribute, _detached(value))

    @property
    def value(self) -> Any:
        return getattr(self, self.attribute)

    @property
    def stored_value(self) -> Any:
        """The same for all entities that act alike."""
        return self.value

    def copy(self) -> Self:
        return type(self)(self.value)

    @property
    def width(self) -> int:
        return len(self.value)

    def features(self) -> list[float]:
        return list(self.value)

    def acts_like(self, other: object) -> bool:
        return isinstance(other, type(self)) and bool(self.stored_value == other.stored_value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Entity) and self.tag == other.tag and bool(self.value == other.value)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.value!r})"


class SplitEntity(Entity):
    """`size` lists tile sizes, outermost first. The first, often -1, stands for whatever the others leave."""

    tag, attribute = "sp", "size"
    size: list[int]

    def __init__(self, size: Iterable[int]) -> None:
        super().__init__([operator.index(each) for each in size])

    @property
    def stored_value(self) -> list[int]:
        return [-1, *self.size[1:]]

    def apply(self, sch: Schedule, op: Any, axis: Any) -> list[Any]:
        """Splits a loop of the stage `op`, and returns the new loops, outermost first."""
        if min(self.size[1:], default=1) < 1:
            raise InstantiationError(f"cannot split by {self.size}: only the first size may be below 1")
        loops = [as_loop(sch, op, axis)]
        for level in range(1, len(self.size)):
            loops[-1:] = sch.split(loops[-1], [None, math.prod(self.size[level:])])
        return loops


class ReorderEntity(Entity):
    """New position `i` holds the axis that stood at `perm[i]`."""

    tag, attribute = "re", "perm"
    perm: list[int]

    def __init__(self, perm: Iterable[int]) -> None:
        super().__init__([operator.index(each) for each in perm])

    def apply(self, sch: Schedule, op: Any, axes: Sequence[Any]) -> list[Any]:
        """Reorders loops of the stage `op`, and returns them in their new order."""
        order = [as_loop(sch, op, axes[position]) for position in self.perm if position < len(axes)]
        if len(order) > 1:
            sch.reorder(*order)
        return order


class AnnotateEntity(Entity):
    """`anns` has one word per axis or, under the policy `locate_cache`, one axis position per anchor."""

    tag, attribute = "an", "anns"
    anns: list[Any]

    def __init__(self, anns: Iterable[str | int]) -> None:
        super().__init__(list(anns))

    def features(self) -> list[float]:
        slots = [[float(ann == word) for word in _WORDS] if isinstance(ann, str) else [ann] for ann in self.anns]
        return [slot for group in slots for slot in group]

    def apply(
        self,
        sch: Schedule,
        op: Any,
        axes: Sequence[Any],
        axis_lens: Sequence[int] | None = None,
        max_unroll: int | None = None,
        vec_size: Sequence[int] | None = None,
        cfg: Any = None,
        source: Sequence[Sequence[Any]] | None = None,
    ) -> list[Any]:
        """Annotates loops of the stage `op` from left to right, and returns them, with fused loops in place.

        A length above `max_unroll` or outside `vec_size` is reported to `cfg`, or raised if there is none. With
        `source`, it instead computes the stages in `source[i]` at the loop that anchor `i` chose.
        """
        loops = [as_loop(sch, op, axis) for axis in axes]
        if source is not None:
            for stages, anchor in zip(source, self.anns, strict=False):
                for stage in stages:
                    sch.compute_at(as_block(sch, stage), loops[anchor])
            return loops
        self._check_words(len(loops))
        for position, word in enumerate(self.anns):
            loop = loops[position]
            length = new_axis(loop).extent if axis_lens is None or position >= len(axis_lens) else axis_lens[position]
            if word == "unroll":
                if max_unroll is not None and (length is None or length > max_unroll):
                    _refuse(cfg, f"cannot unroll {length} iterations: max_unroll is {max_unroll}")
                sch.unroll(loop)
            elif word == "vec":
                if vec_size is not None and length not in vec_size:
                    _refuse(cfg, f"cannot vectorize {length} iterations: vec_size is {list(vec_size)}")
                sch.vectorize(loop)
            elif word == "fuse":
                loops[position + 1] = sch.fuse(loop, loops[position + 1])
            elif word != "none":
                sch.bind(loop, word)
        return loops

    def _check_words(self, axes: int) -> None:
        for word in self.anns:
            if word not in _WORDS:
                raise RuntimeError(f"unknown annotation {word!r}: use {', '.join(_WORDS)}, or source= for anchors")
        if len(self.anns) > axes:
            raise InputError(f"the annotations {self.anns} need {len(self.anns)} axes, not {axes}")
        if self.anns[axes - 1 :] == ["fuse"]:
            raise RuntimeError("the last axis cannot be marked fuse: there is no next axis to merge it into")


class OtherOptionEntity(Entity):
    """`val` is one of the values that `define_knob` listed."""

    tag, attribute = "ot", "val"
    val: Any

    @property
    def width(self) -> int:
        return 1

    def features(self) -> list[float]:
        if is_number(self.val):
            return [float(self.val)]
        return [zlib.crc32(json.dumps(self.val, sort_keys=True).encode()) % 2**24]


def entity_from_json(tag: str, value: Any) -> Entity:
    for kind in (SplitEntity, ReorderEntity, AnnotateEntity, OtherOptionEntity):
        if kind.tag == tag:
            return kind(value)
    raise RuntimeError(f"unknown entity tag {tag!r}: use sp, re, an or ot")


def is_number(value: object) -> bool:
    return isinstance(value, Real)


def _refuse(cfg: Any, message: str) -> None:
    if cfg is None:
        raise InstantiationError(message)
    cfg.raise_error(message)


def _detached(value: Any) -> Any:
    """Copies containers, and turns NumPy's values into Python's. Any other object keeps its identity."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(_detached, value))
    if type(value) is dict:
        return {key: _detached(item) for key, item in value.items()}
    return value
