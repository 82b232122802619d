"""The time and trials that a run's tasks share, and when each has had enough."""

import math
import threading
import time

from tilewright.tasks.search.context import TuneContext
from tilewright.tasks.search.stages import Ending

_LONGEST_ROUND = 30.0  # seconds: at most this much is lost to a crash
_FIRST_ROUND = 8  # trials, before their cost is known
_WIND_DOWN = 0.3  # closing the run and leaving the process


class Budget:
    """`began` is when the run would have begun, had it never paused. Loops on several devices may share one."""

    def __init__(
        self, began: float, seconds: float | None, trials: int | None, early_stopping: int | None, overtime: float
    ) -> None:
        self.began, self.deadline = began, began + (math.inf if seconds is None else seconds)
        self.overtime = overtime  # seconds past the deadline in which a task may still get its first trial
        self.is_shared = seconds is not None or trials is not None
        self.trials_left, self.early_stopping = math.inf if trials is None else trials, early_stopping or math.inf
        self._had_trials = self.trials_left > 0  # a run that asks for none wants only its final comparisons
        self.stopping = threading.Event()
        self._reserved: dict[object, float] = {}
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

    @property
    def is_spent(self) -> bool:
        return self.stopping.is_set() or self.trials_left <= 0 or self.seconds_to_search <= -self.overtime

    def reserve(self, task: object, seconds: float) -> None:
        """Holds time back for a task's, or a whole model's, final comparison."""
        with self._lock:
            self._reserved[task] = seconds

    def release(self, task: object) -> None:
        with self._lock:
            self._reserved.pop(task, None)

    def claim(self, wanted: int) -> int:
        """Takes up to `wanted` of the shared trials."""
        with self._lock:
            granted = int(max(0, min(wanted, self.trials_left)))
            self.trials_left -= granted
            return granted

    def room(self, task: TuneContext) -> int:
        """How many trials the task's next round may hold. When none, its `ending` says why."""
        affordable = self._affordable(task)
        wants_a_turn = self._had_trials and task.max_trials != 0
        first_round = min(affordable, self.trials_left) if wants_a_turn else affordable
        limits: dict[Ending, float] = {
            "interrupted": 0 if self.stopping.is_set() else math.inf,
            "unreached": math.inf if task.trials else first_round,
            "trials": min(math.inf if task.max_trials is None else task.max_trials - task.trials, self.trials_left),
            "early stopping": self.early_stopping - task.trials_without_gain,
            "time": affordable,
        }
        task.ending = task.ending or next((ending for ending, room in limits.items() if room <= 0), None)
        return 0 if task.ending else int(min(limits.values()))

    def _affordable(self, task: TuneContext) -> int:
        left = self.seconds_to_search
        if not task.trials and left < math.inf:  # the first guess alone, since all tasks need a winner
            return int(left > -self.overtime)
        if left <= task.seconds_per_trial:
            return 0
        if not task.seconds_per_trial:
            return _FIRST_ROUND
        return max(1, int(min(left / 2, _LONGEST_ROUND) / task.seconds_per_trial))  # half is kept, as costs vary
