"""What a call must do before it may run a program: fetch all that the trace read, and see that it has not changed.

These steps become one straight Python function. Its source holds no text of the user's, only numbered names.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

ARGUMENTS, KEYWORDS = "args", "kwargs"


@dataclass(eq=False)
class Known:
    """A number that Python can work out before each call: `function` of `operands`, unless it has a `slot` already."""

    value: Any
    slot: str = ""
    function: Callable[..., Any] | None = None
    operands: Sequence[Any] = ()
    frozen: bool = False  # whether the program is made for this value alone


class Checks:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._objects: dict[str, Any] = {"same": same}
        self._slots: dict[str, str] = {}

    def hold(self, thing: object) -> str:
        """A name for it."""
        self._objects[name := f"c{id(thing)}"] = thing
        return name

    def fetch(self, expression: str) -> str:
        """The slot of its value."""
        if expression not in self._slots:
            self._slots[expression] = slot = f"v{len(self._slots)}"
            self._lines.append(f"{slot} = {expression}")
        return self._slots[expression]

    def refuse_if(self, condition: str) -> None:
        if condition not in self._slots:
            self._slots[condition] = ""
            self._lines.append(f"if {condition}: return None")

    def require(self, slot: str, value: object) -> None:
        self.refuse_if(f"{slot} is not {self.hold(value)} and not same({slot}, {self.hold(value)})")

    def slot_of(self, number: Any) -> str:
        if not isinstance(number, Known):
            return self.hold(number)
        if not number.slot:
            number.slot = self.fetch(f"{self.hold(number.function)}({', '.join(map(self.slot_of, number.operands))})")
        return number.slot

    def freeze(self, number: Known) -> Any:
        if not number.frozen:
            self.require(self.slot_of(number), number.value)
            number.frozen = True
        return number.value

    def reader(self, results: Sequence[str]) -> Callable[[Any, Any], tuple[Any, ...] | None]:
        """From a call's arguments to these expressions' values, or to None if any check fails."""
        lines = [*self._lines, f"return ({''.join(f'{each}, ' for each in results)})"]
        body = "".join(f"        {line}\n" for line in lines)
        names = self._objects.copy()
        exec(f"def read({ARGUMENTS}, {KEYWORDS}):\n    try:\n{body}    except Exception:\n        return None", names)
        read: Callable[[Any, Any], tuple[Any, ...] | None] = names.pop("read")
        return read


def same(first: Any, second: Any) -> bool:
    """Whether one constant can stand for the other, as 1 cannot for 1.0, nor 0.0 for -0.0."""
    if type(first) is not type(second):
        return False
    if type(first) in (tuple, list):
        return len(first) == len(second) and all(a is b or same(a, b) for a, b in zip(first, second, strict=True))
    if isinstance(first, float | np.floating):
        return float(first).hex() == float(second).hex()
    return bool(first == second)
