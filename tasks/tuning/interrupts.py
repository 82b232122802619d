"""Makes sure that an interrupt ends a run, wherever it lands.

Python raises it in whatever code is running. A finalizer or a C callback swallows it, and an extension module may
report an error of its own in its place, which would count as a failed stage.
"""

import signal
import threading
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, Self


class Interrupts:
    """Remembers what the handlers of SIGINT and SIGTERM raise. Outside the main thread it does nothing."""

    def __init__(self) -> None:
        self._handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
        self._raised: BaseException | None = None

    def __enter__(self) -> Self:
        for number in (signal.SIGINT, signal.SIGTERM) if _in_main_thread() else ():
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                signal.signal(number, partial(self._handle, handler))
        return self

    def __exit__(self, *exception: object) -> None:
        for number, handler in self._handlers.items():
            signal.signal(number, handler)

    def raise_if_lost(self) -> None:
        """Call this where an interrupt that had come through could not have led."""
        if self._raised is not None:
            raise self._raised

    def forget(self) -> None:
        self._raised = None

    def _handle(self, handler: Callable[[int, FrameType | None], Any], number: int, frame: FrameType | None) -> None:
        try:
            handler(number, frame)
        except BaseException as interrupt:
            if not isinstance(interrupt, Exception):
                self._raised = interrupt
            raise


def _in_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()
