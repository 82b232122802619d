"""Turns what a command raises or warns of into one line on stderr and an exit status."""

import os
import sys
import warnings
from collections.abc import Callable

from tilewright.kernels.errors import InputError, ScheduleError

# Optional package: the extra that installs it.
EXTRAS = {"dask": "remote", "distributed": "remote", "jinja2": "report", "onnx": "onnx"}


def say(message: object) -> None:
    print(f"tilewright: {message}", file=sys.stderr)


def reported(command: Callable[[], int]) -> int:
    """Runs `command`. A fault of ours keeps its traceback, as does any error when TILEWRIGHT_DEBUG is set."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: say(f"warning: {message}")
            return command()
    except KeyboardInterrupt:
        say("interrupted")
        return 130
    except BrokenPipeError:
        raise
    except (InputError, ScheduleError, OSError, ModuleNotFoundError) as error:
        if os.environ.get("TILEWRIGHT_DEBUG"):
            raise
        if isinstance(error, ModuleNotFoundError):
            package = (error.name or "").partition(".")[0]
            if package not in EXTRAS:
                raise
            say(f"this needs {package}: pip install 'tilewright[{EXTRAS[package]}]'")
        else:
            say(error)
        return 2 if isinstance(error, InputError | ScheduleError) else 1
