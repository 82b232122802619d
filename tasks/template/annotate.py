"""The policies of `define_annotate`."""

import math
from collections.abc import Sequence

from tilewright.kernels.errors import InputError
from tilewright.tasks.template.entities import AnnotateEntity
from tilewright.tasks.template.knobs import Knob, ListedKnob, Path, TreeKnob

_POLICY_WORDS = {"none": "none", "try": "none", "unroll": "unroll", "vec": "vec"}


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
