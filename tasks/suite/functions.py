"""A call of a `tw.jit` function as a WORKLOAD: the kernels of its program."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.nodes import Binary
from tilewright.kernels.expr.normal import normal_body
from tilewright.kernels.expr.walk import postorder
from tilewright.kernels.expr.workload import Workload
from tilewright.tasks.tuning.job import Job

if TYPE_CHECKING:
    from tilewright.kernels.frontends.numpy.function import ExampleCall
    from tilewright.kernels.graph.plan import ExecutionPlan

_MODULE = "tilewright.kernels.frontends.numpy.function"  # which whoever has no such function need not import


def is_example(thing: object) -> "TypeGuard[ExampleCall]":
    return type(thing).__module__ == _MODULE and isinstance(thing, tuple)


def is_compiled_function(thing: object) -> bool:
    return any(kind.__module__ == _MODULE for kind in type(thing).__mro__) and callable(thing)


def jobs_of_example(example: "ExampleCall") -> list[Job]:
    """Random data would not do for a loop, which may be unstable on it, or for indices. Those get the call's own."""
    plan, arrays = example.plan()
    if not plan.layers:
        raise InputError(
            f"{getattr(example.function, '__name__', 'the function')} computes nothing that could be tuned"
        )
    last = max((place for place, layer in enumerate(plan.layers) if _needs_data(layer.workload)), default=-1)
    given = dict(zip(range(last + 1), _inputs_of_layers(plan, arrays), strict=False))
    return [
        Job(layer.workload, inputs=given[place] if _needs_data(layer.workload) else None)
        for place, layer in enumerate(plan.layers)
    ]


def _needs_data(workload: Workload) -> bool:
    computed = [tensor for tensor in workload.tensors if tensor.body is not None]
    nodes = (node for tensor in computed for node in postorder(normal_body(tensor)))
    indexes = any(isinstance(node, Binary) and node.op in ("checked", "at") for node in nodes)
    return indexes or any(workload.time_loops.values())


def _inputs_of_layers(plan: "ExecutionPlan", arrays: Sequence[Any]) -> Iterator[list[Any]]:
    from tilewright.kernels.backends.compile import build

    held = plan.constants | {port.buffer: array for port, array in zip(plan.inputs, arrays, strict=True)}
    for layer in plan.layers:
        tensors = layer.workload.inputs
        buffers = zip(filter(None, layer.inputs), tensors, strict=False)
        inputs = [*(np.array(held[buffer], x.dtype).reshape(x.shape) for buffer, x in buffers), *layer.constants]
        yield inputs
        results = build(layer.workload, threads=1)(*inputs)
        held.update(zip(layer.outputs, results if isinstance(results, tuple) else [results], strict=True))
