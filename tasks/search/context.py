"""One tuning task, and the parts that work on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from random import Random, SystemRandom
from typing import TYPE_CHECKING, Any

from tilewright.kernels.platform.cores import usable_cores
from tilewright.kernels.target import Target, resolve_target
from tilewright.tasks.measure.records import MeasureTask

if TYPE_CHECKING:
    from tilewright.kernels.expr.workload import Workload
    from tilewright.tasks.search.cost_model import CostModel
    from tilewright.tasks.search.database import Database, Observation
    from tilewright.tasks.search.postprocs import Postproc
    from tilewright.tasks.search.space import SpaceGenerator
    from tilewright.tasks.search.strategy import SearchStrategy


class TuneContext:
    """`rand_state` -1 picks a random state; `target` None is this machine, and `num_threads` None all its cores.

    The task scheduler that owns the context fills in `database` and `cost_model`, unless they are set already.
    """

    def __init__(
        self,
        mod: Workload | None = None,
        *,
        target: Target | str | None = None,
        space_generator: SpaceGenerator | None = None,
        search_strategy: SearchStrategy | None = None,
        sch_rules: Sequence[Any] | None = None,
        postprocs: Sequence[Postproc] | None = None,
        mutator_probs: Mapping[Any, float] | None = None,
        task_name: str = "main",
        rand_state: int = -1,
        num_threads: int | None = None,
        weight: float = 1.0,
    ) -> None:
        self.mod = mod
        self.target = resolve_target(target)
        self.space_generator = space_generator
        self.search_strategy = search_strategy
        self.sch_rules = sch_rules
        self.postprocs = list(postprocs or ())
        self.mutator_probs = dict(mutator_probs or {})
        self.task_name = task_name
        self.rand_state = SystemRandom().getrandbits(63) if rand_state == -1 else rand_state
        self.num_threads = usable_cores() if num_threads is None else num_threads
        self.weight = weight  # how often the kernel is called, for schedulers that minimise the total time
        self.database: Database | None = None
        self.cost_model: CostModel | None = None
        self._rng = Random(self.rand_state)

    def initialize(self) -> None:
        parts = [self.space_generator, self.search_strategy, *(self.sch_rules or ()), *self.postprocs]
        for part in [*parts, *self.mutator_probs]:
            if part is not None and hasattr(part, "initialize_with_tune_context"):
                part.initialize_with_tune_context(self)

    def next_seed(self) -> int:
        """The next of a series of seeds that follows from `rand_state`."""
        return self._rng.getrandbits(31)

    def observations(self) -> Sequence[Observation]:
        """What has been measured of this task, oldest first."""
        return () if self.database is None else self.database.observations(self)

    @property
    def workload(self) -> Workload:
        if self.mod is None:
            raise ValueError(f"task {self.task_name!r} has no workload: pass mod to TuneContext")
        return self.mod

    @property
    def space(self) -> SpaceGenerator:
        if self.space_generator is None:
            raise ValueError(f"task {self.task_name!r} has no space: pass space_generator to TuneContext")
        return self.space_generator

    @property
    def strategy(self) -> SearchStrategy:
        if self.search_strategy is None:
            raise ValueError(f"task {self.task_name!r} has no strategy: pass search_strategy to TuneContext")
        return self.search_strategy

    @cached_property
    def measure_task(self) -> MeasureTask:
        """What builders and runners are told. Assign another to check candidates on inputs of your own."""
        return MeasureTask(self.workload, self.target, self.num_threads)
