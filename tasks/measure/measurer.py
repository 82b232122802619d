"""Building and running in batches, with a tally of the best and of the failures."""

import math
import statistics
import sys
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from tilewright.kernels.errors import InputError
from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.tasks.measure.records import MeasureInput, MeasureResult, MeasureTask
from tilewright.tasks.measure.stages import Closing, ProgramBuilder, ProgramRunner


class MeasureCallback(ABC):
    @abstractmethod
    def callback(self, policy: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        """Called after each batch."""


class PythonBasedMeasureCallback(MeasureCallback):
    """Wraps a function of `(policy, inputs, results)`."""

    def __init__(self, function: Callable[[Any, Sequence[MeasureInput], Sequence[MeasureResult]], object]) -> None:
        self.function = function

    def callback(self, policy: Any, inputs: Sequence[MeasureInput], results: Sequence[MeasureResult]) -> None:
        self.function(policy, inputs, results)


class ProgramMeasurer(Closing):
    """A builder and a runner. `verbose` 1 prints a line per batch to stderr, and 2 a line per result."""

    def __init__(
        self,
        builder: ProgramBuilder,
        runner: ProgramRunner,
        callbacks: Iterable[MeasureCallback] | None = None,
        verbose: int = 1,
        max_continuous_error: int | None = -1,
    ) -> None:
        self.builder, self.runner, self.callbacks = builder, runner, list(callbacks or ())
        self._verbose = verbose
        unset = max_continuous_error is None or max_continuous_error < 0
        self.max_continuous_error = 150 if unset else max_continuous_error or 0
        self.reset()

    def reset(self) -> None:
        self.ct = self.error_ct = 0
        self.best_flops: dict[str, float] = defaultdict(float)
        self.best_state: dict[str, Any] = {}
        self.best_ct: dict[str, int] = {}
        self.has_valid: set[str] = set()
        self._best_cost: dict[str, float] = {}
        self._alarmed = False

    @property
    def verbose(self) -> int:
        """The caller's setting, or 2 while a long run of failures lasts."""
        return 2 if self._alarmed else self._verbose

    @verbose.setter
    def verbose(self, level: int) -> None:
        self._verbose = level

    def silent_measure(self, task: MeasureTask, inputs: Sequence[MeasureInput]) -> list[MeasureResult]:
        """Builds and runs, and keeps no tally."""
        return self.runner.run(inputs, self.builder.build(inputs, 0), 0)

    def measure(
        self, task: MeasureTask, policy: Any, inputs: Sequence[MeasureInput], batch_size: int = -1
    ) -> list[MeasureResult]:
        if batch_size == -1:
            batch_size = 2 * self.builder.n_parallel
        if batch_size < 1:
            raise InputError(f"batch_size must be at least 1, or -1 for the default, not {batch_size}")
        results = []
        for start in range(0, len(inputs), batch_size):
            batch = list(inputs[start : start + batch_size])
            batch_results = self.silent_measure(task, batch)
            for candidate, result in zip(batch, batch_results, strict=True):
                self._tally(task, candidate, result)
            if self.verbose:
                print(f"{self.ct} measured, the last {self.error_ct} failed", file=sys.stderr)
            for callback in self.callbacks:
                callback.callback(policy, batch, batch_results)
            self._alarmed = self.error_ct > self.max_continuous_error
            if self._alarmed:
                last = batch_results[-1].error_msg
                warnings.warn(f"{self.error_ct} candidates in a row have failed, the last with: {last}", stacklevel=2)
            results += batch_results
        return results

    def close(self) -> None:
        self.builder.close()
        self.runner.close()

    def _tally(self, task: MeasureTask, candidate: MeasureInput, result: MeasureResult) -> None:
        if result.error_no == MeasureErrorNo.NO_ERROR:
            key, cost = candidate.task.workload_key, statistics.fmean(result.costs)
            self.error_ct, self._alarmed = 0, False
            self.has_valid.add(key)
            if cost < self._best_cost.get(key, math.inf):  # ranks as the rate does, and also without an operation count
                self._best_cost[key] = cost
                self.best_flops[key] = max(task.flop_count or 0, 0) / cost
                self.best_state[key], self.best_ct[key] = candidate.state, self.ct
        else:
            self.error_ct += 1
        if self.verbose >= 2:
            print(f"candidate {self.ct}: {result}\n{candidate.state}", file=sys.stderr)
        self.ct += 1
