"""The spaces of a schedule function and of the rules, and postprocessors, which have the last word on a candidate."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress

from tilewright.kernels.backends.derive import derive
from tilewright.kernels.errors import InputError, ScheduleError
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.schedule.choice import Chooser, following
from tilewright.kernels.schedule.regions import loop_nests
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.state import PARALLEL, UNROLLED, VECTORIZED
from tilewright.kernels.space.order import RULES, Rule
from tilewright.kernels.space.rewrites import possible_rewrites, rewrite_convolution
from tilewright.tasks.search.context import Postproc, SpaceGenerator

_SKETCHES = 31
_ATTEMPTS = 100  # at drawing a valid point


class ChoiceSpace(SpaceGenerator):
    """Code that puts each decision to a chooser, by a sampling instruction or `sch.choose`, and may branch on it."""

    @abstractmethod
    def schedules(self, mod: Workload, chooser: Chooser | None, seed: int | None) -> list[Schedule]:
        """Runs the code once, on `Schedule(mod, seed, chooser=chooser)`."""

    def generate_design_space(self, mod: Workload) -> list[Schedule]:
        context = getattr(self, "context", None)
        for _ in range(_ATTEMPTS):
            with suppress(ValueError):
                return self.schedules(mod, None, context.next_seed() if context else None)
        return self.schedules(mod, following({}), None)


class ScheduleFn(ChoiceSpace):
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


class RuleSpace(ChoiceSpace):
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


class VectorizeInnermost(Postproc):
    """Vectorizes each stage's innermost loop, where that is legal and the schedule has not vectorized another."""

    def apply(self, sch: Schedule) -> bool:
        for position in _unmarked(sch, VECTORIZED):
            with suppress(ScheduleError):
                sch.vectorize(sch.get_loops(sch.get_block(position))[-1])
        return True


class ParallelizeOutermost(Postproc):
    """With several threads, shares out each root stage's outermost loop, unless the schedule has chosen another."""

    def apply(self, sch: Schedule) -> bool:
        for position in _unmarked(sch, PARALLEL) if self.context.num_threads > 1 else ():
            if sch.stages[position].placement == "root":
                with suppress(ScheduleError):
                    sch.parallel(sch.get_loops(sch.get_block(position))[0])
        return True


class LimitUnrolling(Postproc):
    """Rejects a schedule that makes more than `max_copies` of a loop body: slow to compile, and never fast."""

    def __init__(self, max_copies: int = 256) -> None:
        self.max_copies = max_copies

    def apply(self, sch: Schedule) -> bool:
        return all(
            math.prod(nest.extents[loop].hi for loop, mark in nest.stage.marks.items() if mark == UNROLLED)
            <= self.max_copies
            for nest in loop_nests(sch.stages)
        )


def _unmarked(sch: Schedule, mark: str) -> list[int]:
    return [
        i for i, stage in enumerate(sch.stages) if stage.has_nest and stage.loops and mark not in stage.marks.values()
    ]
