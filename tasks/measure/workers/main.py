"""A worker process: makes one object, then serves calls of its methods until the tuner ends."""

import os
import pkgutil
import sys
import traceback
from multiprocessing.connection import Connection

from tilewright.kernels.platform.lifeline import become_expendable, die_with_parent
from tilewright.tasks.measure.files import remove_files


def serve(service_name: str, connection: Connection) -> None:
    service = pkgutil.resolve_name(service_name)()
    connection.send((None, None))
    while True:
        method, arguments = connection.recv()
        try:
            reply: tuple[object, Exception | None] = getattr(service, method)(*arguments), None
        except Exception as error:
            reply = None, error
        connection.send(reply)


def main(service_name: str, descriptor: str, parent: str, file_prefix: str) -> None:
    become_expendable()
    die_with_parent(int(parent), lambda: remove_files(file_prefix))
    try:
        serve(service_name, Connection(int(descriptor)))
    except (EOFError, ConnectionError):
        pass  # the tuner is ending; the lifeline, which outlives this thread, cleans up after it
    except BaseException:
        traceback.print_exc()
        os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
