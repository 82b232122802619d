"""Which Prefect server a run goes to: the configured one, else the one that `serve` runs, else an embedded one."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tilewright.flows.environment import may_name_a_server, prefect_home, prepare_environment


def in_a_flow() -> bool:
    if "prefect" not in sys.modules:
        return False
    from prefect.context import FlowRunContext, TaskRunContext

    return bool(FlowRunContext.get() or TaskRunContext.get())


def configured_url() -> str | None:
    """The server named by `PREFECT_API_URL`, the active Prefect profile or `prefect.toml`."""
    if not may_name_a_server():
        return None
    prepare_environment()
    from prefect.settings import get_current_settings

    return get_current_settings().api.url or None


def served_url() -> str | None:
    """The server that `tilewright serve` has started for this user, if it is up."""
    from tilewright.flows.server import answers  # a direct run needs no HTTP client

    with suppress(OSError, ValueError):
        url = f"http://127.0.0.1:{int(_port_file().read_text())}/api"
        if answers(url, timeout=20):
            return url
    return None


@contextmanager
def announcing(port: int) -> Iterator[None]:
    """Lets `served_url` find a server."""
    _port_file().write_text(str(port))
    try:
        yield
    finally:
        _port_file().unlink(missing_ok=True)


@contextmanager
def using(url: str) -> Iterator[None]:
    """Points Prefect at a server of ours."""
    from prefect.settings import PREFECT_API_URL, temporary_settings

    for name in ("no_proxy", "NO_PROXY"):  # or a company's proxy would be asked for this machine's loopback
        hosts = os.environ.get(name) or os.environ.get(name.swapcase(), "")
        if hosts != "*" and "127.0.0.1" not in hosts:
            os.environ[name] = f"{hosts},127.0.0.1".lstrip(",")
    with temporary_settings({PREFECT_API_URL: url}):
        yield


def _port_file() -> Path:
    return prefect_home() / "tilewright-port"
