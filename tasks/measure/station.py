"""One machine's place for timing: a worker process, replaced when it dies, and what it has seen of each task."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Any

from tilewright.kernels.errors import InputError
from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.kernels.platform.timing_lock import timing_alone
from tilewright.tasks.measure.device import local_device
from tilewright.tasks.measure.drift import History
from tilewright.tasks.measure.jobs import Assignment
from tilewright.tasks.measure.records import CandidateError, MeasureResult
from tilewright.tasks.measure.sampling import Lap, Samples, Timing, mostly_disturbed
from tilewright.tasks.measure.workers.process import START_LIMIT, Worker, WorkerDiedError

CALLS_PER_WORKER = 2000  # every loaded kernel leaves a few kilobytes behind

RACE_SAMPLE_MS = 3.0
RACE_SECONDS = 2.5  # for all rounds, if the fewest allow
RACE_ROUNDS = range(5, 31)
RACE_PLACEMENTS = 5  # where arrays fall in physical memory is luck, and worth several percent


def run_limit(assignment: Assignment, timing: Timing, best: float = math.inf) -> float:
    """The time limit if the user set none: ample for naive code at first, and tighter once a good kernel is known."""
    call = min(assignment.flops / 2e8 + assignment.tensor_bytes / 5e7, 20 * best)
    calls = 3 if timing.adaptive else 1 + timing.number * timing.repeat
    checking = 5 + assignment.tensor_bytes / 5e7
    return float(math.ceil(checking + calls * call + 4 * timing.repeat * timing.min_repeat_ms / 1e3))


class Station:
    """A result's `all_cost` here is the run's wall time alone. An assignment that cannot work raises `InputError`."""

    def __init__(self) -> None:
        self._worker = _new_worker()
        self._selected: str | None = None
        self._control: bytes | None = None  # the one that the worker holds
        self._history = lru_cache(maxsize=1024)(lambda token, cold: History())

    def close(self) -> None:
        self._worker.stop()

    def measure(self, assignment: Assignment, kernel: bytes, timing: Timing, timeout: float | None) -> MeasureResult:
        history = self._history(assignment.token, timing.cold)
        limit = timeout or run_limit(assignment, timing, history.best)
        with timing_alone():
            if self._worker.calls >= CALLS_PER_WORKER:
                self._worker.stop()
            started = time.monotonic()
            try:
                self._select(assignment)
                self._hand_over_control(assignment, history, timing)
                started = time.monotonic()
                samples: Samples = self._call(limit, "measure", kernel, timing, history.best, history.usual, limit)
            except CandidateError as error:
                return _failure(error, time.monotonic() - started, limit)
        return _success(history.add(kernel, samples) if timing.adaptive else samples, time.monotonic() - started)

    def compare(
        self, assignment: Assignment, kernels: Sequence[bytes], timing: Timing, timeout: float | None
    ) -> list[MeasureResult]:
        """Times `kernels` in turns, in a fresh process. If one fails, the others start again without it."""
        timing = Timing(1, 1, RACE_SAMPLE_MS, timing.cold, adaptive=True)
        limit = timeout or run_limit(assignment, timing)
        results: dict[int, MeasureResult] = {}
        with timing_alone():
            while entrants := {i: kernel for i, kernel in enumerate(kernels) if i not in results}:
                results |= self._race(assignment, entrants, timing, limit)
        return [results[position] for position in range(len(kernels))]

    def _race(
        self, assignment: Assignment, entrants: dict[int, bytes], timing: Timing, limit: float
    ) -> dict[int, MeasureResult]:
        """The results of all entrants, or of the first that fails."""
        if self._worker.calls:
            self._worker.stop()
        order, started = list(entrants), time.monotonic()
        laps: dict[int, list[Lap]] = {entrant: [] for entrant in order}
        entrant = order[0]
        try:
            self._select(assignment)
            round_seconds = 0.0
            for entrant in order:
                round_seconds += self._call(limit, "enter", entrant, entrants[entrant], timing)
            rounds = min(max(int(RACE_SECONDS / round_seconds), RACE_ROUNDS[0]), RACE_ROUNDS[-1])
            for number in range(rounds):
                if number and number % math.ceil(rounds / RACE_PLACEMENTS) == 0:
                    self._call(START_LIMIT, "move_arguments")
                first = number % len(order)  # nobody always follows the same rival
                for entrant in order[first:] + order[:first]:
                    laps[entrant].append(self._turn(entrant, limit))
            for entrant in order:
                self._call(limit, "leave", entrant)
        except CandidateError as error:
            return {entrant: _failure(error, time.monotonic() - started, limit)}
        cost = (time.monotonic() - started) / len(order)
        return {
            entrant: _success(Samples([lap.net for lap in taken], mostly_disturbed(taken)), cost)
            for entrant, taken in laps.items()
        }

    def _turn(self, entrant: int, limit: float) -> Lap:
        lap: Lap = self._call(limit, "turn", entrant)
        if lap.disturbed:
            lap = min(lap, self._call(limit, "turn", entrant), key=lambda each: each.net)
        return lap

    def _select(self, assignment: Assignment) -> None:
        """Has a live worker set up the task's inputs and reference, which no candidate's time limit pays for."""
        if not self._worker.alive:
            self._worker.stop()
            self._worker, self._selected = _new_worker(), None
        if self._selected == assignment.token:
            return
        self._selected = self._control = None
        try:
            self._worker.call("select", assignment, timeout=START_LIMIT + assignment.tensor_bytes / 1e6)
        except InputError:
            raise
        except Exception as error:
            cause = f"the worker {error}" if isinstance(error, WorkerDiedError) else repr(error)
            message = f"setting up the inputs and the reference failed: {cause}"
            raise CandidateError(MeasureErrorNo.UNKNOWN_ERROR, message) from error
        self._selected = assignment.token

    def _hand_over_control(self, assignment: Assignment, history: History, timing: Timing) -> None:
        """No candidate pays for loading the control, or is blamed if that fails."""
        if history.control == self._control:
            return
        if history.control is not None:
            with suppress(CandidateError):
                self._call(run_limit(assignment, timing, history.usual), "keep_as_control", history.control)
                self._control = history.control
                return
        history.control = self._selected = None
        self._select(assignment)

    def _call(self, limit: float, method: str, *arguments: object) -> Any:
        try:
            return self._worker.call(method, *arguments, timeout=limit)
        except CandidateError:
            raise
        except TimeoutError:
            message = f"timeout: the run took more than run_timeout = {limit:g} s"
            raise CandidateError(MeasureErrorNo.RUN_TIMEOUT, message) from None
        except WorkerDiedError as death:
            raise CandidateError(MeasureErrorNo.RUNTIME_DEVICE, f"the kernel's process {death}") from None
        except Exception as error:
            raise CandidateError(MeasureErrorNo.UNKNOWN_ERROR, f"{type(error).__name__}: {error}") from error


def _new_worker() -> Worker:
    return Worker("tilewright.tasks.measure.workers.timing:Timer")


def _success(samples: Samples, cost: float) -> MeasureResult:
    costs, noisy, drift, _ = samples
    error_no, device = MeasureErrorNo.NO_ERROR, local_device()
    return MeasureResult(costs, error_no, "", cost, time.time(), device=device, drift=drift, noisy=noisy)


def _failure(error: CandidateError, cost: float, limit: float) -> MeasureResult:
    cost = limit if error.error_no == MeasureErrorNo.RUN_TIMEOUT else cost
    return MeasureResult.failure(error.error_no, error.message, cost, local_device())
