"""Design spaces, search strategies, cost models and task schedulers. See docs/search.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from tilewright.kernels.schedule.choice import Choice, following
from tilewright.kernels.space.order import RULES
from tilewright.kernels.space.site import Site
from tilewright.tasks.search.auto import AutoSearch
from tilewright.tasks.search.boosted import BoostedModel
from tilewright.tasks.search.callbacks import (
    AddToDatabase,
    EchoStatistics,
    MeasureCallback,
    RemoveBuildArtifact,
    UpdateCostModel,
)
from tilewright.tasks.search.candidate import MeasureCandidate, RunnerResult, instantiate
from tilewright.tasks.search.context import TuneContext
from tilewright.tasks.search.cost_model import CostModel, RandomModel
from tilewright.tasks.search.database import Database, MemoryDatabase, TuningRecord
from tilewright.tasks.search.descent import CoordinateDescent
from tilewright.tasks.search.evolution import EvolutionarySearch
from tilewright.tasks.search.grid import GridSearch
from tilewright.tasks.search.mutators import (
    MutateComputeLocation,
    MutateDecision,
    MutateParallel,
    MutateTileSize,
    MutateUnroll,
    Mutator,
    default_mutators,
)
from tilewright.tasks.search.postprocs import LimitUnrolling, ParallelizeOutermost, Postproc, VectorizeInnermost
from tilewright.tasks.search.replay import ReplayFunc, ReplayTrace
from tilewright.tasks.search.scheduler import GradientBased, RoundRobin, TaskScheduler
from tilewright.tasks.search.space import RuleSpace, ScheduleFn, SpaceGenerator
from tilewright.tasks.search.store_database import StoreDatabase
from tilewright.tasks.search.strategy import SearchStrategy

if TYPE_CHECKING:
    from tilewright.tasks.search.samplers import OptunaSearch
    from tilewright.tasks.search.study import open_study
else:
    _NEED_OPTUNA = {"OptunaSearch": "samplers", "open_study": "study"}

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
