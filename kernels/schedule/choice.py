"""Named decisions, the currency of search: every random outcome in a schedule is a `Choice` put to a chooser."""

import math
from collections.abc import Callable, Mapping
from random import Random
from typing import Any, NamedTuple, TypeAlias


class Choice(NamedTuple):
    """One of `options`, which are JSON scalars. They ascend if `ordered`: near options then mean near schedules."""

    name: str
    options: tuple[Any, ...]
    default: Any
    ordered: bool = False
    weights: tuple[float, ...] | None = None  # of a random draw; None means uniform
    meaning: str = ""
    unit: str = ""


Chooser: TypeAlias = Callable[[Choice], Any]


def drawing(generator: Random) -> Chooser:
    return lambda choice: generator.choices(choice.options, choice.weights)[0]


def following(decisions: Mapping[str, Any]) -> Chooser:
    """Takes each given decision, else the option nearest to it, else the default."""

    def choose(choice: Choice) -> Any:
        wanted = decisions.get(choice.name, choice.default)
        if isinstance(wanted, list) and wanted not in choice.options:  # a tuple that has been stored as JSON
            wanted = _as_tuple(wanted)
        if wanted in choice.options:
            return choice.options[choice.options.index(wanted)]
        return nearest(choice.options, wanted) if choice.ordered and isinstance(wanted, int | float) else choice.default

    return choose


def _as_tuple(value: Any) -> Any:
    return tuple(map(_as_tuple, value)) if isinstance(value, list) else value


def nearest(options: tuple[Any, ...], wanted: float) -> Any:
    """By ratio, as befits tile sizes."""
    return min(options, key=lambda option: abs(math.asinh(option) - math.asinh(wanted)))
