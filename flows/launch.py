"""Runs a tuning request directly, or as a flow on whichever server there is."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from tilewright.flows.connection import configured_url, in_a_flow, served_url, using
from tilewright.flows.environment import prepare_environment
from tilewright.flows.request import Request
from tilewright.kernels.platform.timing_lock import between_timings
from tilewright.tasks.tuning.events import Listener, Notice
from tilewright.tasks.tuning.result import RunResult


def launch(request: Request, listener: Listener, *, direct: bool | None) -> RunResult:
    """`direct=None` makes it a flow only where the caller is in one, or has a server configured."""
    request.check()
    if direct or (direct is None and not in_a_flow() and not configured_url()):
        return request.execute([listener])
    prepare_environment()
    if in_a_flow():
        return _as_flow(request, [listener])
    if url := configured_url():
        from tilewright.flows.tune import server_answers

        if server_answers():
            return _as_flow(request, [listener])
        listener(Notice(f"the Prefect server at {url} does not answer, so this run will not appear there"))
        return request.execute([listener])
    if url := served_url():
        with using(url):
            return _as_flow(request, [listener])
    return _on_embedded_server(request, [listener])


def _as_flow(request: Request, listeners: Sequence[Listener]) -> RunResult:
    from tilewright.flows.tune import tune_here

    return tune_here(request, listeners, has_ui=True)


def _on_embedded_server(request: Request, listeners: Sequence[Listener]) -> RunResult:
    from tilewright.flows.server import LocalServer

    with ExitStack() as stack:
        with between_timings():
            server = stack.enter_context(LocalServer())
            # These imports take seconds, as does the server's start: let them overlap.
            import tilewright.tasks.tuning.run  # noqa: F401
            from tilewright.flows.tune import tune_here

            server.wait_until_ready()
        server.give_way()
        stack.enter_context(using(server.api_url))
        stack.callback(_deliver_backlog)
        return tune_here(request, listeners, has_ui=False)


def _deliver_backlog() -> None:
    """Task states and logs are sent in the background, and must arrive before the server stops."""
    from prefect.events.worker import EventsWorker
    from prefect.logging.handlers import APILogWorker

    with ThreadPoolExecutor(1) as pool:  # where an event loop runs, as in a notebook, Prefect would not wait
        for sender in (EventsWorker, APILogWorker):
            pool.submit(sender.drain_all, timeout=10).result()
