"""The lock that keeps all our other work, in any process on this machine, away from a kernel that is being timed.

It is a reader-writer lock made of `flock`, so the system releases it however its holder ends.
"""

import fcntl
import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from tilewright.kernels.errors import InputError

PATH_VARIABLE = "TILEWRIGHT_TIMING_LOCK"
DEFAULT_PATH = "/tmp/tilewright-timing.lock"  # not TMPDIR, which differs between users and between batch jobs
PATIENCE = 60.0  # seconds of waiting before we say why


class _Hold(threading.local):
    descriptor = -1
    mode = fcntl.LOCK_UN
    waited = 0.0


_hold = _Hold()


def timing_alone() -> AbstractContextManager[None]:
    """Waits until nothing else of ours works or times on this machine, and keeps it so. May be nested."""
    return _holding(fcntl.LOCK_EX)


def between_timings() -> AbstractContextManager[None]:
    """Wraps heavy work, such as compiling or fitting a model. Any number share it; none overlaps a timing."""
    return _holding(fcntl.LOCK_SH)


def seconds_waited() -> float:
    """For the lock, by this thread so far."""
    return _hold.waited


def lock_path() -> str:
    return os.environ.get(PATH_VARIABLE) or DEFAULT_PATH


@contextmanager
def _holding(mode: int) -> Iterator[None]:
    outer = _hold.mode
    if outer in (mode, fcntl.LOCK_EX):
        yield
        return
    if outer == fcntl.LOCK_UN:
        _hold.descriptor = _open(lock_path())
    try:
        _change_to(mode)
        yield
    finally:
        _change_to(outer)
        if outer == fcntl.LOCK_UN:
            os.close(_hold.descriptor)


def _change_to(mode: int) -> None:
    fcntl.flock(_hold.descriptor, fcntl.LOCK_UN)  # first, or two threads that both upgrade would wait for each other
    _hold.mode = fcntl.LOCK_UN
    if mode == fcntl.LOCK_UN:
        return
    # Everyone queues at a gate. A waiting timer holds it, so a stream of overlapping builds cannot starve it.
    gate = _open(lock_path() + ".gate")
    try:
        _wait_for(gate, fcntl.LOCK_EX)
        _wait_for(_hold.descriptor, mode)
        _hold.mode = mode
    finally:
        fcntl.flock(gate, fcntl.LOCK_UN)  # closing would not release it if the process has forked meanwhile
        os.close(gate)


def _wait_for(descriptor: int, mode: int) -> None:
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        message = "waiting for another Tilewright process, perhaps a suspended one, to release %s"
        notice = threading.Timer(PATIENCE, logging.getLogger("tilewright").warning, (message, lock_path()))
        notice.start()
        began = time.monotonic()
        try:
            fcntl.flock(descriptor, mode)
        finally:
            notice.cancel()
            _hold.waited += time.monotonic() - began


def _open(path: str) -> int:
    """Read access is enough to lock a file, so users can share one that any of them made."""
    try:
        try:
            return os.open(path, os.O_RDONLY)  # in /tmp, O_CREAT is refused on another user's file
        except FileNotFoundError:
            descriptor = os.open(path, os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW)
            os.fchmod(descriptor, 0o644)  # whatever the umask
            return descriptor
    except OSError as error:
        raise InputError(
            f"cannot open the timing lock {path} ({error.strerror}): set {PATH_VARIABLE} to a path in a writable folder"
        ) from None
