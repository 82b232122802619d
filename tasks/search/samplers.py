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
from optuna.samplers import BaseSampler, CmaEsSampler, NSGAIISampler, QMCSampler, TPESampler

from tilewright.kernels.schedule.choice import Choice, drawing
from tilewright.tasks.search.candidate import MeasureCandidate, RunnerResult, instantiate
from tilewright.tasks.search.moves import follow
from tilewright.tasks.search.strategy import SearchStrategy

_POSITION = FloatDistribution(0, 1)
_MOST_CATEGORIES = 32
_GENERATION = 16
_WARM_START = 256  # the latest stored trials that a study is told of
_SURVEY = 32  # random points that reveal which decisions a space can ask for
_REJECTIONS = 100


class OptunaSearch(SearchStrategy):
    """`sampler` is any Optuna sampler, or "tpe", "cmaes", "nsga2" or "qmc". The study maximises calls per second.

    A decision's options depend on earlier decisions, so the sampler picks a position in [0, 1] along whichever options
    are on offer: its range is fixed, and near positions give near schedules. TPE, which models conditional and
    categorical parameters, gets those as they are.
    """

    reads_design_spaces = False

    def __init__(
        self, sampler: BaseSampler | str, num_trials_per_iter: int | None = None, num_trials_total: int | None = None
    ) -> None:
        generational = sampler in ("cmaes", "nsga2") or isinstance(sampler, CmaEsSampler | NSGAIISampler)
        super().__init__(num_trials_per_iter or (_GENERATION if generational else None), num_trials_total)
        self.sampler = sampler

    def start(self) -> None:
        self._asked: dict[MeasureCandidate, optuna.Trial] = {}
        with quietly():
            sampler = self._named(self.sampler) if isinstance(self.sampler, str) else self.sampler
            self._conditional = isinstance(sampler, TPESampler)
            self._always = {} if self._conditional else dict.fromkeys(self._survey(), _POSITION)
            self.study = optuna.create_study(direction="maximize", sampler=sampler)
            # These keep state that results alone cannot restore. Asked again, they repeat their points, which the
            # tuning loop answers from the store, and so they arrive where the interrupted run had left them.
            asks_again = isinstance(sampler, CmaEsSampler | NSGAIISampler | QMCSampler)
            known = [each for each in self.context.observations() if not (asks_again and each.resumed)]
            for observation in known[-_WARM_START:]:
                if observation.decisions is not None and (point := follow(self.context, observation.decisions)):
                    self.study.add_trial(self._finished_trial(point, observation.seconds))

    def propose(self, count: int) -> list[MeasureCandidate]:
        with quietly():
            return list(islice(filter(None, (self._ask() for _ in range(count + _REJECTIONS))), count))

    def observe(self, candidates: Sequence[MeasureCandidate], results: Sequence[RunnerResult]) -> None:
        with quietly():
            for candidate, result in zip(candidates, results, strict=True):
                self.study.tell(self._asked.pop(candidate), _speed(result.seconds))

    def _named(self, name: str) -> BaseSampler:
        seed = self.rng.getrandbits(31)
        match name:
            case "tpe":
                return TPESampler(seed=seed, group=True, multivariate=True, constant_liar=True)
            case "cmaes":
                return CmaEsSampler(seed=seed, popsize=self.num_trials_per_iter, warn_independent_sampling=False)
            case "nsga2":
                return NSGAIISampler(seed=seed, population_size=max(2, self.num_trials_per_iter or _GENERATION))
            case "qmc":
                return QMCSampler(seed=seed, scramble=True, warn_independent_sampling=False)
        raise ValueError(f"unknown sampler {name!r}: use tpe, cmaes, nsga2, qmc or an Optuna sampler object")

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
        if category := self._category(choice):
            return choice.options[trial.suggest_categorical(category, range(count))]
        return choice.options[min(int(trial.suggest_float(choice.name, 0, 1) * count), count - 1)]

    def _finished_trial(self, point: MeasureCandidate, seconds: float | None) -> optuna.trial.FrozenTrial:
        """The trial for which `_suggest` would have made this point."""
        params: dict[str, Any] = dict.fromkeys(self._always, 0.5)
        ranges: dict[str, BaseDistribution] = dict(self._always)
        for choice in point.choices:
            count, position = len(choice.options), choice.options.index(point.decisions[choice.name])
            if count > 1 and (category := self._category(choice)):
                params[category], ranges[category] = position, CategoricalDistribution(range(count))
            elif count > 1:
                params[choice.name], ranges[choice.name] = (position + 0.5) / count, _POSITION
        return optuna.trial.create_trial(params=params, distributions=ranges, value=_speed(seconds))

    def _category(self, choice: Choice) -> str | None:
        """The name of a categorical parameter. It includes the options, which Optuna does not allow to change."""
        if not self._conditional or choice.ordered or len(choice.options) > _MOST_CATEGORIES:
            return None
        return f"{choice.name}:{zlib.crc32(repr(list(choice.options)).encode()):08x}"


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
