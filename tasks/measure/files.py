"""Built kernels on their way from builder to runner. They are gone when this process is, however it ends."""

import atexit
import contextlib
import glob
import os
import tempfile
from functools import cache


def file_prefix() -> str:
    """How the paths of this process's files begin. Its workers remove them if it is killed."""
    return _prefix_of(os.getpid())


def save_built(content: bytes) -> str:
    folder, prefix = os.path.split(file_prefix())
    descriptor, path = tempfile.mkstemp(".kernel", prefix, folder)
    with open(descriptor, "wb") as file:
        file.write(content)
    return path


def remove_file(path: str) -> None:
    with contextlib.suppress(FileNotFoundError):
        os.unlink(path)


def remove_files(prefix: str) -> None:
    for path in glob.glob(glob.escape(prefix) + "*.kernel"):
        remove_file(path)


@cache
def _prefix_of(process: int) -> str:
    prefix = os.path.join(tempfile.gettempdir(), f"tilewright-{process}-{os.urandom(4).hex()}-")
    atexit.register(
        lambda: remove_files(prefix) if os.getpid() == process else None
    )  # a forked child leaves them alone
    return prefix
