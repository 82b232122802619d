"""A Prefect server of our own, on loopback.

Prefect's temporary server gives up after 20 s, dies of the user's Ctrl-C before the run can report it, outlives a
killed parent, and competes with the kernels being timed. This one does none of that.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from typing import Self

import httpx

from tilewright.flows.environment import prefect_home
from tilewright.kernels.errors import InputError

_START_SECONDS = 600
_STOP_SECONDS = 15
_NICENESS = 10

_SETTINGS = {
    "PREFECT_SERVER_DATABASE_MIGRATE_ON_START": "false",  # `server_main` does it, under a lock
    "PREFECT_SERVER_REGISTER_BLOCKS_ON_START": "false",
    "PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL": "WARNING",
    # A batch of task states is one transaction, where each alone would be one.
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_BATCH_SIZE": "50",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_READ_BATCH_SIZE": "50",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "2",
}
_EMBEDDED_SETTINGS = {"PREFECT__SERVER_EPHEMERAL": "1", "PREFECT_SERVER_UI_ENABLED": "false"}
_LASTING_SETTINGS = {
    "PREFECT_SERVER_UI_API_URL": "/api",  # relative, so that the UI works through a tunnel to any port
    # Leases held in memory are lost with a restart, which would crash the night that holds one.
    "PREFECT_SERVER_CONCURRENCY_LEASE_STORAGE": "prefect.server.concurrency.lease_storage.filesystem",
}


class ServerError(OSError):
    """The Prefect server does not start or does not answer."""


class LocalServer:
    """Starts in the background when made, and stops when its `with` block or this process ends.

    With a `port` it is a full server: UI, scheduler and automations. Without, it only records one command's run.
    """

    def __init__(self, port: int | None = None) -> None:
        settings = _SETTINGS | (_EMBEDDED_SETTINGS if port is None else _LASTING_SETTINGS)
        # By default the UI is unpacked into Prefect's installation, which may be read-only.
        settings["PREFECT_SERVER_UI_STATIC_DIRECTORY"] = str(prefect_home() / "ui")
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in __exit__)
        with _listen(port or 0) as listener:
            self.port: int = listener.getsockname()[1]
            self.api_url = f"http://127.0.0.1:{self.port}/api"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "tilewright.flows.server_main", str(listener.fileno())],
                env=os.environ | {name: os.environ.get(name, value) for name, value in settings.items()},
                pass_fds=[listener.fileno()],
                stdin=subprocess.PIPE,
                stdout=self._log,
                stderr=self._log,
                process_group=0,
            )

    def wait_until_ready(self) -> None:
        # The socket already listens, so the request simply waits for the server, or fails when that dies.
        if not answers(self.api_url, _START_SECONDS):
            raise ServerError(f"the Prefect server in {prefect_home()} did not start: {self._last_words()}")

    def give_way(self) -> None:
        """Lowers the server's priority, so that a kernel being timed gets the cores."""
        with contextlib.suppress(PermissionError):  # it is lower already
            os.setpriority(os.PRIO_PGRP, self._process.pid, _NICENESS)

    def check_alive(self) -> None:
        if self._process.poll() is not None:
            raise ServerError(f"the Prefect server has stopped: {self._last_words()}")

    def _last_words(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        causes = [line for line in lines if "Error" in line and not line.startswith(" ")]
        return (causes or lines or [f"exit status {self._process.poll()}"])[-1]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.communicate(timeout=_STOP_SECONDS)
        finally:
            self._process.kill()
            self._process.wait()
            self._log.close()


def answers(api_url: str, timeout: float) -> bool:
    """Whether one of our servers is up at this loopback address."""
    try:
        return httpx.get(f"{api_url}/health", timeout=timeout, trust_env=False).is_success
    except httpx.HTTPError:
        return False


def ui_of(api_url: str) -> str:
    """Where one of our servers sends a browser. Prefect 3.9 has two UIs, and only the root leads to the current one."""
    root = api_url.removesuffix("/api")
    try:
        landing = httpx.get(root, headers={"accept": "text/html"}, follow_redirects=True, timeout=20, trust_env=False)
    except httpx.HTTPError:
        return root
    return str(landing.url).rstrip("/")


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError):
        raise InputError(
            f"cannot listen on port {port}: choose another with --port, or, if a Prefect server is there, "
            f"set PREFECT_API_URL=http://127.0.0.1:{port}/api"
        ) from None
