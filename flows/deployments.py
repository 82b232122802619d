"""What `serve` sets up on a Prefect server: a suite's two deployments, and the automation that notices lost runs."""

import asyncio
import socket
from datetime import datetime, timedelta
from typing import Any, cast
from zoneinfo import ZoneInfo

from prefect import Flow
from prefect.automations import Automation
from prefect.client.orchestration import SyncPrefectClient
from prefect.client.schemas.actions import DeploymentScheduleCreate, DeploymentUpdate
from prefect.client.schemas.objects import StateType
from prefect.client.schemas.responses import DeploymentResponse
from prefect.client.schemas.schedules import CronSchedule
from prefect.deployments.runner import RunnerDeployment
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import EventTrigger, Posture
from prefect.events.schemas.events import ResourceSpecification
from prefect.exceptions import ObjectNotFound
from prefect.server.schemas import schedules
from prefect.types.entrypoint import EntrypointType

from tilewright.flows.attempt import ATTEMPT_ENDED
from tilewright.flows.connection import HEARTBEAT_SECONDS, TAG
from tilewright.flows.nightly import nightly
from tilewright.flows.tune import host_tag, tune
from tilewright.kernels.errors import InputError
from tilewright.tasks.suite.suite import Suite

_AUTOMATION = "tilewright: mark lost runs as crashed"
# A deployment's description tells a pause of the operator's from ours, and whose deployment it is.
_SERVED, _STOPPED = "Served from ", "Paused until `tilewright serve` starts again."


def next_night(suite: Suite) -> datetime:
    """By the code that Prefect's scheduler runs. Raises `InputError` for a schedule that it cannot run."""
    cron, zone = suite.settings.cron, suite.settings.timezone
    try:
        (first,) = asyncio.run(schedules.CronSchedule(cron=cron, timezone=zone).get_dates(n=1))
    except ValueError:
        raise InputError(f'{suite.path}: cron: Prefect finds no time in {cron!r}; write it like "30 2 * * *"') from None
    return first.astimezone(ZoneInfo(zone))


def deploy(client: SyncPrefectClient, suite: Suite) -> list[DeploymentResponse]:
    """Makes or updates the nightly deployment and the on-demand one. What an operator has paused stays so."""
    name, place = suite.settings.name, f"{_SERVED}{suite.path} on {socket.gethostname()}."
    flows: list[Flow[..., Any]] = [nightly, tune]
    earlier = [_deployment(client, f"{flow.name}/{name}") for flow in flows]
    for other in filter(None, earlier):
        if _is_served(other) and other.description != place and other.status == "READY":
            raise name_taken(suite, str(other.description).removeprefix(_SERVED).removesuffix("."))
    active = not (earlier[0] and earlier[0].schedules) or any(each.active for each in earlier[0].schedules)
    cron = CronSchedule(cron=suite.settings.cron, timezone=suite.settings.timezone)
    deployed = []
    for flow, old in zip(flows, earlier, strict=True):
        deployment = flow.to_deployment(
            name,
            schedules=[DeploymentScheduleCreate(schedule=cron, active=active)] if flow is nightly else None,
            paused=bool(old and old.paused and _is_served(old)),
            parameters={"suite": str(suite.path)},
            description=place,
            tags=[TAG, host_tag()],
            entrypoint_type=EntrypointType.MODULE_PATH,
        )
        deployed.append(client.read_deployment(cast(Any, cast(RunnerDeployment, deployment).apply())))
    _watch_for_lost_runs()
    return deployed


def pause(client: SyncPrefectClient, deployment: DeploymentResponse) -> None:
    """Or the nights that nobody takes would pile up, and one would start as soon as `serve` is back."""
    if not client.read_deployment(deployment.id).paused:
        client.update_deployment(deployment.id, DeploymentUpdate(description=_STOPPED))
        client.pause_deployment(deployment.id)


def name_taken(suite: Suite, other: str) -> InputError:
    name = suite.settings.name
    return InputError(f"a suite named {name!r} is already served from {other}: give {suite.path} a `name` of its own")


def _is_served(deployment: DeploymentResponse) -> bool:
    return (deployment.description or "").startswith(_SERVED)


def _deployment(client: SyncPrefectClient, name: str) -> DeploymentResponse | None:
    try:
        return client.read_deployment_by_name(name)
    except ObjectNotFound:
        return None


def _watch_for_lost_runs() -> None:
    """While the machine of a run stays down, only the server can say so."""
    automation = Automation(
        name=_AUTOMATION,
        description="A run that has missed three heartbeats is lost. Once Crashed, it can be retried.",
        trigger=EventTrigger(
            posture=Posture.Proactive,
            after={"prefect.flow-run.heartbeat"},
            expect={"prefect.flow-run.*", ATTEMPT_ENDED},
            within=timedelta(seconds=3 * HEARTBEAT_SECONDS + 5),
            for_each={"prefect.resource.id"},
            match_related=ResourceSpecification({"prefect.resource.id": f"prefect.tag.{TAG}"}),
        ),
        actions=[
            ChangeFlowRunState(
                name=None, state=StateType.CRASHED, message="Its process stopped sending heartbeats.", force=False
            )
        ],
    )
    try:
        cast(Automation, Automation.read(name=_AUTOMATION))  # a coroutine only where an event loop runs
    except ValueError:  # there is none yet; an operator's changes to an existing one stay
        automation.create()
