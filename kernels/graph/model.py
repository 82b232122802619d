"""What users call: a source, with an executable for each kind of call that it has met."""

import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.graph.executable import BoundLayer, Executable
from tilewright.kernels.graph.guards import CallNeeded
from tilewright.kernels.graph.plan import ExecutionPlan
from tilewright.kernels.graph.profile import LayerTime, Profile
from tilewright.kernels.graph.source import Shapes, Source, dimensions_of, plan_for, unnamed_dimension
from tilewright.kernels.index.affine import Var
from tilewright.kernels.runtime.arrays import (
    Array,
    aligned_empty,
)
from tilewright.kernels.runtime.kernel import KERNEL_USERS, Kernel
from tilewright.kernels.runtime.ports import TensorSpec, dimension_sizes, model_arguments, model_results
from tilewright.kernels.runtime.signature import shape_at

MOST_PLANS = 8  # that a model keeps; the one that was used longest ago makes room
_REMEMBERED_SHAPES = 256

# For each workload, a kernel and whether it is tuned.
KernelSupply: TypeAlias = Callable[[Sequence[Workload]], Sequence[tuple[Kernel, bool]]]


class _Dispatch(NamedTuple):
    executable: Executable
    sizes: dict[Var, int]
    shapes: list[tuple[int, ...]]  # of the outputs


class _Planning(NamedTuple):
    """What `plan_for` was given."""

    inputs: Sequence[TensorSpec]
    sizes: Mapping[str, int]
    actual: bool


class Model:
    """A model with a kernel for each layer, and its weights packed. `tw.load_model` makes one.

    `model(a, b)` takes the inputs in order or by name, and returns a new array, or a tuple of them for several outputs.
    With `out=` it writes into those arrays. Any number of threads may call one model at once.
    """

    def __init__(self, source: Source, supply: KernelSupply, shapes: Shapes | None = None) -> None:
        dimensions = dimensions_of(source.inputs, shapes)
        fixed = dimensions.is_fixed
        self.inputs = dimensions.fixed_inputs() if fixed else dimensions.inputs
        self.outputs, self.memory = source.outputs, 0
        self._source, self._supply, self._dynamic = source, supply, not fixed
        self._kernels: dict[str, tuple[Kernel, bool]] = {}
        self._reset()
        with suppress(CallNeeded):
            if any(spec.shape is None for spec in self.inputs):
                raise CallNeeded
            plan = plan_for(source, self.inputs, typical := dimensions.typical(), actual=fixed)
            check_whole(source, plan)
            if not plan.postponed:
                self._add(plan, _Planning(self.inputs, typical, fixed))
                self.outputs = tuple(spec_of(port.tensor) for port in plan.outputs)
                self.memory = int(plan.arena.evaluate({size: typical[size.name] for size in plan.sizes}))
        source.shelve()

    def __call__(self, /, *inputs: object, **named: object) -> Any:
        arrays, out = model_arguments(self.inputs, inputs, named)
        executable, sizes, shapes = self._dispatch(arrays)
        tensors = [port.tensor for port in executable.plan.outputs]
        return model_results(tensors, shapes, out, arrays, lambda results: executable.run(arrays, results, sizes))

    def profile(self, /, *inputs: object, **named: object) -> Profile:
        """Each layer's median time over a second of whole runs, so that it meets the caches as it does in use."""
        arrays, runs = model_arguments(self.inputs, inputs, named)[0], list[list[float]]()
        executable, sizes, shapes = self._dispatch(arrays)
        plan, deadline = executable.plan, time.perf_counter() + 1
        results = [aligned_empty(shape, port.tensor.dtype) for shape, port in zip(shapes, plan.outputs, strict=True)]
        while len(runs) < 3 or (time.perf_counter() < deadline and len(runs) < 200):
            runs.append(executable.time_layers(arrays, results, sizes))
        rows = []
        for layer, seconds in zip(plan.layers, map(statistics.median, zip(*runs, strict=True)), strict=True):
            tuned = self._kernels[layer.workload.key][1]
            rows.append(LayerTime(layer.name, layer.workload.name, seconds, layer.workload_at(sizes).flops, tuned))
        return Profile(tuple(rows))

    def follow_kernels(self) -> None:
        """Packs the weights again for kernels that were replaced. Calls meanwhile run as before."""
        kernels = {key: kernel for key, (kernel, _) in self._kernels.items()}
        for old, (inputs, sizes, actual) in list(self._plannings.items()):
            if replaced := old.replaced_among(kernels):
                plan = plan_for(self._source, inputs, sizes, actual, old.plan.fixed_inputs if actual else None)
                new = Executable(plan, kernels, self._bound)
                with self._lock:
                    if old in self._plannings:
                        self._plannings[new] = self._plannings.pop(old)
                        self._executables = [new if each is old else each for each in self._executables]
                        self._kernels |= {key: (kernels[key], True) for key in replaced}
                        self._dispatches.clear()

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(repr, specs)) for specs in (self.inputs, self.outputs))
        layers = f", {len(self._executables[0].plan.layers)} layers" if self._executables else ""
        return f"<Model ({inputs}) -> {outputs}{layers}>"

    def __getstate__(self) -> dict[str, Any]:
        """Without its executables, which the first call makes again."""
        local = ("_lock", "_bound", "_dispatches", "_executables", "_plannings")
        return {name: value for name, value in vars(self).items() if name not in local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._bound = WeakValueDictionary[Any, BoundLayer]()
        self._dispatches: dict[tuple[Any, ...], _Dispatch] = {}
        self._executables: list[Executable] = []  # the one that was used last comes first
        self._plannings: dict[Executable, _Planning] = {}
        KERNEL_USERS.add(self)

    def _dispatch(self, arrays: Sequence[Array]) -> _Dispatch:
        shapes = tuple(array.shape for array in arrays)
        found = self._dispatches.get(shapes)
        if found is not None and self._brings_fixed_inputs(found.executable.plan, arrays):
            return found
        inputs, sizes = self._sizes(shapes)
        with self._lock:
            for executable in self._executables:
                solved = executable.plan.sizes_for(shapes)
                if solved is not None and self._brings_fixed_inputs(executable.plan, arrays):
                    self._executables.sort(key=lambda each: each is not executable)
                    break
            else:
                named = {spec.name: array for spec, array in zip(inputs, arrays, strict=True)}
                plan = plan_for(self._source, inputs, sizes, arrays=named)
                check_whole(self._source, plan)
                executable = self._add(plan, _Planning(inputs, sizes, True))
                solved = {size: sizes[size.name] for size in plan.sizes}
            if len(self._dispatches) >= _REMEMBERED_SHAPES:
                self._dispatches.clear()
            results = [shape_at(port.tensor, solved) for port in executable.plan.outputs]
            self._dispatches[shapes] = found = _Dispatch(executable, solved, results)
            self.memory = int(executable.plan.arena.evaluate(solved))
            return found

    def _add(self, plan: ExecutionPlan, planning: _Planning) -> Executable:
        lacking = [workload for workload, _ in plan.workloads() if workload.key not in self._kernels]
        self._kernels |= zip((workload.key for workload in lacking), self._supply(lacking), strict=True)
        kernels = {key: kernel for key, (kernel, _) in self._kernels.items()}
        executable = Executable(plan, kernels, self._bound if self._dynamic or plan.fixed_inputs else None)
        self._executables = [executable, *self._executables[: MOST_PLANS - 1]]
        self._plannings = {each: self._plannings.get(each, planning) for each in self._executables}
        used = {layer.workload.key for each in self._executables for layer in each.plan.layers}
        self._kernels = {key: self._kernels[key] for key in used}
        self._dispatches.clear()
        return executable

    def _brings_fixed_inputs(self, plan: ExecutionPlan, arrays: Sequence[Array]) -> bool:
        fixed = plan.fixed_inputs
        pairs = (
            (fixed[spec.name], array) for spec, array in zip(self.inputs, arrays, strict=True) if spec.name in fixed
        )
        return not fixed or all(a.shape == b.shape and a.tobytes() == b.tobytes() for a, b in pairs)

    def _sizes(self, shapes: Sequence[tuple[int, ...]]) -> tuple[list[TensorSpec], dict[str, int]]:
        """The inputs, each with a rank, and the sizes of their dynamic dimensions."""
        inputs = [
            spec._replace(shape=tuple(unnamed_dimension(spec.name, axis) for axis in range(len(shape))))
            if spec.shape is None
            else spec
            for spec, shape in zip(self.inputs, shapes, strict=True)
        ]
        hint = "" if self._dynamic else ": a model that is loaded without shapes= takes any size that it can"
        return inputs, dimension_sizes(inputs, shapes, hint)


def check_whole(source: Source, plan: ExecutionPlan) -> None:
    if plan.gaps:
        raise InputError(f"{source.name} cannot run, as it has {plan.gaps}. Its other layers can still be tuned")


def spec_of(tensor: Tensor) -> TensorSpec:
    return TensorSpec(tensor.name, tuple(str(n) if n.terms else n.offset for n in tensor.extents), tensor.dtype)
