"""Gradient-boosted trees on schedule features, and a model that knows nothing."""

import json
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from random import Random
from types import ModuleType
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import numpy as np

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.target import Target, resolve_target
from tilewright.tasks.measure.records import RunnerResult
from tilewright.tasks.search.context import CostModel, FilePath, Floats, TuneContext
from tilewright.tasks.search.cost_models.features import COUNT, features
from tilewright.tasks.search.records import MeasureCandidate, TuningRecord

Known: TypeAlias = dict[str, tuple[float, list[float]]]  # a task's speed and features, by program

_FAITH = 0.1  # in the estimate, as a sum of squared differences of its logarithm that agree with the timings
_FEWEST = 32  # samples, below which trees are no better than chance and not worth loading their library
_MOST = 1024  # of one task: beyond that, the older of its slow ones are forgotten
_GROWTH = 1.25  # of the samples, between fits
_TREES = 60
_FAILED = 0.05  # of the best speed, which a failure counts as
_PARAMETERS = {
    "objective": "regression",
    "learning_rate": 0.15,
    "num_leaves": 15,
    "min_data_in_leaf": 6,
    "lambda_l2": 5,
    "min_data_in_bin": 1,
    "max_bin": 31,
    "feature_fraction": 0.5,
    "num_threads": 1,  # OpenMP's idle threads would spin through the next timings
    "force_col_wise": True,
    "deterministic": True,
    "verbose": -1,
}


class RandomModel(CostModel):
    """Predicts uniformly in [0, `max_range`). `path` names a saved state to go on from."""

    def __init__(self, seed: int | None = None, path: FilePath | None = None, max_range: float = 100) -> None:
        self.max_range = max_range
        self._rng = Random(seed)
        if path is not None:
            self.load(path)

    def update(
        self, context: TuneContext, candidates: Sequence[MeasureCandidate], results: Sequence[RunnerResult]
    ) -> None:
        """Ignores the results."""

    def predict(self, context: TuneContext, candidates: Sequence[MeasureCandidate]) -> Floats:
        return np.array([self._rng.random() * self.max_range for _ in candidates])

    def save(self, path: FilePath) -> None:
        Path(path).write_text(json.dumps(self._rng.getstate()))

    def load(self, path: FilePath) -> None:
        version, state, gauss = json.loads(Path(path).read_text())
        self._rng.setstate((version, tuple(state), gauss))


class BoostedModel(CostModel):
    """Predicts a schedule's speed as a share of the best known for its task. One model can serve many workloads.

    The features end with an estimate of the speed, and the trees learn by what factor that is off. Until there are
    enough timings, or if LightGBM cannot be loaded, the estimate stands alone. `warm_start` yields earlier records,
    and is called at the first prediction.
    """

    def __init__(self, *, warm_start: Callable[[], Iterable[TuningRecord]] | None = None) -> None:
        self._warm_start = warm_start
        self._tasks: dict[str, Known] = {}
        self._features: WeakKeyDictionary[Schedule, list[float]] = WeakKeyDictionary()
        self._booster: Any = None
        self._samples = self._fitted_on = 0

    def update(
        self, context: TuneContext, candidates: Sequence[MeasureCandidate], results: Sequence[RunnerResult]
    ) -> None:
        for candidate, result in zip(candidates, results, strict=True):
            self._learn(candidate.sch, context.target, context.num_threads, candidate.fingerprint, result)

    def _learn(self, sch: Schedule, target: Target, threads: int, fingerprint: str, result: RunnerResult) -> None:
        known = self._tasks.setdefault(_task(sch.mod, target, threads), {})
        self._samples += fingerprint not in known
        known[fingerprint] = 1 / (result.corrected_seconds or math.inf), self._features_of(sch, target, threads)
        if len(known) > _MOST:
            middle = np.median([speed for speed, _ in known.values()])
            del known[next(mark for mark, (speed, _) in known.items() if speed <= middle)]

    def is_trained(self) -> bool:
        """Fits the trees first, if enough has been learnt since the last time."""
        warm_start, self._warm_start = self._warm_start, None
        for record in warm_start() if warm_start else ():
            with suppress(ValueError):  # a trace that this release refuses
                target, threads = resolve_target(record.target), record.threads or 1
                self._learn(record.schedule(), target, threads, record.fingerprint, record.result)
        if self._samples >= max(_FEWEST, min(_GROWTH * self._fitted_on, self._fitted_on + 256)):
            self._fit()
        return self._booster is not None

    def predict(self, context: TuneContext, candidates: Sequence[MeasureCandidate]) -> Floats:
        if not candidates:
            return np.ones(0)
        rows = np.array([self._features_of(each.sch, context.target, context.num_threads) for each in candidates])
        factors = np.exp(self._booster.predict(rows, num_threads=1)) if self.is_trained() else 1.0
        known = self._tasks.get(_task(context.workload, context.target, context.num_threads))
        return _calibrated(rows[:, -1], known) * factors

    def save(self, path: FilePath) -> None:
        """Writes the samples as JSON. Fitting them again is quick, and lets the model go on learning."""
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
        self._samples = sum(map(len, tasks.values()))

    def _features_of(self, sch: Schedule, target: Target, threads: int) -> list[float]:
        if sch not in self._features:
            self._features[sch] = features(sch, target, threads)
        return self._features[sch]

    def _fit(self) -> None:
        self._fitted_on = self._samples
        rows, labels, weights = [], list[float](), list[float]()
        for known in self._tasks.values():
            shares, estimates = _shares(known), np.array([row[-1] for _, row in known.values()])
            labels.extend(np.log(shares / _calibrated(estimates, known)))
            weights.extend(0.25 + shares)  # telling the fast apart matters most
            rows += [row for _, row in known.values()]
        if lightgbm := _lightgbm():
            data = lightgbm.Dataset(np.array(rows, dtype=np.float64), np.array(labels), weight=np.array(weights))
            self._booster = lightgbm.train(_PARAMETERS, data, _TREES)


def _task(workload: Workload, target: Target, threads: int) -> str:
    return f"{workload.key} {dict(workload.sizes)} {target.key} {threads}"


def _shares(known: Known) -> Floats:
    speeds = np.array([speed for speed, _ in known.values()])
    return np.asarray(np.maximum(speeds / (speeds.max() or 1), _FAILED))


def _calibrated(estimates: Floats, known: Known | None) -> Floats:
    """Estimated speeds as shares of a task's best. They count for less where its timings have not borne them out."""
    if not known:
        return estimates
    guessed, measured = np.log([row[-1] for _, row in known.values()]), np.log(_shares(known))
    spread = guessed - guessed.mean()
    power = np.clip((spread @ measured + _FAITH) / (spread @ spread + _FAITH), 0, 1)
    return np.asarray(estimates**power * np.exp(np.median(measured - power * guessed)))


@cache
def _lightgbm() -> ModuleType | None:
    try:
        import lightgbm
    except (ImportError, OSError) as error:
        message = "searching without the cost model, as LightGBM cannot load (%s): install OpenMP (libgomp1 or libomp)"
        logging.getLogger("tilewright").warning(message, error)
        return None
    return lightgbm
