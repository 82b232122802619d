"""How long this process's threads have been kept from running by other processes."""

import contextlib
import os

_TASKS = "/proc/self/task"


def seconds_kept_waiting() -> float:
    """The time that our threads have spent ready to run but without a core. Always 0 where the system does not say."""
    nanoseconds = 0
    with contextlib.suppress(OSError):
        for thread in os.listdir(_TASKS):
            descriptor = os.open(f"{_TASKS}/{thread}/schedstat", os.O_RDONLY)
            try:
                nanoseconds += int(os.read(descriptor, 128).split()[1])
            finally:
                os.close(descriptor)
    return nanoseconds * 1e-9
