"""Design spaces, search strategies, cost models and task schedulers. See docs/extending.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from tilewright.kernels.schedule.choice import Choice, following
from tilewright.kernels.space.order import RULES
from tilewright.kernels.space.site import Site
from tilewright.tasks.measure.measurer import MeasureCallback
from tilewright.tasks.measure.records import RunnerResult
from tilewright.tasks.search.callbacks import AddToDatabase, EchoStatistics, RemoveBuildArtifact, UpdateCostModel
from tilewright.tasks.search.context import CostModel, Database, Postproc, SearchStrategy, SpaceGenerator, TuneContext
from tilewright.tasks.search.cost_models.models import BoostedModel, RandomModel
from tilewright.tasks.search.databases import MemoryDatabase, StoreDatabase
from tilewright.tasks.search.points import instantiate
from tilewright.tasks.search.records import MeasureCandidate, TuningRecord
from tilewright.tasks.search.scheduler import GradientBased, RoundRobin, TaskScheduler
from tilewright.tasks.search.spaces import (
    LimitUnrolling,
    ParallelizeOutermost,
    RuleSpace,
    ScheduleFn,
    VectorizeInnermost,
)
from tilewright.tasks.search.strategies.auto import AutoSearch
from tilewright.tasks.search.strategies.evolution import EvolutionarySearch
from tilewright.tasks.search.strategies.local import CoordinateDescent
from tilewright.tasks.search.strategies.mutators import (
    MutateComputeLocation,
    MutateDecision,
    MutateParallel,
    MutateTileSize,
    MutateUnroll,
    Mutator,
    default_mutators,
)
from tilewright.tasks.search.strategies.simple import GridSearch, ReplayFunc, ReplayTrace

if TYPE_CHECKING:
    from tilewright.tasks.search.strategies.samplers import OptunaSearch
    from tilewright.tasks.search.study import open_study
else:
    _NEED_OPTUNA = {"OptunaSearch": "strategies.samplers", "open_study": "study"}

    def __getattr__(name):
        if name not in _NEED_OPTUNA:
            raise AttributeError(f"module 'tilewright.search' has no attribute {name!r}")
        return getattr(import_module(f"tilewright.tasks.search.{_NEED_OPTUNA[name]}"), name)


__all__ = [
    "RULES",
    "AddToDatabase",
    "AutoSearch",
    "BoostedModel",
    "Choice",
    "CoordinateDescent",
    "CostModel",
    "Database",
    "EchoStatistics",
    "EvolutionarySearch",
    "GradientBased",
    "GridSearch",
    "LimitUnrolling",
    "MeasureCallback",
    "MeasureCandidate",
    "MemoryDatabase",
    "MutateComputeLocation",
    "MutateDecision",
    "MutateParallel",
    "MutateTileSize",
    "MutateUnroll",
    "Mutator",
    "OptunaSearch",
    "ParallelizeOutermost",
    "Postproc",
    "RandomModel",
    "RemoveBuildArtifact",
    "ReplayFunc",
    "ReplayTrace",
    "RoundRobin",
    "RuleSpace",
    "RunnerResult",
    "ScheduleFn",
    "SearchStrategy",
    "Site",
    "SpaceGenerator",
    "StoreDatabase",
    "TaskScheduler",
    "TuneContext",
    "TuningRecord",
    "UpdateCostModel",
    "VectorizeInnermost",
    "default_mutators",
    "following",
    "instantiate",
    "open_study",
]
