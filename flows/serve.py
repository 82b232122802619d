"""Serves a suite's flows until stopped."""

import asyncio
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from zoneinfo import ZoneInfo

from cronsim import CronSim
from prefect.runner import Runner
from prefect.settings import get_current_settings

from tilewright.flows.connection import announcing, configured_url, served_url, using
from tilewright.flows.deployments import deployments_of, watch_for_lost_runs
from tilewright.flows.environment import HEARTBEAT_SECONDS
from tilewright.flows.server import LocalServer, ServerError, ui_of
from tilewright.flows.tune import server_answers
from tilewright.storage.store import Store
from tilewright.storage.wording import count
from tilewright.tasks.suite.suite import Suite


def serve(suite: Suite, port: int, announce: Callable[[dict[str, str]], None]) -> None:
    """Calls `announce` with the facts that an operator needs, once runs are being taken."""
    with _server(port) as (ui_url, own_server):
        watch_for_lost_runs()
        runner = Runner("tilewright", heartbeat_seconds=HEARTBEAT_SECONDS, prefetch_seconds=0)
        nightly_id, tune_id = (runner.add_deployment(deployment) for deployment in deployments_of(suite))
        settings = suite.settings
        next_run = next(CronSim(settings.cron, datetime.now(ZoneInfo(settings.timezone))))
        facts = {
            "UI": ui_url,
            "nightly": f"{ui_url}/deployments/deployment/{nightly_id}",
            "on demand": f"{ui_url}/deployments/deployment/{tune_id}",
            "suite": f"{suite.path}, {count(len(suite.jobs), 'kernel')}",
            "store": str(Store(settings.store).path),
            "next run": f"{next_run:%a %Y-%m-%d %H:%M} {settings.timezone}",
        }
        asyncio.run(_take_runs(runner, own_server, lambda: announce(facts)))


@contextmanager
def _server(port: int) -> Iterator[tuple[str, LocalServer | None]]:
    """The UI's address, and the server if it is ours."""
    if url := configured_url():
        if not server_answers():
            raise ServerError(f"the Prefect server at {url} does not answer: start it, or unset PREFECT_API_URL")
        yield (get_current_settings().ui_url or url.removesuffix("/api")).rstrip("/"), None
    elif url := served_url():  # another suite's
        with using(url):
            yield ui_of(url), None
    else:
        with LocalServer(port) as server:
            server.wait_until_ready()
            server.give_way()
            with announcing(server.port), using(server.api_url):
                yield ui_of(server.api_url), server


async def _take_runs(runner: Runner, server: LocalServer | None, when_started: Callable[[], None]) -> None:
    taking = asyncio.create_task(runner.start())
    while not runner.started and not taking.done():
        await asyncio.sleep(0.05)
    # Ctrl-C, like SIGTERM, cancels the runs in flight and pauses the schedule.
    signal.signal(signal.SIGINT, runner.handle_sigterm)
    when_started()
    while not taking.done():
        await asyncio.wait([taking], timeout=2)
        if server is not None:
            server.check_alive()
    taking.result()
