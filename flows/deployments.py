"""What `serve` sets up on a Prefect server: two deployments, and the automation that notices lost runs."""

from datetime import timedelta
from typing import cast

from prefect.automations import Automation
from prefect.client.schemas.objects import ConcurrencyLimitConfig, ConcurrencyLimitStrategy, StateType
from prefect.deployments.runner import RunnerDeployment
from prefect.events.actions import ChangeFlowRunState
from prefect.events.schemas.automations import EventTrigger, Posture
from prefect.events.schemas.events import ResourceSpecification
from prefect.schedules import Cron
from prefect.types.entrypoint import EntrypointType

from tilewright.flows.environment import HEARTBEAT_SECONDS, NIGHT_ENDED, TAG
from tilewright.flows.nightly import nightly
from tilewright.flows.tune import host_tag, tune
from tilewright.storage.store import Store
from tilewright.tasks.suite.suite import Suite

_AUTOMATION = "tilewright: mark lost runs as crashed"


def deployments_of(suite: Suite) -> list[RunnerDeployment]:
    """The nightly deployment, then the on-demand one."""
    settings = suite.settings
    # A night that is due while the last still runs is dropped; queued, such nights would pile up for ever.
    one_at_a_time = ConcurrencyLimitConfig(limit=1, collision_strategy=ConcurrencyLimitStrategy.CANCEL_NEW)
    nights = nightly.to_deployment(
        settings.name,
        schedule=Cron(settings.cron, timezone=settings.timezone),
        parameters={"suite": str(suite.path)},
        concurrency_limit=one_at_a_time,
        tags=[TAG, host_tag()],
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    defaults = {"store": str(Store(settings.store).path), "scheduler": settings.scheduler}
    on_demand = tune.to_deployment(
        settings.name,
        parameters={"options": {name: value for name, value in defaults.items() if value}},
        tags=[TAG, host_tag()],
        entrypoint_type=EntrypointType.MODULE_PATH,
    )
    return cast(list[RunnerDeployment], [nights, on_demand])


def watch_for_lost_runs() -> None:
    """After a power cut a run would stay Running for good, and such a run offers no Retry."""
    automation = Automation(
        name=_AUTOMATION,
        description="A run that has missed three heartbeats is lost. Once Crashed, it can be retried.",
        trigger=EventTrigger(
            posture=Posture.Proactive,
            after={"prefect.flow-run.heartbeat"},
            expect={"prefect.flow-run.*", NIGHT_ENDED},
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
