"""Optuna's samplers as strategies, through ask and tell."""

import logging
import warnings
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution
from optuna.samplers import (
    BaseGASampler,
    BaseSampler,
    BruteForceSampler,
    CmaEsSampler,
    GridSampler,
    NSGAIISampler,
    QMCSampler,
    TPESampler,
)
from optuna.trial import FrozenTrial

from tilewright.kernels.errors import InputError
from tilewright.kernels.schedule.choice import Choice, drawing, following
from tilewright.tasks.measure.records import RunnerResult
from tilewright.tasks.search.context import SearchStrategy
from tilewright.tasks.search.points import follow, instantiate
from tilewright.tasks.search.records import MeasureCandidate
from tilewright.tasks.search.strategies.local import ranked

_POSITION = FloatDistribution(0, 1)
_MOST_CATEGORIES = 32
_GENERATION, _LEAST_GENERATION = 16, 4
_MOST_WARM_DECISIONS = 128
_WARM_START = 256  # stored trials that a study is told of
_SURVEY = 32  # random points that reveal which decisions a space can ask for
_REJECTIONS = 100


class OptunaSearch(SearchStrategy):
    """`sampler` is any Optuna sampler, or "tpe", "cmaes", "nsga2" or "qmc". The study maximises calls per second.

    A decision's options depend on earlier decisions, so the sampler picks a position in [0, 1] along whichever options
    are on offer: its range is fixed, and near positions give near schedules. TPE, which models conditional and
    categorical parameters, gets those as they are, and so do the grid and brute-force samplers. A `GridSampler` lists
    options under their decision's name. "cmaes" starts round the best stored trials, and "nsga2" breeds from them.
    """

    reads_design_spaces = reads_cost_model = False

    def __init__(
        self, sampler: BaseSampler | str, num_trials_per_iter: int | None = None, num_trials_total: int | None = None
    ) -> None:
        if isinstance(sampler, str) and sampler not in ("tpe", "cmaes", "nsga2", "qmc"):
            raise InputError(f"unknown sampler {sampler!r}: use tpe, cmaes, nsga2, qmc or an Optuna sampler object")
        generational = sampler in ("cmaes", "nsga2") or isinstance(sampler, CmaEsSampler | BaseGASampler)
        super().__init__(num_trials_per_iter or (_GENERATION if generational else None), num_trials_total)
        self.sampler = sampler

    def start(self) -> None:
        self._asked: dict[MeasureCandidate, optuna.Trial] = {}
        self._finished = False
        self._conditional = self.sampler == "tpe" or isinstance(self.sampler, TPESampler)
        self._exhaustive = isinstance(self.sampler, GridSampler | BruteForceSampler)
        self._always = {} if self._conditional or self._exhaustive else dict.fromkeys(self._survey(), _POSITION)
        with quietly():
            stored = [] if self._exhaustive else self._stored_trials()
            sampler = self._named(self.sampler, stored) if isinstance(self.sampler, str) else self.sampler
            self.study = optuna.create_study(direction="maximize", sampler=sampler)
            # A sampler that has run out calls this, which outside `Study.optimize` would raise.
            self.study.stop = partial(setattr, self, "_finished", True)  # type: ignore[method-assign]
            if isinstance(sampler, BaseGASampler):  # it breeds only from trials that belong to a generation
                for trial in stored[: sampler.population_size]:
                    self.study.enqueue_trial(trial.params)
                    parent = self.study.ask(trial.distributions)
                    sampler.get_trial_generation(self.study, self.study.get_trials(deepcopy=False)[-1])
                    self.study.tell(parent, trial.value)
            else:
                self.study.add_trials(stored)

    def propose(self, count: int) -> list[MeasureCandidate]:
        with quietly():
            asks = (self._ask() for _ in range(count + _REJECTIONS) if not self._finished)
            return list(islice(filter(None, asks), count))

    def observe(self, candidates: Sequence[MeasureCandidate], results: Sequence[RunnerResult]) -> None:
        with quietly():
            for candidate, result in zip(candidates, results, strict=True):
                self.study.tell(self._asked.pop(candidate), _speed(result.corrected_seconds))

    def _stored_trials(self) -> list[FrozenTrial]:
        """The fastest and the latest, by falling speed."""
        # Most samplers keep state that results alone cannot restore. Asked again, they repeat their points, which the
        # tuning loop answers from the store, and so they arrive where an interrupted run had left them.
        known = [
            record
            for record in self.context.history()
            if record.decisions is not None
            and (self._conditional or not (record.resumed and record.row and record.row.origin == "search"))
        ]
        known = list(dict.fromkeys([*ranked(known)[: _WARM_START // 2], *known[-_WARM_START // 2 :]]))
        points = ((follow(self.context, record.decisions or {}), record.corrected_seconds) for record in known)
        trials = [self._finished_trial(point, seconds) for point, seconds in points if point]
        return sorted(trials, key=lambda trial: -(trial.value or 0))

    def _named(self, name: str, stored: list[FrozenTrial]) -> BaseSampler:
        seed, population = self.rng.getrandbits(31), max(_LEAST_GENERATION, self.num_trials_per_iter or _GENERATION)
        if name == "tpe":
            return TPESampler(seed=seed, group=True, multivariate=True, constant_liar=True)
        if name == "nsga2":
            return NSGAIISampler(seed=seed, population_size=population)
        if name == "qmc":
            return QMCSampler(seed=seed, scramble=True, warn_independent_sampling=False)
        # It starts round the best tenth of these. With more decisions, their covariance's determinant would underflow.
        sources = [trial for trial in stored if trial.value and len(self._always) <= _MOST_WARM_DECISIONS]
        sources *= -(-10 // len(sources)) if sources else 0
        return CmaEsSampler(
            seed=seed, popsize=population, warn_independent_sampling=False, source_trials=sources or None
        )

    def _survey(self) -> list[str]:
        """These samplers model only what every trial has, so each trial draws all decisions, needed or not."""
        points = filter(None, (instantiate(self.context, drawing(self.rng)) for _ in range(_SURVEY)))
        return sorted({choice.name for point in points for choice in point.choices if len(choice.options) > 1})

    def _ask(self) -> MeasureCandidate | None:
        trial = self.study.ask(dict(self._always))
        candidate = instantiate(self.context, partial(self._suggest, trial))
        if candidate is None:
            self.study.tell(trial, _speed(None))
        else:
            self._asked[candidate] = trial
        return candidate

    def _suggest(self, trial: optuna.Trial, choice: Choice) -> Any:
        count = len(choice.options)
        if count == 1:
            return choice.options[0]
        if isinstance(self.sampler, GridSampler):
            return _from_grid(trial, choice)
        if category := self._category(choice):
            return choice.options[trial.suggest_categorical(category, range(count))]
        return choice.options[min(int(trial.suggest_float(choice.name, 0, 1) * count), count - 1)]

    def _finished_trial(self, point: MeasureCandidate, seconds: float | None) -> FrozenTrial:
        """The trial for which `_suggest` would have made this point."""
        params: dict[str, Any] = dict.fromkeys(self._always, 0.5)
        ranges: dict[str, BaseDistribution] = dict(self._always)
        for choice in point.choices:
            count, position = len(choice.options), choice.options.index(point.decisions[choice.name])
            if count > 1 and (category := self._category(choice)):
                params[category], ranges[category] = position, CategoricalDistribution(range(count))
            elif count > 1 and (self._conditional or choice.name in self._always):
                params[choice.name], ranges[choice.name] = (position + 0.5) / count, _POSITION
        return optuna.trial.create_trial(params=params, distributions=ranges, value=_speed(seconds))

    def _category(self, choice: Choice) -> str | None:
        """The name of a categorical parameter. It includes the options, which Optuna does not allow to change."""
        few = not choice.ordered and len(choice.options) <= _MOST_CATEGORIES
        if not (self._exhaustive or (self._conditional and few)):
            return None
        return f"{choice.name}:{zlib.crc32(repr(list(choice.options)).encode()):08x}"


def _from_grid(trial: optuna.Trial, choice: Choice) -> Any:
    """A grid lists options under their decision's name. A decision that it does not name keeps its default."""
    try:
        if choice.ordered and isinstance(choice.default, int | float):
            return following({choice.name: trial.suggest_float(choice.name, -(2.0**63), 2.0**63)})(choice)
        return trial.suggest_categorical(choice.name, choice.options)
    except ValueError:
        return choice.default


def _speed(seconds: float | None) -> float:
    """A failure is the worst result, not a missing one: samplers must learn to avoid it."""
    return 1 / seconds if seconds else 0.0


@contextmanager
def quietly() -> Iterator[None]:
    """Optuna logs each trial and flags each newer option. The user's own studies keep their settings."""
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            yield
    finally:
        optuna.logging.set_verbosity(level)
