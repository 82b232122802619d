"""Remembers where decisions lead. Many moves end at a program already met, and making a schedule takes milliseconds."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from tilewright.kernels.schedule.choice import Choice, Chooser
from tilewright.tasks.search.candidate import MeasureCandidate, instantiate
from tilewright.tasks.search.context import TuneContext

REJECTED = ""  # in place of a fingerprint
_MOST = 8192  # points, after which it starts afresh


@dataclass(slots=True)
class _Node:
    """Either the next choice that the space asks, or the program that it has made."""

    choice: Choice | None = None
    children: dict[Any, "_Node"] = field(default_factory=dict)
    fingerprint: str | None = None


class Atlas:
    """The explored part of a space's tree of choices. A chooser must give the same answers each time."""

    def __init__(self, context: TuneContext) -> None:
        self.context = context
        self._root, self._points = _Node(), 0

    def find(self, chooser: Chooser) -> str | None:
        """The fingerprint that `make` would give, if that is known."""
        node: _Node | None = self._root
        while node is not None and node.choice is not None:
            node = node.children.get(chooser(node.choice))
        return None if node is None else node.fingerprint

    def make(self, chooser: Chooser) -> MeasureCandidate | None:
        path = []

        def noting(choice: Choice) -> Any:
            path.append((choice, option := chooser(choice)))
            return option

        candidate = instantiate(self.context, noting)
        self._add(path, candidate.fingerprint if candidate else REJECTED)
        return candidate

    def add(self, point: MeasureCandidate) -> None:
        self._add(((choice, point.decisions[choice.name]) for choice in point.choices), point.fingerprint)

    def _add(self, path: Iterable[tuple[Choice, Any]], fingerprint: str) -> None:
        if self._points == _MOST:
            self._root, self._points = _Node(), 0
        node = self._root
        for choice, option in path:
            node.choice = node.choice or choice
            node = node.children.setdefault(option, _Node())
        self._points += node.fingerprint is None
        node.fingerprint = fingerprint
