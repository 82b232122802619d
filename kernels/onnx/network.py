"""A model as a list of layers, each a workload with its buffers and weights."""

import os
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.onnx.fusion import epilogues, fuse, readers_of
from tilewright.kernels.onnx.importer import import_graph
from tilewright.kernels.onnx.layers import Layer, layer_of
from tilewright.kernels.onnx.layouts import choose_layouts
from tilewright.kernels.onnx.reading import read_model
from tilewright.kernels.onnx.shapes import Shapes
from tilewright.kernels.onnx.values import Value, copy, in_order


@dataclass(frozen=True)
class Network:
    inputs: dict[str, Value]
    outputs: list[tuple[str, Value, Value]]  # the name, the value, and the buffer that holds it row-major
    layers: list[Layer]
    gaps: str  # what keeps the whole model from running, if anything

    def workloads(self) -> list[tuple[Workload, int]]:
        """The distinct ones, each with the number of layers that call it."""
        first = {layer.workload.key: layer.workload for layer in reversed(self.layers)}
        return [(first[key], count) for key, count in Counter(layer.workload.key for layer in self.layers).items()]


def read_network(path: str | os.PathLike[str], shapes: Shapes | None = None) -> Network:
    model = read_model(path)
    try:
        return network_of(model, shapes or {})
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def network_of(model: Any, shapes: Shapes) -> Network:
    graph = import_graph(model, shapes)
    outputs = [(name, copy(value, "output")) for name, value in graph.outputs]
    values = in_order(value for _, value in outputs)
    readers = readers_of(values)
    runs = epilogues(values, readers)
    layouts = choose_layouts(values, runs)
    groups = [group for group in fuse(values, readers, runs) if layouts[group.result].base is None]
    return Network(
        graph.inputs,
        [(name, value, layouts[value].base or value) for name, value in outputs],
        [layer_of(group, layouts) for group in groups],
        _gaps(graph.unsupported, graph.skipped),
    )


def _gaps(unsupported: Counter[str], skipped: int) -> str:
    if not unsupported:
        return ""
    names = ", ".join(name if count == 1 else f"{name} ({count} nodes)" for name, count in sorted(unsupported.items()))
    hidden = f", which hide the shapes of {skipped} more node{'s' * (skipped > 1)}" if skipped else ""
    return f"unsupported operators: {names}{hidden}"
