"""The on-demand tuning flow, `tilewright.flows.tune.tune`."""

import socket
from collections.abc import Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, cast

import httpx
from prefect import flow, get_client, runtime
from prefect.client.schemas.filters import DeploymentFilter, DeploymentFilterTags, FlowFilter, FlowFilterName
from prefect.client.schemas.objects import FlowRun, State
from prefect.context import FlowRunContext
from prefect.events.worker import EventsWorker
from prefect.exceptions import Abort
from prefect.flow_engine import run_flow
from prefect.settings import PREFECT_CLIENT_MAX_RETRIES, PREFECT_FLOWS_HEARTBEAT_FREQUENCY, temporary_settings
from prefect.states import Completed, Failed, Pending

from tilewright.flows.artifacts import Publisher
from tilewright.flows.environment import HEARTBEAT_SECONDS, TAG
from tilewright.flows.request import Request
from tilewright.flows.stages import StageTasks
from tilewright.kernels.version import __version__
from tilewright.storage.store import Store
from tilewright.storage.wording import count
from tilewright.tasks.tuning.events import Listener, Notice
from tilewright.tasks.tuning.result import RunResult
from tilewright.tasks.tuning.settings import TuneSettings


@dataclass
class _Caller:
    """What passes between the flow and a caller in the same process. Flow parameters can only be JSON."""

    request: Request
    listeners: Sequence[Listener]
    has_ui: bool
    result: RunResult | None = None


_caller: ContextVar[_Caller | None] = ContextVar("caller", default=None)


def _run_name() -> str:
    """The same in every attempt of a flow run, so that a retry resumes."""
    options = runtime.flow_run.parameters.get("options") or {}
    started = runtime.flow_run.scheduled_start_time
    return dict(options).get("run") or f"{started:%Y%m%d-%H%M%S}-{runtime.flow_run.id[:6]}"


@flow(name="tune", version=__version__, flow_run_name=_run_name, persist_result=False)
def tune(workloads: list[str], options: TuneSettings = TuneSettings()) -> State[Any]:  # noqa: B008
    """Searches for the fastest kernel of each workload, and stores the winners.

    Args:
        workloads: Specs such as matmul:m=512,n=512,k=512, or file.py:name, module:name, or the path of a suite.
        options: The flags of `tilewright tune`.
    """
    caller = _caller.get() or _Caller(Request.of(workloads, options.given()), (), has_ui=True)
    request = caller.request.named(_run_name())
    publisher = Publisher("tune")
    caller.result = result = request.execute([*caller.listeners, publisher], StageTasks())
    if caller.listeners and not server_answers():
        raise Abort  # the one way out of a flow that does not spend minutes on trying to report its state
    if caller.has_ui:
        publisher.curves(Store(request.settings.store), result)
    if errors := [each.error for each in result.results if each.error]:
        return Failed(message="\n".join(errors))
    return Completed(message=count(sum(each.trials for each in result.results), "trial"), data=result.as_json())


def tune_here(request: Request, listeners: Sequence[Listener], *, has_ui: bool) -> RunResult:
    """Runs the flow in this process. The result does not depend on the server's lasting to the end."""
    caller = _Caller(request, listeners, has_ui)
    parameters = {"workloads": list(request.words), "options": dict(request.options)}
    token = _caller.set(caller)
    try:
        flow_run = _retriable_run(parameters) if has_ui and not request.bound else None
        with temporary_settings({PREFECT_FLOWS_HEARTBEAT_FREQUENCY: HEARTBEAT_SECONDS}):
            state: Any = run_flow(tune, flow_run, parameters, return_type="state")
        if caller.result is None:
            state.result(_sync=True)  # raises what the flow did, also in a notebook's event loop
    except (Abort, httpx.HTTPError):
        if caller.result is None:
            raise
        if not FlowRunContext.get():  # the backlog of the caller's own flow is not ours to drop
            _drop_backlog()
        notice = Notice("the Prefect server went away, so its record of this run is incomplete; the store is whole")
        for listener in listeners:
            listener(notice)
    finally:
        _caller.reset(token)
    assert caller.result is not None
    return caller.result


def host_tag() -> str:
    return f"host:{socket.gethostname()}"


def server_answers() -> bool:
    with temporary_settings({PREFECT_CLIENT_MAX_RETRIES: 0}):
        client = get_client(httpx_settings={"timeout": 20}, sync_client=True)
        try:
            return client.hello().is_success
        except httpx.HTTPError:
            return False
        finally:
            client._client.close()


def _drop_backlog() -> None:
    """Prefect would hold the process at exit, for many seconds on each event that it cannot deliver."""
    for sender in list(cast(Any, EventsWorker)._instances.values()):  # the log sender is among them
        if sender._loop is not None and sender._task is not None:
            sender._loop.call_soon_threadsafe(sender._task.cancel)


def _retriable_run(parameters: dict[str, Any]) -> FlowRun | None:
    """A new run of the deployment that `serve` keeps on this machine, if any: only such runs offer Retry."""
    if FlowRunContext.get():
        return None  # a subflow is retried through its parent
    with get_client(sync_client=True) as client:
        deployments = client.read_deployments(
            flow_filter=FlowFilter(name=FlowFilterName(any_=[tune.name])),
            deployment_filter=DeploymentFilter(tags=DeploymentFilterTags(all_=[TAG, host_tag()])),
        )
        for deployment in deployments:
            if not deployment.paused:
                with suppress(httpx.HTTPStatusError):  # as when an older `serve` does not know one of our options
                    # Pending, not Scheduled, or `serve` would start it too.
                    return client.create_flow_run_from_deployment(deployment.id, parameters=parameters, state=Pending())
    return None
