"""The tuner's connection to the workers of one key."""

import asyncio
import concurrent.futures
import pickle
import time
import uuid
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from dask.base import annotate
from distributed import Client, Future, KilledWorker, Scheduler, Security

from tilewright.tasks.measure.device import Device
from tilewright.tasks.measure.health import MeasurementError
from tilewright.tasks.measure.remote.address import security_for
from tilewright.tasks.measure.remote.roster import Roster, read_roster, resource

T = TypeVar("T")

SILENCE = 15.0  # seconds without a heartbeat after which we give a worker up; Dask itself waits five minutes
POLL = 0.25
DEFAULT_WAIT = 5.0  # seconds for a worker to appear
MIN_CONNECT_WAIT = 2.0
_SPAN = "tilewright"  # the scheduler's account of our tasks
_TIDY_EVERY = 256  # calls
_BROKEN = (OSError, ValueError)  # Tornado raises the latter if a connection is reset just before its TLS handshake


@dataclass(frozen=True, slots=True)
class Lost:
    """Stands for the result of a call whose worker or scheduler went away."""

    message: str
    device: Device | None
    seconds: float


@dataclass
class _Lease:
    position: int
    device: Device
    task: Future[Any]
    outcome: concurrent.futures.Future[Any]
    started: float
    finished: float | None = None  # when the scheduler said so

    def is_stuck(self) -> bool:
        """Dask would run a call again and again, for as long as it cannot fetch the result."""
        if self.finished is None and self.task.done():
            self.finished = time.monotonic()
        return self.finished is not None and time.monotonic() > self.finished + SILENCE


class Fleet:
    """Raises `MeasurementError` if the scheduler or a compatible worker does not turn up within `wait` seconds."""

    def __init__(
        self, key: str, address: str, priority: int, wait: float | None, security: Security | None, *, builds: bool
    ) -> None:
        self.key, self.address, self.priority, self.wait = key, address, priority, wait or DEFAULT_WAIT
        self._builds, self._calls = builds, 0
        self._reachable: dict[str, bool] = {}  # by the worker's address
        self._client, self._clock_offset = _connect(address, security, max(self.wait, MIN_CONNECT_WAIT))
        self._disconnect = weakref.finalize(self, _disconnect, self._client)
        try:
            roster = self._wait_for_workers()
            self.device = next(iter(roster.usable.values()))
            if unlike := next((other for other in roster.usable.values() if not self._suits(other)), None):
                raise MeasurementError(
                    f"the workers of key {key!r} are not alike ({_describe(self.device)}; {_describe(unlike)}), "
                    "so their timings cannot be compared: give each kind of machine its own key"
                )
        except BaseException:
            self._disconnect()
            raise
        for reason in roster.refused:
            warnings.warn(f"a worker of key {key!r} is left out: {reason}", stacklevel=3)
        self.size = len(roster.usable)

    def close(self) -> None:
        self._tidy()
        self._disconnect()

    def call_all(self, calls: Sequence[Callable[[], T]], n_parallel: int | None) -> list[T | Lost]:
        """Makes each call on some worker, one call per worker and at most `n_parallel` at once.

        A call is tied to its worker. Dask would move it to the next one if that died, and a candidate that takes a
        whole machine down would then take down the fleet.
        """
        workers = self._members(self._wait_for_workers())
        waiting, done = deque(enumerate(calls)), dict[int, T | Lost]()
        leases: dict[str, _Lease] = {}
        polled = time.monotonic()
        try:
            while leases or (waiting and workers):
                while waiting and len(leases) < (n_parallel or len(workers)) and (free := workers.keys() - leases):
                    worker = self._least_busy(sorted(free))
                    leases[worker] = self._lease(worker, workers[worker], *waiting.popleft())
                concurrent.futures.wait([lease.outcome for lease in leases.values()], POLL, "FIRST_COMPLETED")
                if time.monotonic() - polled >= POLL:
                    workers, polled = self._members(self._roster_or_none()), time.monotonic()
                for worker, lease in list(leases.items()):
                    if lease.outcome.done() or worker not in workers or lease.is_stuck():
                        done[lease.position] = _end(leases.pop(worker), worker)
                        if isinstance(done[lease.position], Lost):
                            workers.pop(worker, None)
                            self._reachable.pop(worker, None)
        finally:
            for lease in leases.values():
                _release(lease)
        if self._calls >= _TIDY_EVERY:
            self._tidy()
        gone = Lost(f"the connection to every worker of key {self.key!r} was lost", None, 0.0)
        return [done.get(position, gone) for position in range(len(calls))]

    def _lease(self, worker: str, device: Device, position: int, call: Callable[[], object]) -> _Lease:
        self._calls += 1
        with annotate(span={"name": (_SPAN,), "ids": (_SPAN,)}):  # `distributed.span` would make one a call
            task = self._client.submit(
                call,
                key=f"tilewright-{uuid.uuid4().hex}",  # never an earlier call's result
                workers=[worker],
                resources={resource(self.key): 1},
                priority=self.priority,
                fifo_timeout="0 ms",
            )
        # Fetching the result can hang on a silent worker too, so it happens off this thread.
        loop: Any = self._client.loop
        outcome = asyncio.run_coroutine_threadsafe(_result_of(task), loop.asyncio_loop)
        return _Lease(position, device, task, outcome, time.monotonic())

    def _tidy(self) -> None:
        if self._calls:
            self._calls = 0
            self._ask("run_function", function=pickle.dumps(_forget_finished_tasks), args=pickle.dumps(()))

    def _least_busy(self, workers: list[str]) -> str:
        """Other tuners queue on the same workers."""
        if len(workers) == 1:
            return workers[0]
        queues = self._ask("processing") or {}
        return min(workers, key=lambda worker: len(queues.get(worker, ())))

    def _wait_for_workers(self) -> Roster:
        deadline = time.monotonic() + self.wait
        while True:
            roster = self._roster_or_none()
            if roster is None:
                raise MeasurementError(f"lost the Dask scheduler at {self.address}: start it again, and its workers")
            for worker, device in list(roster.usable.items()):
                if not self._is_reachable(worker):
                    del roster.usable[worker]
                    roster.refused.append(
                        f"the scheduler cannot connect to {device.host} at {worker}. "
                        "Open that port, or give `tilewright worker` a --port or --contact-address that is open"
                    )
            if roster.usable:
                return roster
            if roster.refused:
                raise MeasurementError(f"no usable worker has the key {self.key!r}: {roster.refused[0]}")
            if time.monotonic() >= deadline:
                known = f" (it has {', '.join(sorted(roster.other_keys))})" if roster.other_keys else ""
                raise MeasurementError(
                    f"no worker with the key {self.key!r} is on the scheduler{known}: "
                    f"start one with `tilewright worker {self.address} --key {self.key}`"
                )
            time.sleep(POLL)

    def _is_reachable(self, worker: str) -> bool:
        """One behind a firewall joins and takes tasks, but results go over a connection that the scheduler opens."""
        if worker not in self._reachable:
            answers = self._ask("broadcast", msg={"op": "identity"}, workers=[worker], on_error="ignore")
            self._reachable[worker] = bool(answers)
        return self._reachable[worker]

    def _roster_or_none(self) -> Roster | None:
        now = time.monotonic() + self._clock_offset
        identity = self._ask("identity", n_workers=-1)
        return identity and read_roster(identity["workers"], self.key, now - SILENCE, builds=self._builds)

    def _ask(self, question: str, **arguments: object) -> Any:
        """The scheduler's answer, or None if it is gone or silent. The client's own methods would wait for ever."""
        if self._client.status != "running":
            return None
        try:
            return self._client.sync(getattr(self._client.scheduler, question), callback_timeout=SILENCE, **arguments)
        except (*_BROKEN, RuntimeError, AttributeError):  # the last two if the client is closing under us
            return None

    def _members(self, roster: Roster | None) -> dict[str, Device]:
        usable = roster.usable if roster else {}
        return {worker: each for worker, each in usable.items() if self._reachable.get(worker) and self._suits(each)}

    def _suits(self, device: Device) -> bool:
        ours, theirs = ((d.machine, d.target, d.cores, d.gpu and d.gpu.machine) for d in (self.device, device))
        return self._builds or ours == theirs


def devices_at(address: str) -> dict[str, Device]:
    """A usable worker of each key."""
    client, clock_offset = _connect(address, None, DEFAULT_WAIT)
    scheduler: Any = client.scheduler
    try:
        workers = client.sync(scheduler.identity, callback_timeout=SILENCE, n_workers=-1)["workers"]
    except _BROKEN:
        raise MeasurementError(f"lost the Dask scheduler at {address}") from None
    finally:
        _disconnect(client)
    roster = partial(read_roster, workers, heard_since=time.monotonic() + clock_offset - SILENCE, builds=False)
    return {key: device for key in sorted(roster("").other_keys) for device in roster(key).usable.values()}


def _connect(address: str, security: Security | None, timeout: float) -> tuple[Client, float]:
    """A client, and how far the scheduler's clock is ahead of our monotonic one."""
    security = security_for(address, "client", security)
    try:
        client = Client(address, timeout=timeout, security=security, set_as_default=False)
        return client, client.run_on_scheduler(time.time) - time.monotonic()
    except _BROKEN as error:
        cause = error.__cause__ or error
        raise MeasurementError(
            f"cannot reach a Dask scheduler at {address} ({cause}): start `dask scheduler` there, "
            "or check the address and the certificates"
        ) from None


def _disconnect(client: Client) -> None:
    """Dask raises here whatever ended its attempts to reconnect, which would hide the run's own result or error."""
    try:
        client.close(2)
    except Exception:
        client.status = "closed"  # or its finalizer would try again


def _forget_finished_tasks(dask_scheduler: Scheduler) -> None:
    """A span keeps a record of every task that it has ever had."""
    if span := dask_scheduler.extensions["spans"].spans.get(_SPAN):
        span.groups = {group for group in span.groups if not group.done}
        if span.metadata:
            span.metadata["collections"].clear()


async def _result_of(task: Future[T]) -> T:
    result: T = await task
    return result


def _end(lease: _Lease, worker: str) -> Any:
    try:
        return lease.outcome.result(timeout=0)
    except (TimeoutError, KilledWorker, concurrent.futures.CancelledError, ConnectionError):
        message = f"the connection to {lease.device.host} ({worker}) was lost: the worker died or went silent"
        return Lost(message, lease.device, time.monotonic() - lease.started)
    finally:
        _release(lease)


def _release(lease: _Lease) -> None:
    lease.outcome.cancel()
    lease.task.release()


def _describe(device: Device) -> str:
    return f"{device.host} is {device.machine.cpu} with {device.cores} cores"
