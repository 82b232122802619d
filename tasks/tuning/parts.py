"""The strategy, space and cost model that a run was asked for, by name, by `file.py:name` or as an object."""

import copy
from collections.abc import Callable
from functools import cache
from typing import Any, cast

from tilewright.kernels.errors import InputError
from tilewright.tasks.search.auto import AutoSearch
from tilewright.tasks.search.cost_model import CostModel
from tilewright.tasks.search.descent import CoordinateDescent
from tilewright.tasks.search.evolution import QuickEvolution
from tilewright.tasks.search.grid import GridSearch
from tilewright.tasks.search.replay import ReplayFunc, ReplayTrace
from tilewright.tasks.search.space import RuleSpace, SpaceGenerator, as_space
from tilewright.tasks.search.strategy import SearchStrategy
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.tuning.settings import STRATEGIES, TuneSettings
from tilewright.tasks.user_code import blamed_on, load_object

_PROTOCOL = "initialize_with_tune_context pre_tuning generate_measure_candidates notify_runner_results post_tuning"
MODEL_FREE = set(STRATEGIES) - {"auto", "evolutionary"}
_BY_NAME: dict[str, Callable[[], SearchStrategy]] = {
    "auto": AutoSearch,
    "evolutionary": QuickEvolution,
    "replay-trace": ReplayTrace,
    "replay-func": ReplayFunc,
    "descent": CoordinateDescent,
    "grid": GridSearch,
}


class Parts:
    """Loads the user's code once, before anything is measured, and hands each job its own strategy and space."""

    def __init__(self, settings: TuneSettings, jobs: int, strategy: object = None, cost_model: object = None) -> None:
        self._copy: Callable[[Any], Any] = copy.deepcopy if jobs > 1 else lambda part: part
        self._strategy = settings.strategy if strategy is None else strategy
        named = self._strategy if isinstance(self._strategy, str) else None
        self.strategy_name = named or getattr(strategy, "__name__", type(strategy).__name__)
        if named is not None and named not in STRATEGIES:
            self._strategy = load_object(named)
        self.strategy()
        self.spaces = Spaces(settings)
        if cost_model is None and settings.cost_model:
            cost_model = load_object(settings.cost_model)
        self.cost_model = None if cost_model is None else cast(CostModel, _made(cost_model, "update predict"))

    def strategy(self) -> SearchStrategy:
        wanted: Any = self._strategy
        if isinstance(wanted, str) and wanted in _BY_NAME:
            return _BY_NAME[wanted]()
        if callable(wanted):
            with blamed_on(self.strategy_name.rpartition(":")[0] or self.strategy_name):
                wanted = wanted()
        else:
            wanted = self._copy(wanted)
        if isinstance(wanted, str) or hasattr(wanted, "sample_independent"):
            from tilewright.tasks.search.samplers import OptunaSearch

            return OptunaSearch(wanted)
        return cast(SearchStrategy, _made(wanted, _PROTOCOL))


class Spaces:
    def __init__(self, settings: TuneSettings) -> None:
        self._shared, self._load = settings.space, cache(load_object)
        self._rewrites = settings.given().get("rewrites")

    def of(self, job: Job) -> SpaceGenerator:
        given: Any = self._shared if job.space is None else job.space
        space = copy.copy(as_space(self._load(given) if isinstance(given, str) else given))
        if isinstance(space, RuleSpace) and (space.rewrites is None or self._rewrites is False):
            space.rewrites = self._rewrites
        return space


def _made(part: object, methods: str) -> object:
    """The object, or what a class or function makes without arguments, once it is seen to have the methods."""
    if isinstance(part, type) or (callable(part) and not hasattr(part, methods.split()[0])):
        with blamed_on(getattr(part, "__name__", repr(part))):
            part = part()
    if missing := [method for method in methods.split() if not hasattr(part, method)]:
        raise InputError(f"{part!r} cannot serve as a strategy or cost model: it lacks {', '.join(missing)}")
    return part
