"""The time and trials that a run's workloads share."""

import math
import threading
import time

from tilewright.tasks.tuning.settings import TuneSettings

_LONGEST_ROUND = 30.0  # seconds: at most this much is lost to a crash
_WIND_DOWN = 0.3  # closing the run and leaving the process


class Budget:
    """`spent` is what earlier attempts at the run took, and `owed` a least time for this one."""

    def __init__(self, settings: TuneSettings, started_at: float, spent: float, owed: float) -> None:
        self.began = started_at - spent
        self.deadline = math.inf if settings.time is None else started_at + max(settings.time - spent, owed)
        self.grace = 0.0 if settings.time is None else 0.6 * max(5.0, 0.1 * settings.time)
        self.is_shared = settings.time is not None or settings.total_trials is not None
        self.trials_left = math.inf if settings.total_trials is None else settings.total_trials
        self.stopping = threading.Event()
        self._reserved: dict[int, float] = {}
        self._lock = threading.Lock()

    @property
    def elapsed(self) -> float:
        return time.time() - self.began

    @property
    def seconds_left(self) -> float:
        return self.deadline - time.time()

    @property
    def seconds_to_search(self) -> float:
        with self._lock:
            return self.seconds_left - _WIND_DOWN - sum(self._reserved.values())

    def reserve(self, task: int, seconds: float) -> None:
        """Holds time back for a task's final comparison."""
        with self._lock:
            self._reserved[task] = seconds

    def spend(self, trials: int) -> None:
        with self._lock:
            self.trials_left -= trials

    def claim(self, wanted: int) -> int:
        """Takes up to `wanted` of the shared trials."""
        with self._lock:
            granted = int(max(0, min(wanted, self.trials_left)))
            self.trials_left -= granted
            return granted

    def affordable(self, seconds_each: float) -> int:
        """How many trials of that cost the next round may have. Half the time left is kept, as costs vary."""
        left = self.seconds_to_search
        return max(1, int(min(left / 2, _LONGEST_ROUND) / seconds_each)) if left > seconds_each else 0
