"""The process of a `LocalServer`: `python -m tilewright.flows.server_main full|embedded FD` serves on that socket."""

import asyncio
import os
import socket
import sys
import threading
from typing import Any

import uvicorn
from filelock import FileLock
from prefect.server.api.server import create_app
from prefect.server.database import provide_database_interface
from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.database.dependencies import set_database_config

from tilewright.flows.connection import private_file


class _WritersQueue(AioSqliteConfiguration):
    """Every transaction takes SQLite's write lock as it begins, and so waits for its turn.

    One that reads first fails at once if another has written meanwhile, and the UI shows that as an error.
    """

    def begin_transaction(self, session: Any, with_for_update: bool = False) -> Any:
        return super().begin_transaction(session, with_for_update=True)


class _ChildServer(uvicorn.Server):
    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        if self.started:
            print("ready", flush=True)
            os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # the parent reads no further

    def stop_with_parent(self) -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when the parent closes the pipe, or dies
        self.should_exit = True


def main(kind: str, descriptor: str) -> None:
    database = provide_database_interface().database_config
    if isinstance(database, AioSqliteConfiguration):
        set_database_config(_WritersQueue(database.connection_url))
    with FileLock(private_file("migration.lock")):  # two servers that migrate a fresh database at once both fail
        asyncio.run(provide_database_interface().create_db())
    app = create_app(ephemeral=kind == "embedded", final=True)
    server = _ChildServer(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
    threading.Thread(target=server.stop_with_parent, daemon=True).start()
    server.run([socket.socket(fileno=int(descriptor))])


if __name__ == "__main__":
    main(*sys.argv[1:])
