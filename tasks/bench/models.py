"""Times a whole model, layer by layer and against ONNX Runtime."""

import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilewright.kernels.expr.dtypes import is_float
from tilewright.kernels.graph.model import Model
from tilewright.kernels.graph.profile import Profile
from tilewright.kernels.graph.source import Shapes, dimensions_of, dynamic_dimensions, shape_at
from tilewright.kernels.platform.timing_lock import timing_alone
from tilewright.kernels.platform.topology import on_timing_cores
from tilewright.kernels.runtime.arrays import Array
from tilewright.tasks.bench.peers import ORT, load_peer, missing_packages
from tilewright.tasks.bench.race import race


@dataclass(frozen=True)
class ModelComparison:
    """The last two are None without ONNX Runtime."""

    profile: Profile
    seconds: float
    ort_seconds: float | None
    error: float | None  # the largest difference from ONNX Runtime, as a share of the output's largest magnitude


def sample_inputs(model: Model, shapes: Shapes | None = None) -> dict[str, Array]:
    """Random floats, and integers that are safe as any model's indices and masks. Ranges give their last size."""
    rng, sizes = np.random.default_rng(0), {}
    if dynamic_dimensions(model.inputs):
        (dimensions := dimensions_of(model.inputs, shapes)).require_all()
        sizes = dimensions.examples()[-1]
    return {
        x.name: np.asarray((rng.standard_normal if is_float(x.dtype) else np.zeros)(shape_at(x, sizes)), x.dtype)
        for x in model.inputs
    }


def _ort_session(path: str | os.PathLike[str], threads: int) -> Any:
    if missing_packages(ORT):
        return None
    load_peer(ORT)  # which imports it with its telemetry off
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4
    try:
        return onnxruntime.InferenceSession(os.fspath(path), options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors have no other base class
        warnings.warn(f"ONNX Runtime cannot load {path}, so there is no race: {error}", stacklevel=1)
        return None


def compare_model(
    model: Model, path: str | os.PathLike[str], inputs: Mapping[str, Array], threads: int, seconds: float
) -> ModelComparison:
    """Both sides take NumPy arrays and return new ones."""
    ours = partial(model, **inputs)
    teams: dict[str, list[Callable[[], object]]] = {"ours": [ours]}
    error = None
    if session := _ort_session(path, threads):
        teams[ORT] = [theirs := partial(session.run, None, dict(inputs))]
        outputs = ours() if len(model.outputs) > 1 else [ours()]
        error = float(np.max([_difference(*pair) for pair in zip(outputs, theirs(), strict=True)]))
    with timing_alone(), on_timing_cores(threads):
        profile, times = model.profile(**inputs), race(teams, seconds, threads, lap=0.1)
    return ModelComparison(profile, times["ours"].seconds, times[ORT].seconds if ORT in times else None, error)


def _difference(got: Array, wanted: Array) -> float:
    wanted = wanted.astype(np.float64)
    return float(np.abs(got - wanted).max(initial=0) / (np.abs(wanted).max(initial=0) or 1))
