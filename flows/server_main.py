"""The process of a `LocalServer`: `python -m tilewright.flows.server_main FD` serves Prefect's API on that socket."""

import asyncio
import os
import socket
import sys
import threading

import uvicorn
from filelock import FileLock
from prefect.server.api.server import create_app
from prefect.server.database import provide_database_interface

from tilewright.flows.environment import prefect_home


def main(descriptor: int) -> None:
    # Two servers that migrate a fresh database at once both fail.
    with FileLock(prefect_home() / "tilewright-migration.lock"):
        asyncio.run(provide_database_interface().create_db())
    config = uvicorn.Config(create_app(final=True), log_level="warning", timeout_graceful_shutdown=1)
    server = uvicorn.Server(config)
    threading.Thread(target=_stop_with_parent, args=(server,), daemon=True).start()
    server.run([socket.socket(fileno=descriptor)])


def _stop_with_parent(server: uvicorn.Server) -> None:
    os.read(sys.stdin.fileno(), 1)  # returns when the parent closes the pipe, or dies
    server.should_exit = True


if __name__ == "__main__":
    main(int(sys.argv[1]))
