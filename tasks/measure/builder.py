"""Compiles candidates in worker processes on this machine."""

import sys
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from multiprocessing.connection import wait
from typing import Any, NamedTuple

from tilewright.kernels.errors import InputError
from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.kernels.platform.cores import available_memory, usable_cores
from tilewright.kernels.platform.timing_lock import between_timings
from tilewright.tasks.measure.files import save_built
from tilewright.tasks.measure.jobs import BuildJob, Built
from tilewright.tasks.measure.measurer import ProgramBuilder, check_timeout, print_marks
from tilewright.tasks.measure.records import BuildResult, CandidateError, MeasureInput, blamed_on
from tilewright.tasks.measure.workers.process import START_LIMIT, Worker, WorkerDiedError

BUILDS_PER_WORKER = 1000  # LLVM keeps some memory from every compile
WORKER_BYTES = 256 << 20


class JobBuilder(ProgramBuilder):
    """What the local and the remote builder share: candidates become jobs, and what comes back becomes files."""

    def __init__(self, timeout: float | None) -> None:
        self.timeout = check_timeout(timeout)

    @abstractmethod
    def build_jobs(self, jobs: Sequence[BuildJob]) -> list[Built]: ...

    def build(self, inputs: Sequence[MeasureInput], verbose: int = 1) -> list[BuildResult]:
        jobs, outcomes = {}, {}
        for position, candidate in enumerate(inputs):
            try:
                with blamed_on(MeasureErrorNo.INSTANTIATION_ERROR, "the candidate has no usable trace"):
                    jobs[position] = BuildJob.of(candidate, self.timeout)
            except CandidateError as error:
                outcomes[position] = Built(b"", error.error_no, error.message, 0.0)
        outcomes |= zip(jobs, self.build_jobs(list(jobs.values())), strict=True)
        results = []
        for position, candidate in enumerate(inputs):
            built = outcomes[position]
            filename = "" if built.error_no else save_built(built.content)
            results.append(BuildResult(filename, candidate.task.args, built.error_no, built.error_msg, built.time_cost))
        print_marks("built", results, verbose)
        return results


class _Started(NamedTuple):
    position: int
    at: float
    timeout: float


class LocalBuilder(JobBuilder):
    """Builds up to `n_parallel` candidates at once (default: one per core, as far as memory allows).

    `timeout` is per candidate; None scales it with the workload. `build_func(schedule, target)` replaces the compiler.
    """

    def __init__(
        self,
        timeout: float | None = 15,
        n_parallel: int | None = None,
        build_func: str | Callable[..., Any] = "default",
    ) -> None:
        super().__init__(timeout)
        if n_parallel is None:
            n_parallel = max(1, min(usable_cores(), available_memory() // WORKER_BYTES))
        if n_parallel < 1:
            raise InputError(f"n_parallel must be at least 1, not {n_parallel}")
        self.n_parallel, self.build_func = n_parallel, build_func
        self._pickled_build_func = _pickled(build_func)
        self._workers: list[Worker] = []
        self._hire()

    def build_jobs(self, jobs: Sequence[BuildJob]) -> list[Built]:
        with between_timings():
            try:
                return self._build_all(jobs)
            except BaseException:
                self.close()  # they are still at work on this batch
                raise

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    def _hire(self) -> None:
        for worker in self._workers:
            if not worker.alive or worker.calls >= BUILDS_PER_WORKER:
                worker.stop()
        self._workers = [worker for worker in self._workers if worker.alive]
        while len(self._workers) < self.n_parallel:
            self._workers.append(_new_worker())

    def _build_all(self, jobs: Sequence[BuildJob]) -> list[Built]:
        self._hire()
        waiting, done = deque(enumerate(jobs)), dict[int, Built]()
        busy: dict[Worker, _Started] = {}
        while waiting or busy:
            for slot, worker in enumerate(self._workers):
                if waiting and worker not in busy:
                    if not worker.alive:
                        worker = self._workers[slot] = _new_worker()
                    position, job = waiting.popleft()
                    try:
                        self._start(worker, job)
                        busy[worker] = _Started(position, time.monotonic(), job.timeout)
                    except CandidateError as error:
                        done[position] = Built(b"", error.error_no, error.message, 0.0)
            for worker in _finished_or_late(busy):
                started = busy.pop(worker)
                done[started.position] = _collect(worker, started)
        for worker in self._workers:  # one that is still importing would disturb the timing that follows
            if worker.alive:
                _settle(worker)
        return [done[position] for position in range(len(jobs))]

    def _start(self, worker: Worker, job: BuildJob) -> None:
        try:
            with blamed_on(MeasureErrorNo.COMPILE_HOST, "the build worker did not start"):
                if self._pickled_build_func is not None and not worker.calls:
                    worker.call("use", self._pickled_build_func, sys.path, timeout=START_LIMIT)
                worker.send("build", job)
        except CandidateError:
            worker.stop()
            raise


def _new_worker() -> Worker:
    return Worker("tilewright.tasks.measure.workers.compiling:Compiler")


def _settle(worker: Worker) -> None:
    try:
        worker.wait_until_ready()
    except WorkerDiedError:
        return  # it is replaced before the next batch


def _finished_or_late(busy: dict[Worker, _Started]) -> list[Worker]:
    if not busy:
        return []
    deadlines = {worker: started.at + started.timeout for worker, started in busy.items()}
    ready = wait([worker.connection for worker in busy], max(0.0, min(deadlines.values()) - time.monotonic()))
    return [worker for worker in busy if worker.connection in ready or deadlines[worker] <= time.monotonic()]


def _collect(worker: Worker, started: _Started) -> Built:
    elapsed = time.monotonic() - started.at
    try:
        return Built(worker.receive(0), MeasureErrorNo.NO_ERROR, "", elapsed)
    except CandidateError as error:
        return Built(b"", error.error_no, error.message, elapsed)
    except WorkerDiedError as death:
        return Built(b"", MeasureErrorNo.COMPILE_HOST, f"the build worker {death}", elapsed)
    except TimeoutError:
        message = f"timeout: the build took more than build_timeout = {started.timeout:g} s"
        return Built(b"", MeasureErrorNo.BUILD_TIMEOUT, message, started.timeout)


def _pickled(build_func: str | Callable[..., Any]) -> bytes | None:
    if build_func == "default":
        return None
    if not callable(build_func):
        raise InputError(f'unknown build_func {build_func!r}: pass "default" or a function of (schedule, target)')
    import cloudpickle  # takes lambdas and a notebook's functions too

    return bytes(cloudpickle.dumps(build_func))
