"""Design spaces. A space is code that puts named choices to a chooser and makes a schedule from the answers.

It is never enumerated: strategies rerun it with other answers, so its size costs nothing, and its Python may branch.
"""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from tilewright.kernels.backends.derive import derive
from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.schedule.choice import Chooser, following
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.space.order import RULES, Rule
from tilewright.kernels.space.rewrites import possible_rewrites, rewrite_convolution

if TYPE_CHECKING:
    from tilewright.tasks.search.context import TuneContext

_SKETCHES = 31
_ATTEMPTS = 100  # at drawing a valid point


class SpaceGenerator(ABC):
    """A design space. Subclasses implement `schedules`."""

    name: str  # stored with each trial: decisions mean something only within the space that asked for them
    records_invalid = True  # whether a point that raises costs a trial, with error 1, or is silently passed over

    def initialize_with_tune_context(self, context: TuneContext) -> None:
        self.context = context

    @abstractmethod
    def schedules(self, mod: Workload, chooser: Chooser | None, seed: int | None) -> list[Schedule]:
        """Runs the space once, on `Schedule(mod, seed, chooser=chooser)`, and returns one schedule or several.

        Every decision must be put to the chooser, by a sampling instruction or `sch.choose`. To mark the point as
        invalid, raise a `ValueError`, as `ScheduleError` and `InstantiationError` are.
        """

    def possible_rewrites(self, mod: Workload) -> tuple[str, ...]:
        """The algebraic rewrites that the space may apply of its own accord."""
        return ()

    def default_space(self) -> SpaceGenerator:
        """The space whose defaults make trial 0. A template's fallback may lie outside the space that is searched."""
        return self

    def generate_design_space(self, mod: Workload) -> list[Schedule]:
        """Schedules whose traces, read without their decisions, describe the space."""
        context = getattr(self, "context", None)
        for _ in range(_ATTEMPTS):
            with suppress(ValueError):
                return self.schedules(mod, None, context.next_seed() if context else None)
        return self.schedules(mod, following({}), None)


class ScheduleFn(SpaceGenerator):
    """The space of a function that schedules its argument, or returns the schedule or schedules to use instead."""

    def __init__(self, sch_fn: Callable[[Schedule], Schedule | Sequence[Schedule] | None]) -> None:
        self.sch_fn = sch_fn
        self.name = f"function:{getattr(sch_fn, '__name__', type(sch_fn).__name__)}"

    def schedules(self, mod: Workload, chooser: Chooser | None, seed: int | None) -> list[Schedule]:
        sch = Schedule(mod, seed, chooser=chooser)
        made = self.sch_fn(sch)
        if made is None:
            return [sch]
        if isinstance(made, Schedule):
            return [made]
        if isinstance(made, list | tuple) and all(isinstance(each, Schedule) for each in made):
            return list(made)
        raise TypeError(f"a schedule function returns None, a Schedule or a list of them, not {made!r}")


class RuleSpace(SpaceGenerator):
    """The space that rules derive from the expression: `rules`, else the context's `sch_rules`, else `RULES`.

    `rewrites` permits the built-in rules that change the algebra, and so the rounding. None leaves that to the run.
    """

    records_invalid = False

    def __init__(self, rules: Sequence[Rule] | None = None, *, rewrites: bool | None = None) -> None:
        if rules is not None and not (isinstance(rules, list | tuple) and all(map(callable, rules))):
            raise InputError(f"rules must be a list of functions of a Site, such as [mine, *RULES], not {rules!r}")
        self.rules, self.rewrites = rules, rewrites
        own = [getattr(rule, "__name__", type(rule).__name__) for rule in rules or () if rule not in RULES]
        self.name = "+".join(["rules", *own])

    def schedules(self, mod: Workload, chooser: Chooser | None, seed: int | None) -> list[Schedule]:
        target, threads = self.context.target, self.context.num_threads
        return [derive(mod, target, threads, chooser, seed=seed, rules=self._in_use(), rewrites=bool(self.rewrites))]

    def possible_rewrites(self, mod: Workload) -> tuple[str, ...]:
        return possible_rewrites(mod) if self.rewrites and rewrite_convolution in self._in_use() else ()

    def _in_use(self) -> Sequence[Rule]:
        given = (self.rules, self.context.sch_rules if hasattr(self, "context") else None, RULES)
        return next(each for each in given if each is not None)

    def generate_design_space(self, mod: Workload) -> list[Schedule]:
        """The default, and random derivations that stand for the other structures."""
        draw = super().generate_design_space
        return self.schedules(mod, following({}), None) + [sch for _ in range(_SKETCHES) for sch in draw(mod)]


def as_space(space: SpaceGenerator | Callable[..., Any] | None) -> SpaceGenerator:
    """None is the rules' space, a function of one argument a schedule function, and one of two a knob template."""
    if space is None:
        return RuleSpace()
    if isinstance(space, SpaceGenerator):
        return space
    if callable(space):
        parameters = inspect.signature(space).parameters.values()
        required = [p for p in parameters if p.default is p.empty and p.kind < p.VAR_POSITIONAL]
        if len(required) == 1:
            return ScheduleFn(space)
        if len(required) == 2:
            from tilewright.tasks.template.space import TemplateSpace

            return TemplateSpace(space)
    raise InputError(f"{space!r} is not a space: give a schedule function f(sch) or a knob template f(sch, cfg)")
