"""The two roles of measurement. A candidate that fails, crashes or hangs becomes an error code, never an exception."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

from tilewright.kernels.errors import InputError
from tilewright.tasks.measure.device import Device, local_device
from tilewright.tasks.measure.records import BuildResult, MeasureInput, MeasureResult

MAX_TIMEOUT = 1_000_000  # seconds; `poll` takes little more


class Closing:
    """Holds processes or connections until `close`, the end of a `with` block, or garbage collection."""

    def close(self) -> None:
        """Gives back whatever is held."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class ProgramBuilder(Closing, ABC):
    n_parallel: int = 1

    @abstractmethod
    def build(self, inputs: Sequence[MeasureInput], verbose: int = 1) -> list[BuildResult]:
        """One result per input, in order."""


class ProgramRunner(Closing, ABC):
    @property
    def device(self) -> Device:
        """Where kernels run, and so what to compile them for."""
        return local_device()

    @abstractmethod
    def run(
        self, inputs: Sequence[MeasureInput], build_results: Sequence[BuildResult], verbose: int = 1
    ) -> list[MeasureResult]:
        """One result per input, in order. Deletes the built files."""

    def compare(self, inputs: Sequence[MeasureInput], build_results: Sequence[BuildResult]) -> list[MeasureResult]:
        """Like `run`, for rival kernels of one task. Our runners time them in turns, in one fresh process."""
        return self.run(inputs, build_results, verbose=0)


def check_timeout(timeout: float | None) -> float | None:
    if timeout is not None and not 0 < timeout <= MAX_TIMEOUT:
        raise InputError(f"a timeout must be above 0 and at most {MAX_TIMEOUT} seconds, not {timeout}")
    return timeout


def print_marks(verb: str, results: Sequence[BuildResult] | Sequence[MeasureResult], verbose: int) -> None:
    """One character per candidate on stderr: a dot, or its error code."""
    if verbose:
        print(verb, "".join(str(int(result.error_no) or ".") for result in results), file=sys.stderr)
