"""The learned cost model: gradient-boosted trees on schedule features."""

import json
import logging
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from tilewright.kernels.errors import InputError
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.target import Target
from tilewright.tasks.search.candidate import MeasureCandidate, RunnerResult
from tilewright.tasks.search.context import TuneContext
from tilewright.tasks.search.cost_model import CostModel, FilePath, Floats
from tilewright.tasks.search.features import COUNT, features

_FEWEST = 32  # lessons, below which trees are no better than chance and not worth loading their library
_MOST = 1024  # of one task: beyond that, the older of its slow ones are forgotten
_GROWTH = 1.25  # of the lessons, between fits
_TREES = 60
_PARAMETERS = {
    "objective": "regression",
    "learning_rate": 0.15,
    "num_leaves": 15,
    "min_data_in_leaf": 3,
    "min_data_in_bin": 1,
    "max_bin": 31,
    "feature_fraction": 0.5,
    "num_threads": 1,  # OpenMP's idle threads would spin through the next timings
    "force_col_wise": True,
    "deterministic": True,
    "verbose": -1,
}


class Lesson(NamedTuple):
    sch: Schedule
    target: Target
    threads: int
    fingerprint: str
    seconds: float | None


class BoostedModel(CostModel):
    """Predicts a schedule's speed as a share of the best known for its task. One model can serve many workloads.

    `warm_start` yields earlier lessons, and is called at the first prediction. Until there are enough lessons, or if
    LightGBM cannot be loaded, all candidates score the same.
    """

    def __init__(self, warm_start: Callable[[], Iterable[Lesson]] | None = None) -> None:
        self._warm_start = warm_start
        self._tasks: dict[str, dict[str, tuple[float, list[float]]]] = {}  # speed and features, by task and program
        self._features: WeakKeyDictionary[Schedule, list[float]] = WeakKeyDictionary()
        self._booster: Any = None
        self._lessons = self._fitted_on = 0

    def learn(self, lessons: Iterable[Lesson]) -> None:
        for sch, target, threads, fingerprint, seconds in lessons:
            known = self._tasks.setdefault(f"{sch.mod.key} {dict(sch.mod.sizes)} {target.key} {threads}", {})
            self._lessons += fingerprint not in known
            known[fingerprint] = 1 / seconds if seconds else 0.0, self._features_of(sch, target, threads)
            if len(known) > _MOST:
                middle = np.median([speed for speed, _ in known.values()])
                del known[next(mark for mark, (speed, _) in known.items() if speed <= middle)]

    def update(
        self, context: TuneContext, candidates: Sequence[MeasureCandidate], results: Sequence[RunnerResult]
    ) -> None:
        self.learn(
            Lesson(candidate.sch, context.target, context.num_threads, candidate.fingerprint, result.seconds)
            for candidate, result in zip(candidates, results, strict=True)
        )

    def is_trained(self) -> bool:
        """Fits the trees first, if enough has been learnt since the last time."""
        warm_start, self._warm_start = self._warm_start, None
        if warm_start is not None:
            self.learn(warm_start())
        if self._lessons >= max(_FEWEST, min(_GROWTH * self._fitted_on, self._fitted_on + 256)):
            self._fit()
        return self._booster is not None

    def predict(self, context: TuneContext, candidates: Sequence[MeasureCandidate]) -> Floats:
        if not self.is_trained() or not candidates:
            return np.ones(len(candidates))
        rows = [self._features_of(each.sch, context.target, context.num_threads) for each in candidates]
        return np.asarray(self._booster.predict(np.array(rows, dtype=np.float64), num_threads=1), dtype=np.float64)

    def save(self, path: FilePath) -> None:
        """Writes the lessons as JSON. Fitting them again is quick, and lets the model go on learning."""
        Path(path).write_text(json.dumps(self._tasks))

    def load(self, path: FilePath) -> None:
        try:
            saved = json.loads(Path(path).read_text())
            tasks = {task: {m: (speed, row) for m, (speed, row) in known.items()} for task, known in saved.items()}
            fits = all(len(row) == COUNT for known in tasks.values() for _, row in known.values())
        except (ValueError, TypeError, AttributeError):
            fits = False
        if not fits:
            raise InputError(f"{path} is not a cost model that this version saved: train a new one")
        self._tasks, self._booster, self._fitted_on = tasks, None, 0
        self._lessons = sum(map(len, tasks.values()))

    def _features_of(self, sch: Schedule, target: Target, threads: int) -> list[float]:
        if sch not in self._features:
            self._features[sch] = features(sch, target, threads)
        return self._features[sch]

    def _fit(self) -> None:
        self._fitted_on = self._lessons
        rows, labels = [], []
        for known in self._tasks.values():
            best = max(speed for speed, _ in known.values()) or 1.0
            labels += [speed / best for speed, _ in known.values()]
            rows += [row for _, row in known.values()]
        if lightgbm := _lightgbm():
            weights = 0.25 + np.array(labels)  # telling the fast apart matters most
            data = lightgbm.Dataset(np.array(rows, dtype=np.float64), np.array(labels), weight=weights)
            self._booster = lightgbm.train(_PARAMETERS, data, _TREES)


@cache
def _lightgbm() -> ModuleType | None:
    try:
        import lightgbm
    except (ImportError, OSError) as error:
        message = "searching without the cost model, as LightGBM cannot load (%s): install OpenMP (libgomp1 or libomp)"
        logging.getLogger("tilewright").warning(message, error)
        return None
    return lightgbm
