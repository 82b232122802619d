"""Runs a function on stand-ins until an attempt gets through, and keeps what it did as a source of graphs."""

from __future__ import annotations

import inspect
import linecache
import re
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.frontends.numpy import functions, indexing  # noqa: F401  # which register what they translate
from tilewright.kernels.frontends.numpy.arrays import (
    Counter,
    Symbolic,
    Traced,
    concrete,
    leaves,
    lift,
    refuse_selection,
)
from tilewright.kernels.frontends.numpy.checks import ARGUMENTS, KEYWORDS
from tilewright.kernels.frontends.numpy.dispatch import StandIn
from tilewright.kernels.frontends.numpy.environment import Environment
from tilewright.kernels.frontends.numpy.inputs import Geometry, Inputs, Packing, overlaps, packed
from tilewright.kernels.frontends.numpy.libraries import is_traced
from tilewright.kernels.frontends.numpy.trace import ACTIVE, CallTrace, Hints, Restart, TraceError
from tilewright.kernels.frontends.numpy.views import Storage, of_array
from tilewright.kernels.graph.graph import TensorGraph
from tilewright.kernels.graph.merging import add_to_graph
from tilewright.kernels.runtime.arrays import Array
from tilewright.kernels.runtime.ports import TensorSpec

# From the program's new arrays and the call's own, to what the function returns or a part of that.
Builder = Callable[[Sequence[Array], Sequence[Array]], Any]


class Interface(NamedTuple):
    """How a call meets the program. Its inputs are the `packings`, of which the last `written` are outputs too."""

    read: Callable[[Any, Any], tuple[Array, ...] | None]  # a call's arrays, if all else is as it was
    geometries: list[Geometry | None]
    overlaps: list[tuple[int, int, int]]
    packings: list[Packing]
    written: int
    build: Builder


class TracedCall:
    """A function as it ran for one call. It holds none of that call's arrays."""

    def __init__(self, name: str, trace: CallTrace, inputs: Inputs, result: Any) -> None:
        self.name, self._draft, self._constants = name, trace.draft, trace.constants
        self._fresh: dict[Storage, int] = {}
        self._results: list[Tensor] = []
        changed = [each for each in inputs.inputs if each.is_written]
        updates = [packed(Traced(each.storage).parts, each.order) for each in changed]
        self._inputs, self._numbers = inputs, {}
        self._whole = {x.storage for x in leaves(result) if isinstance(x, Traced) and not x.steps and x.storage.born}
        build = self._builder(result)
        used = set(trace.draft.under([*updates, *self._results]))
        ports = [x for x in inputs.inputs if not x.is_written and (x.tensor in used or not x.is_number)] + changed
        members = [member for each in ports for member in each.members]
        self._numbers.update({member: place for place, member in enumerate(members)})
        arrays = [inputs.arrays[member] for member in members]
        packings = [Packing(tuple(map(self._numbers.__getitem__, x.members)), x.order) for x in ports]
        self.interface = Interface(
            trace.checks.reader([inputs.slots[member] for member in members]),
            list(map(Geometry.of, arrays)),
            overlaps(arrays, [n for each in packings[len(ports) - len(changed) :] for n in each.members]),
            packings,
            len(changed),
            build,
        )
        del self._inputs, self._fresh, self._whole
        tensors, self._results = [each.tensor for each in ports], [*updates, *self._results]
        self._placeholders = dict(zip(_symbols([x.name for x in tensors]), tensors, strict=True))
        self.inputs = tuple(map(_spec, self._placeholders, tensors))
        self.as_given = sorted(range(len(ports)), key=lambda n: ports[n].members[0])  # the inputs in the call's order
        self._overwrites = {f"{spec.name}_after": spec.name for spec in self.inputs[len(ports) - len(changed) :]}
        count = len(self._results) - len(changed)
        names = [*self._overwrites, *(f"result{n if count > 1 else ''}" for n in range(count))]
        names = _symbols([*(spec.name for spec in self.inputs), *names])[len(ports) :]
        self._overwrites = dict(zip(names, self._overwrites.values(), strict=False))
        self.outputs = tuple(map(_spec, names, self._results))

    def translate(self, graph: TensorGraph) -> None:
        given = {self._placeholders[tensor.name]: tensor for tensor in graph.inputs}
        given |= {tensor: graph.constant(array) for tensor, array in self._constants.items()}
        graph.overwrites = self._overwrites
        add_to_graph(self._draft, [(x.name, y) for x, y in zip(self.outputs, self._results, strict=True)], given, graph)

    def shelve(self) -> None:
        pass

    def _builder(self, value: Any) -> Builder:
        if isinstance(value, Symbolic):
            return self._array_builder(value)
        if isinstance(value, dict | tuple | list) and not issubclass(type(value), StandIn):
            kind = getattr(type(value), "__stands_for__", type(value))
            parts = list(map(self._builder, value.values() if isinstance(value, dict) else value))
            keys = list(value)
            make = (
                (lambda x: dict(zip(keys, x, strict=True))) if isinstance(value, dict) else getattr(kind, "_make", kind)
            )
            keys = keys if isinstance(value, dict) else []
            return lambda outputs, arrays: make([part(outputs, arrays) for part in parts])
        if (kind := getattr(type(value), "__stands_for__", None)) and hasattr(value, "__dict__"):
            fields = self._builder(vars(value))

            def instance(outputs: Sequence[Array], arrays: Sequence[Array]) -> Any:
                vars(made := object.__new__(kind)).update(fields(outputs, arrays))
                return made

            return instance
        if isinstance(value, np.ndarray):
            return self._array_builder(lift(value))
        if not isinstance(value, int | float | complex | str | bytes | np.generic | np.dtype | range | None):
            raise TraceError(
                f"the function returns a {value.__class__.__name__}: return arrays and numbers, or containers of them"
            )
        return lambda outputs, arrays: value

    def _array_builder(self, value: Symbolic) -> Builder:
        x = lift(value) if isinstance(value, Traced | Counter) else refuse_selection()
        if x.is_constant and (x.kind != "array" or 0 in x.shape):
            constant = concrete(x)
            return lambda outputs, arrays: constant if constant.__class__ is not np.ndarray else constant.copy()
        numbers, steps = self._numbers, x.steps
        if x.kind == "array" and all(step.is_fixed for step in steps):
            # The caller's array, or a view of it, is returned as that.
            for member, traced in enumerate(self._inputs.traced):
                if traced is x or (traced.storage is x.storage and not traced.steps):
                    steps = () if traced is x else steps
                    return lambda outputs, arrays, member=member: of_array(arrays[numbers[member]], steps)  # type: ignore[misc]
        if x.steps and x.storage in self._whole and x.storage not in self._fresh:
            self._array_builder(Traced(x.storage))
        if x.storage not in self._fresh or not all(step.is_fixed for step in steps):
            self._results.append(packed(x.parts, range(x.ndim)))
            place, steps = len(self._results) - 1, ()
            self._fresh |= {} if x.steps else {x.storage: place}
        else:
            place = self._fresh[x.storage]
        dtype, kind = x.storage.dtype if steps else x.dtype, x.kind
        if dtype.kind != "c" and kind == "array" and not steps:
            return lambda outputs, arrays: outputs[place]

        def build(outputs: Sequence[Array], arrays: Sequence[Array]) -> Any:
            array = of_array(outputs[place].view(dtype)[..., 0] if dtype.kind == "c" else outputs[place], steps)
            return array if kind == "array" else array[()] if kind == "scalar" else array.item()

        return build


def traced_call(function: Any, args: Sequence[Any], kwargs: dict[str, Any], floats: dict[str, Any]) -> TracedCall:
    """`floats` is the function's own, for its `Environment`."""
    hints, name, first_error = Hints(), getattr(function, "__name__", type(function).__name__), None
    while True:
        trace = CallTrace(hints)
        token = ACTIVE.set(trace)
        try:
            return _attempt(function, name, trace, args, kwargs, floats)
        except Restart:
            pass
        except Exception as error:
            # An error may come of a counter where Python expects an integer. If so, writing the loop out gets past it.
            site = next(iter([*trace.abandoned, *(loop.site for loop in reversed(trace.loops))]), None)
            if isinstance(error, TraceError):
                raise (first_error if first_error and trace.is_too_long else _at_users_line(error, function)) from None
            if site is None:
                raise
            first_error = first_error or error
            hints.unrolled[site] = f"its body raised {type(error).__name__}"
        finally:
            ACTIVE.reset(token)


def _attempt(
    function: Any, name: str, trace: CallTrace, args: Sequence[Any], kwargs: dict[str, Any], floats: dict[str, Any]
) -> TracedCall:
    environment, checks = Environment(floats), trace.checks
    checks.refuse_if(f"len({ARGUMENTS}) != {len(args)}")
    checks.refuse_if(f"list({KEYWORDS}) != {checks.hold(list(kwargs))}" if kwargs else KEYWORDS)
    labels = []
    with suppress(ValueError, TypeError):  # it has no signature
        labels = [x.name for x in inspect.signature(function).parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD]
    ordered = [
        environment.stand_in(
            value, checks.fetch(f"{ARGUMENTS}[{n}]"), labels[n] if n < len(labels) else f"argument{n}", True
        )
        for n, value in enumerate(args)
    ]
    named = {
        k: environment.stand_in(v, checks.fetch(f"{KEYWORDS}[{checks.hold(k)}]"), k, True) for k, v in kwargs.items()
    }
    try:
        result = environment.stand_in(function, checks.hold(function), name)(*ordered, **named)
    finally:
        if trace.stopped:
            raise trace.stopped
    if trace.abandoned:
        trace.unroll(trace.abandoned[0], "it may end early")
    environment.check_unchanged()
    environment.keep_apart()
    environment.inputs.check_overlaps()
    return TracedCall(name, trace, environment.inputs, result)


def _at_users_line(error: TraceError, function: Any) -> TraceError:
    """The last line of theirs that was running, or else where the function begins."""
    frames = [(x.f_code, line) for x, line in traceback.walk_tb(error.__traceback__) if is_traced(x)]
    if code := getattr(inspect.unwrap(function), "__code__", None):
        frames.insert(0, (code, code.co_firstlineno))
    if not frames:
        return error
    code, line = frames[-1]
    source = linecache.getline(code.co_filename, line).strip()
    place = f'File "{code.co_filename}", line {line}, in {code.co_name}' + (f"\n    {source}" if source else "")
    return TraceError(f"{error}\n  {place}")


def _symbols(names: Sequence[str]) -> list[str]:
    """Distinct, and fit for C."""
    symbols: list[str] = []
    for name in names:
        symbols.append(symbol := re.sub(r"\W", "_", name, flags=re.ASCII))
        while symbols[-1] in symbols[:-1]:
            symbols[-1] = symbol = f"{symbol}_"
    return symbols


def _spec(name: str, tensor: Tensor) -> TensorSpec:
    return TensorSpec(name, tensor.shape, tensor.dtype)
