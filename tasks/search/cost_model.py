"""The cost model's role, and a model that knows nothing."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from random import Random
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from tilewright.tasks.search.candidate import MeasureCandidate, RunnerResult
from tilewright.tasks.search.context import TuneContext

Floats: TypeAlias = NDArray[np.float64]
FilePath: TypeAlias = str | os.PathLike[str]


class CostModel(ABC):
    @abstractmethod
    def update(
        self, context: TuneContext, candidates: Sequence[MeasureCandidate], results: Sequence[RunnerResult]
    ) -> None:
        """Learns from a batch."""

    @abstractmethod
    def predict(self, context: TuneContext, candidates: Sequence[MeasureCandidate]) -> Floats:
        """A score for each candidate. Higher means faster."""

    def is_trained(self) -> bool:
        """Whether predictions are worth making schedules for."""
        return True

    def save(self, path: FilePath) -> None:
        raise NotImplementedError(f"{type(self).__name__} cannot be saved")

    def load(self, path: FilePath) -> None:
        raise NotImplementedError(f"{type(self).__name__} cannot be loaded")


def is_trained(model: CostModel | None) -> bool:
    """Users' models need not derive from ours."""
    return model is not None and getattr(model, "is_trained", lambda: True)()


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
