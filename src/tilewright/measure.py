"""Building and timing candidates. The remote classes need `tilewright[remote]`, and import Dask on first use."""

from importlib import import_module
from typing import TYPE_CHECKING

from tilewright.kernels.outcomes import MeasureErrorNo
from tilewright.tasks.measure.builder import LocalBuilder
from tilewright.tasks.measure.health import MeasurementError
from tilewright.tasks.measure.measurer import (
    MeasureCallback,
    ProgramBuilder,
    ProgramMeasurer,
    ProgramRunner,
    PythonBasedMeasureCallback,
)
from tilewright.tasks.measure.records import BuildResult, MeasureInput, MeasureResult, MeasureTask
from tilewright.tasks.measure.runner import LocalRunner

if TYPE_CHECKING:
    from tilewright.tasks.measure.remote.builder import RPCBuilder
    from tilewright.tasks.measure.remote.runner import RPCRunner
else:

    def __getattr__(name):
        module = {"RPCBuilder": "builder", "RPCRunner": "runner"}.get(name)
        if module is None:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(f"tilewright.tasks.measure.remote.{module}"), name)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"{name} needs Dask: pip install 'tilewright[remote]'", name=error.name) from None


__all__ = [
    "BuildResult",
    "LocalBuilder",
    "LocalRunner",
    "MeasureCallback",
    "MeasureErrorNo",
    "MeasureInput",
    "MeasureResult",
    "MeasureTask",
    "MeasurementError",
    "ProgramBuilder",
    "ProgramMeasurer",
    "ProgramRunner",
    "PythonBasedMeasureCallback",
    "RPCBuilder",
    "RPCRunner",
]
