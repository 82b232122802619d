"""What users call: a source, with an executable for each kind of call that it has met."""

import statistics
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from itertools import combinations
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.graph.executable import Executable
from tilewright.kernels.graph.guards import CallNeeded
from tilewright.kernels.graph.plan import ExecutionPlan
from tilewright.kernels.graph.profile import LayerTime, Profile
from tilewright.kernels.graph.source import Shapes, Source, TensorSpec, dimensions_of, plan_for, unnamed_dimension
from tilewright.kernels.index.affine import ONE, Var
from tilewright.kernels.runtime.arrays import (
    ArgumentError,
    Array,
    aligned_empty,
    input_array,
    is_plain,
    note_writes,
    output_array,
)
from tilewright.kernels.runtime.kernel import Kernel
from tilewright.kernels.runtime.signature import shape_at

MOST_PLANS = 8  # that a model keeps; the one that was used longest ago makes room
_REMEMBERED_SHAPES = 256

# For each workload, a kernel and whether it is tuned.
KernelSupply: TypeAlias = Callable[[Sequence[Workload]], Sequence[tuple[Kernel, bool]]]


class _Dispatch(NamedTuple):
    executable: Executable
    sizes: dict[Var, int]
    shapes: list[tuple[int, ...]]  # of the outputs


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
        self._source: Source | None = source
        self._supply, self._dynamic = supply, not fixed
        self._kernels: dict[str, tuple[Kernel, bool]] = {}
        self._executables: list[Executable] = []  # the one that was used last comes first
        self._reset()
        with suppress(CallNeeded):
            if any(spec.shape is None for spec in self.inputs):
                raise CallNeeded
            plan = plan_for(source, self.inputs, typical := dimensions.typical(), actual=fixed)
            _check_whole(source, plan)
            if not plan.postponed:
                self._add(plan)
                self.outputs = tuple(_spec(port.tensor) for port in plan.outputs)
                self.memory = int(plan.arena.evaluate({size: typical[size.name] for size in plan.sizes}))
                self._source = None if fixed else source  # so that the weights as they were given can be freed
        if self._source:
            self._source.shelve()

    def __call__(self, /, *inputs: object, **named: object) -> Any:
        out = None if any(spec.name == "out" for spec in self.inputs) else named.pop("out", None)
        arrays = self._checked(inputs, named)
        executable, sizes, shapes = self._dispatch(arrays)
        tensors = [port.tensor for port in executable.plan.outputs]
        given = [None] * len(shapes) if out is None else _outputs(out, tensors, shapes)
        # Kernels write only to plain memory that they do not read. Any other output is filled from a copy.
        results = [
            array
            if array is not None and is_plain(array) and not any(np.may_share_memory(array, x) for x in arrays)
            else aligned_empty(shape, tensor.dtype)
            for array, shape, tensor in zip(given, shapes, tensors, strict=True)
        ]
        if out is not None:
            note_writes(out if isinstance(out, tuple | list) else [out])
        executable.run(arrays, results, sizes)
        for array, result in zip(given, results, strict=True):
            if array is not None and array is not result:
                array[...] = result
        return out if out is not None else results[0] if len(results) == 1 else tuple(results)

    def profile(self, /, *inputs: object, **named: object) -> Profile:
        """Each layer's median time over a second of whole runs, so that it meets the caches as it does in use."""
        arrays, runs = self._checked(inputs, named), list[list[float]]()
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

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(map(repr, specs)) for specs in (self.inputs, self.outputs))
        layers = f", {len(self._executables[0].plan.layers)} layers" if self._executables else ""
        return f"<Model ({inputs}) -> {outputs}{layers}>"

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if name not in ("_lock", "_bound", "_dispatches")}
        return state if self._source is None else state | {"_executables": []}  # symbolic sizes do not pickle

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._reset()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._bound = WeakValueDictionary[Any, Kernel]()
        self._dispatches: dict[tuple[Any, ...], _Dispatch] = {}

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
                assert self._source is not None, "a model of fixed shapes has one plan, which serves them"
                named = {spec.name: array for spec, array in zip(inputs, arrays, strict=True)}
                plan = plan_for(self._source, inputs, sizes, arrays=named)
                _check_whole(self._source, plan)
                executable, solved = self._add(plan), {size: sizes[size.name] for size in plan.sizes}
            if len(self._dispatches) >= _REMEMBERED_SHAPES:
                self._dispatches.clear()
            results = [shape_at(port.tensor, solved) for port in executable.plan.outputs]
            self._dispatches[shapes] = found = _Dispatch(executable, solved, results)
            self.memory = int(executable.plan.arena.evaluate(solved))
            return found

    def _add(self, plan: ExecutionPlan) -> Executable:
        lacking = [workload for workload, _ in plan.workloads() if workload.key not in self._kernels]
        self._kernels |= zip((workload.key for workload in lacking), self._supply(lacking), strict=True)
        kernels = {key: kernel for key, (kernel, _) in self._kernels.items()}
        executable = Executable(plan, kernels, self._bound if self._dynamic or plan.fixed_inputs else None)
        self._executables = [executable, *self._executables[: MOST_PLANS - 1]]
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

    def _checked(self, ordered: Sequence[object], named: Mapping[str, object]) -> list[Array]:
        rest = [spec.name for spec in self.inputs[len(ordered) :]]
        if len(ordered) > len(self.inputs) or named.keys() != set(rest):
            got = f"{len(ordered)} in order" + (f" and {', '.join(named)} by name" if named else "")
            wanted = ", ".join(spec.name for spec in self.inputs)
            raise ArgumentError(f"the model takes the inputs ({wanted}), each once; got {got}")
        return list(map(_input, (*ordered, *(named[name] for name in rest)), self.inputs))

    def _sizes(self, shapes: Sequence[tuple[int, ...]]) -> tuple[list[TensorSpec], dict[str, int]]:
        """The inputs, each with a rank, and the sizes of their dynamic dimensions."""
        inputs, sizes, first = [], dict[str, int](), dict[str, str]()
        for spec, shape in zip(self.inputs, shapes, strict=True):
            unnamed = tuple(unnamed_dimension(spec.name, axis) for axis in range(len(shape)))
            declared = unnamed if spec.shape is None else spec.shape
            pairs = list(zip(declared, shape, strict=False))
            if len(declared) != len(shape) or any(isinstance(d, int) and d != n for d, n in pairs):
                hint = "" if self._dynamic else ": a model that is loaded without shapes= takes any size that it can"
                wanted = str(declared).replace("'", "")
                raise ArgumentError(f"input {spec.name} must have the shape {wanted}, not {shape}{hint}")
            for name, size in ((d, n) for d, n in pairs if isinstance(d, str)):
                first.setdefault(name, spec.name)
                if sizes.setdefault(name, size) != size:
                    raise ArgumentError(
                        f"the dimension {name} is {sizes[name]} in {first[name]} and {size} in {spec.name}: "
                        "the model declares them equal"
                    )
            inputs.append(spec._replace(shape=declared))
        return inputs, sizes


def _check_whole(source: Source, plan: ExecutionPlan) -> None:
    if plan.gaps:
        raise InputError(f"{source.name} cannot run, as it has {plan.gaps}. Its other layers can still be tuned")


def _spec(tensor: Tensor) -> TensorSpec:
    return TensorSpec(tensor.name, tuple(str(n) if n.terms else n.offset for n in tensor.extents), tensor.dtype)


def _input(given: object, spec: TensorSpec) -> Array:
    if type(given) is np.ndarray and given.dtype == spec.dtype and is_plain(given):
        return given
    if isinstance(dtype := getattr(given, "dtype", None), np.dtype) and dtype.name != spec.dtype:
        raise ArgumentError(
            f"input {spec.name} must have dtype {spec.dtype}, as the model declares, not {dtype}: "
            f'convert it with .astype("{spec.dtype}")'
        )
    return input_array(given, Tensor(spec.name, (ONE,) * len(spec.shape or ()), spec.dtype))


def _outputs(out: object, tensors: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> list[Any]:
    given, names = out if isinstance(out, tuple | list) else (out,), ", ".join(tensor.name for tensor in tensors)
    if len(given) != len(tensors):
        raise ArgumentError(f"out= must hold an array for each output ({names}), and holds {len(given)}")
    arrays = list(map(output_array, given, tensors))
    for array, tensor, shape in zip(arrays, tensors, shapes, strict=True):
        if array.shape != shape:
            raise ArgumentError(f"output {tensor.name} must have the shape {shape} for these inputs, not {array.shape}")
    if any(np.shares_memory(first, second) for first, second in combinations(arrays, 2)):
        raise ArgumentError(f"the outputs ({names}) share memory: give each its own array")
    return arrays
