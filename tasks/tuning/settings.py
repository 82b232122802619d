"""What a tuning run is asked to do: settings for the whole run, and a job for each workload."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilewright.kernels.errors import InputError

if TYPE_CHECKING:
    from tilewright.kernels.expr.workload import Workload
    from tilewright.tasks.search.space import SpaceGenerator

STRATEGIES = ("auto", "evolutionary", "replay-trace", "replay-func", "descent", "grid", "tpe", "cmaes", "nsga2", "qmc")
ALLOCATIONS = ("gradient", "round-robin")
DEFAULT_TRIALS = 128


@dataclass(frozen=True, kw_only=True)
class TuneSettings:
    """The flags of `tilewright tune`, as JSON scalars. None means: choose for me."""

    trials: int | None = None  # for each workload; DEFAULT_TRIALS unless `time` or `total_trials` is given
    total_trials: int | None = None  # for all workloads together, shared out by `allocation`
    time: float | None = None  # seconds for the whole run
    early_stopping: int | None = None  # leave a workload after this many trials without a gain
    allocation: str = "gradient"
    strategy: str = "auto"  # one of STRATEGIES, or file.py:name
    space: str | None = None  # file.py:name of a schedule function or a knob template
    cost_model: str | None = None  # file.py:name
    transfer: bool = True  # whether other workloads' records seed the search and train the cost model
    seed: int = 0
    run: str | None = None  # an earlier run of this name is resumed
    store: str | None = None
    threads: int | None = None
    target: str = "native"
    cold: bool = False
    rewrites: bool = True  # whether the rules may change the algebra, as Winograd's convolution does
    device: str | None = None
    scheduler: str | None = None  # the Dask scheduler's address
    build_device: str | None = None  # the key of Dask workers that compile, if this machine is not to
    insecure: bool = False  # allows a scheduler that is neither on loopback nor behind TLS
    priority: int = 1  # among runs that wait for a device
    build_timeout: float | None = None  # seconds for one candidate; by default they scale with the workload
    run_timeout: float | None = None

    def __post_init__(self) -> None:
        lowest = {"trials": 0, "total_trials": 0, "early_stopping": 1, "threads": 1, "seed": 0}
        for name, least in lowest.items():
            _check_count(name, getattr(self, name), least)
        for name in ("time", "build_timeout", "run_timeout"):
            _check_positive(name, getattr(self, name))
        if self.allocation not in ALLOCATIONS:
            raise InputError(f"unknown allocation {self.allocation!r}: use {' or '.join(ALLOCATIONS)}")
        if self.strategy not in STRATEGIES and not re.fullmatch(r".+:\w+", self.strategy):
            raise InputError(f"unknown strategy {self.strategy!r}: use {', '.join(STRATEGIES)} or file.py:name")
        if self.run is not None and not self.run.strip():
            raise InputError("the run's name is empty: give a name, or none for a new run")


@dataclass(frozen=True, eq=False)
class Job:
    """One workload of a run. A field left as None takes its value from the settings."""

    workload: Workload
    weight: float = 1.0  # calls per use, such as a layer's count in a model
    trials: int | None = None
    threads: int | None = None
    target: str | None = None
    cold: bool | None = None
    device: str | None = None
    space: SpaceGenerator | Callable[..., Any] | None = None
    inputs: Sequence[Any] | None = None  # arrays to time and check on, where random ones do not suit
    reference: Callable[..., Any] | None = None  # computes the expected outputs from the inputs
    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        _check_count("trials", self.trials, 0)
        _check_count("threads", self.threads, 1)
        _check_positive("weight", self.weight)


def _check_count(name: str, value: object, least: int) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or not least <= value < 2**63):
        raise InputError(f"{name} must be a whole number, {least} or more, not {value!r}")


def _check_positive(name: str, value: object) -> None:
    if value is not None and (not isinstance(value, int | float) or not 0 < value < math.inf):
        raise InputError(f"{name} must be a number above 0, not {value!r}")
