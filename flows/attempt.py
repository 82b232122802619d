"""One attempt at a flow run. It makes tasks of the stages, hears a Cancel, and ends as the store says that it did.

The tuning never waits for the server, which only a background thread talks to. Nothing is cached or persisted: the
store is the only checkpoint, so a retry skips what it finds there.
"""

import itertools
import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import copy_context
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import httpx
from prefect import Task, task
from prefect.cache_policies import NO_CACHE
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.objects import State, TaskRun
from prefect.context import FlowRunContext
from prefect.events import emit_event
from prefect.events.clients import NullEventsClient, PrefectEventsClient
from prefect.events.worker import EventsWorker
from prefect.exceptions import Abort, ObjectNotFound
from prefect.logging import get_run_logger
from prefect.states import Cancelled, Failed, Running

from tilewright.flows.artifacts import Publisher
from tilewright.flows.connection import TAG, impatient_client, prefect_settings
from tilewright.flows.outcome import Receipt, conclude, settle, state_of
from tilewright.flows.server import served_login
from tilewright.kernels.errors import InputError
from tilewright.storage.records import Run
from tilewright.storage.store import Store
from tilewright.tasks.measure.health import MeasurementError
from tilewright.tasks.search.stages import TuningStage
from tilewright.tasks.tuning.status import ActiveRun

T = TypeVar("T")

ATTEMPT_ENDED = "tilewright.night.ended"  # an event
RETRY_DELAYS = [1.0, 4.0]
MAX_TASKS = 4000  # beyond this the UI's run page becomes unusable
_POLL_SECONDS = 5.0
_LONGEST_OUTAGE = 3600.0  # that a run of a work pool sits out, for there is no `serve` to report its end
_EXPECTED = (InputError, MeasurementError, OSError)  # their messages say it all


class Attempt:
    """Made inside a flow. `name` is the run's in the store, and `prefix` the suite's name, or else the flow's."""

    def __init__(self, name: str, prefix: str) -> None:
        context = FlowRunContext.get()
        assert context is not None and context.flow_run is not None
        self.name, self.flow_run, self.log = name, context.flow_run, get_run_logger()
        self.publisher = Publisher(self.flow_run.id, prefix, self.log)
        self.signal: int | None = None  # that ended it
        self.error: Exception | None = None  # likewise
        self.server_away = False
        self._login = served_login()
        self._tasks_left = itertools.count(MAX_TASKS, -1)
        self._thread = threading.current_thread()
        self._run: ActiveRun | None = None
        self.cancelled = self._interrupt_due = self._interruptible = False
        self._polling = threading.Lock()
        self._stages: set[str] = set()

    def conduct(
        self, store: Store, work: Callable[[ActiveRun], object], suite: Path | None = None, *, night: bool = False
    ) -> Run:
        """Does the work as a run of the store, then all that follows it. Returns the run's last row.

        The people whom `suite` names hear of its end. A `night` becomes that suite's latest, and writes its report.
        """
        flow_run, prefix = self.flow_run, self.publisher.prefix
        receipt = Receipt(
            flow_run=flow_run.id,
            attempt=flow_run.run_count,
            store=store.path,
            run=self.name,
            prefix=prefix,
            suite=suite,
        )
        self.publisher.show_start()
        with self._watching(), ExitStack() as stack:
            try:
                with ActiveRun(store, self.name, suite=prefix if night else "") as self._run:
                    stack.enter_context(receipt.held())
                    try:
                        with self._interrupts(allowed=True):
                            work(self._run)
                    finally:
                        self._poll_now()
            except KeyboardInterrupt:
                pass
            except Exception as error:
                self.error = error
                self._log_fault(error)
            outcome = self._run.record if self._run else Run(run=self.name, status="failed", message=str(self.error))
            outcome = conclude(store, outcome, receipt, self.publisher, recorded=self._run is not None)
            self._poll_now()
        return outcome

    def final_state(self, outcome: Run, data: object = None) -> State[Any]:
        """What the flow returns. With no server to take it, the flow leaves its end to `settle`."""
        deadline = time.monotonic() + _LONGEST_OUTAGE
        while self.server_away and self.flow_run.work_queue_id and not self.signal and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self._poll_now()
        if self.server_away:
            raise Abort("the Prefect server is away")  # any other way out spends minutes on trying to report a state
        # Prefect holds its own events back from automations, for 15 minutes, if a run began soon after it was
        # scheduled. The one for lost runs would go on expecting heartbeats, and crash a prompt Retry.
        tag = {"prefect.resource.id": f"prefect.tag.{TAG}", "prefect.resource.role": "tag"}
        emit_event(ATTEMPT_ENDED, {"prefect.resource.id": f"prefect.flow-run.{self.flow_run.id}"}, related=[tag])
        return said_once(state_of(outcome.status, outcome.message, data))

    def stage(self, stage: TuningStage, work: Callable[[], T], /) -> T:
        """The run's `StageWrapper`. In a very long run, or with no server, a stage gets a task only if it fails."""
        if self.server_away or next(self._tasks_left) <= 0:
            with suppress(Exception), self._interrupts(allowed=True):
                return work()
        results: list[T] = []  # kept from Prefect, which would walk through every candidate in a result
        errors: list[BaseException] = []

        def body() -> State[Any] | None:
            try:
                with self._interrupts(allowed=True):
                    results.append(work())
            except BaseException as error:
                errors.append(error)
                if not isinstance(error, Exception):
                    return Cancelled(message="The run was stopped.")
                return Failed(message=str(error), data=error)
            return None

        self._stages.add(stage.name)
        with self._interrupts(allowed=False):  # inside Prefect's own code, one would make the task Crashed
            _task(stage.name)(str(stage), body, return_state=True)
        if not results:
            self._log_fault(errors[-1])
            raise errors[-1]
        return results[0]

    def _log_fault(self, error: BaseException) -> None:
        if isinstance(error, Exception) and not isinstance(error, _EXPECTED):
            self.log.error("%s", error, exc_info=error)

    @contextmanager
    def _interrupts(self, *, allowed: bool) -> Iterator[None]:
        """One that comes while they are not allowed is raised as soon as they are."""
        if threading.current_thread() is not self._thread:
            yield
            return
        outer, self._interruptible = self._interruptible, allowed
        try:
            self._interrupt_if_due()
            yield
        finally:
            self._interruptible = outer
        self._interrupt_if_due()

    def _interrupt_if_due(self) -> None:
        if self._interrupt_due and self._interruptible:
            self._interrupt_due = False
            raise KeyboardInterrupt

    def _on_signal(self, number: int, _: object) -> None:
        if not (self.cancelled and self.signal == number):  # after a Cancel, a work pool sends one as well as we do
            self.signal, self._interrupt_due = number, True
            self._interrupt_if_due()

    @contextmanager
    def _watching(self) -> Iterator[None]:
        on_main_thread, ended = self._thread is threading.main_thread(), threading.Event()

        def watch() -> None:
            with impatient_client() as client:
                while not ended.wait(min(_POLL_SECONDS, prefect_settings().runner.poll_frequency)):
                    self._poll(client)
                    if self.cancelled and not self.signal and not ended.is_set():
                        if on_main_thread:
                            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)
                        else:
                            self.signal, self._interrupt_due = signal.SIGTERM, True

        with ExitStack() as stack:
            for number in (signal.SIGINT, signal.SIGTERM) if on_main_thread else ():
                stack.callback(signal.signal, number, signal.signal(number, self._on_signal))
            if prefect_settings().api.key is None:
                # Events that it cannot send wait in it for the next. By default each would hold up the exit for 7 s.
                EventsWorker.set_client_override(PrefectEventsClient, reconnection_attempts=2)
            for name in ("prefect.task_runs", "prefect.flow_runs"):
                logging.getLogger(name).addFilter(self._is_worth_logging)
            stack.callback(logging.getLogger("prefect.task_runs").removeFilter, self._is_worth_logging)
            observer = logging.getLogger("prefect.FlowRunSuspendingObserver")  # takes an outage with a traceback
            stack.callback(observer.setLevel, observer.level)
            observer.setLevel(logging.ERROR)
            stack.callback(self._restore_prefect)
            with impatient_client() as client, suppress(httpx.HTTPError):
                settle(client)
            watcher = threading.Thread(target=copy_context().run, args=[watch], name="tilewright-watch", daemon=True)
            watcher.start()
            stack.callback(watcher.join)
            stack.callback(ended.set)
            yield

    def _restore_prefect(self) -> None:
        EventsWorker.set_client_override(None)
        if not self.server_away:  # or Prefect's last line would hold up the exit for a minute
            logging.getLogger("prefect.flow_runs").removeFilter(self._is_worth_logging)

    def _is_worth_logging(self, record: logging.LogRecord) -> bool:
        """A task's state says what became of it, and the run's says why it failed."""
        if getattr(record, "flow_run_id", None) != str(self.flow_run.id):
            return True
        if self.server_away:
            record.send_to_api = False
        return getattr(record, "task_name", None) not in self._stages

    def _poll_now(self) -> None:
        with impatient_client() as client:
            self._poll(client)

    def _poll(self, client: SyncPrefectClient) -> None:
        if self._login is not None and served_login() != self._login:  # anybody may have its port by now
            self.server_away = True
            EventsWorker.set_client_override(NullEventsClient)
            return
        try:
            with self._polling, suppress(ObjectNotFound):
                state = client.read_flow_run(self.flow_run.id).state
                if state and (state.is_cancelling() or state.is_cancelled()) and self._run is not None:
                    self.cancelled = self._run.cancelled = True
                elif state and state.is_crashed():  # for heartbeats that the server missed while it was away
                    client.set_flow_run_state(self.flow_run.id, Running(), force=True)
                self.publisher.flush(client)
            self.server_away = False
        except httpx.HTTPError:
            self.server_away = True


def said_once(state: State[Any]) -> State[Any]:
    """For a flow to return. Prefect's engine raises a state that is no success, and would log it with a traceback."""
    for name in () if state.is_completed() else ("prefect.flow_runs", "prefect.engine"):
        logging.getLogger(name).addFilter(lambda line: not line.exc_info or str(line.exc_info[1]) != state.message)
    return state


@cache
def _task(name: str) -> Task[[str, Callable[[], State[Any] | None]], State[Any] | None]:
    @task(
        name=name,
        task_run_name="{label}",
        cache_policy=NO_CACHE,
        persist_result=False,
        retries=len(RETRY_DELAYS),
        retry_delay_seconds=RETRY_DELAYS,
        retry_condition_fn=_may_pass,
    )
    def stage(label: str, body: Callable[[], State[Any] | None]) -> State[Any] | None:
        return body()

    return stage


def _may_pass(task: Task[..., Any], task_run: TaskRun, state: State[Any]) -> bool:
    """Disks, networks and processes recover by themselves; a wrong expression or a bug does not."""
    return isinstance(state.data, OSError)
