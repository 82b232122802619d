"""Branches, loops and sequences. The graph has none of them: each is settled, or written out, before compiling."""

from typing import Any

from tilewright.kernels.expr.dtypes import BOOL, INDEX, is_float
from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.frontends.onnx.operators.movement import parts
from tilewright.kernels.frontends.onnx.operators.node import Node, Unsupported, Value, axis_in, converts
from tilewright.kernels.graph import shaping
from tilewright.kernels.index.affine import ONE, affine
from tilewright.kernels.ops import elementwise, layout

MOST_STEPS = 256  # of a loop that is written out


@converts("Identity")
def identity(node: Node) -> Any:
    return node.inputs[0]


@converts("If")
def branch(node: Node) -> tuple[Value, ...]:
    """A condition on sizes and flags picks a branch, as it compiles. With one on data, both branches are computed."""
    graph, branches = node.graph, [node.attributes[name] for name in ("then_branch", "else_branch")]
    if all(graph.is_setting(x) and not is_float(x.dtype) for x in graph.sources(node[0])):
        return tuple(node.run(branches[not node.array(0).item()], ()))
    condition, results = layout.regroup(node[0], ()), []
    for first, second in zip(*(node.run(each, ()) for each in branches), strict=True):
        if isinstance(first, list) or isinstance(second, list) or first.ndim != second.ndim:
            raise Unsupported("a condition on data, and branches of different shapes")
        for axis in range(first.ndim):
            first, second = shaping.matched(graph, (first, second), (axis, axis))
        if first.extents != second.extents:
            raise Unsupported("a condition on data, and branches of different shapes")
        results.append(elementwise.as_type(elementwise.where(condition, first, second), first.dtype))
    return tuple(results)


@converts("Loop")
def loop(node: Node) -> tuple[Value, ...]:
    graph, state = node.graph, [value for value in node.inputs[2:] if value is not None]
    count, going, steps = node.array(0).item() if node.optional(0) else None, node.optional(1), list[list[Value]]()
    while (count is None or len(steps) < count) and (going is None or graph.value(going).item()):
        if len(steps) == MOST_STEPS:
            raise Unsupported(f"more than {MOST_STEPS} steps")
        counters = graph.constant(len(steps), INDEX), graph.constant(True, BOOL)
        condition, *results = node.run(node.attributes["body"], (*counters, *state))
        going = condition if going is not None and isinstance(condition, Tensor) else None
        state = results[: len(state)]
        steps.append(results[len(state) :])
    if not steps and len(node.wanted) > len(state):
        raise Unsupported("no steps")
    return (*state, *(_stacked(node, list(column), 0) for column in zip(*steps, strict=True)))


@converts("Scan")
def scan(node: Node) -> tuple[Value, ...]:
    given, count = node.attributes, node.attributes["num_scan_inputs"]
    if node.opset < 9:
        raise Unsupported("opset 8")
    state: list[Any] = node.operands[:-count]
    scanned = zip(node.operands[-count:], given.get("scan_input_axes", [0] * count), strict=True)
    rows = [_unstacked(node, x, axis_in(x.ndim, axis)) for x, axis in scanned]
    backward, steps = given.get("scan_input_directions", [0] * count), []
    if not 0 < len(rows[0]) <= MOST_STEPS:
        raise Unsupported(f"no steps, or more than {MOST_STEPS}")
    for items in zip(*(row[:: -1 if back else 1] for row, back in zip(rows, backward, strict=True)), strict=True):
        results = node.run(given["body"], (*state, *items))
        state = results[: len(state)]
        steps.append(results[len(state) :])
    zeros = [0] * len(steps[0])
    settings = given.get("scan_output_axes", zeros), given.get("scan_output_directions", zeros)
    columns = zip(zip(*steps, strict=True), *settings, strict=True)
    return (*state, *(_stacked(node, list(column)[:: -1 if back else 1], axis) for column, axis, back in columns))


def _stacked(node: Node, tensors: list[Any], axis: int) -> Tensor:
    axis = axis_in(tensors[0].ndim + 1, axis)
    return shaping.concatenated(node.graph, [layout.expand_dims(x, [axis]) for x in tensors], axis)


def _unstacked(node: Node, x: Tensor, axis: int) -> list[Tensor]:
    ones = [ONE] * node.graph.guards.fixed(x.extents[axis])
    return [layout.squeeze(part, [axis]) for part in parts(node, x, axis, ones)]


def _sequence(node: Node) -> list[Tensor]:
    assert isinstance(node.inputs[0], list), "inference has checked it"
    return node.inputs[0]


@converts("SplitToSequence")
def split_to_sequence(node: Node) -> list[Tensor]:
    x, axis = node[0], node.axis()
    if node.optional(1) is None and not node.attributes["keepdims"]:
        return _unstacked(node, x, axis)
    if node.optional(1) is None or node[1].ndim == 0:
        (size,), extent = node.integers("split", 1, [1]), node.graph.guards.fixed(x.extents[axis])
        if size < 1 or not extent:
            raise Unsupported("empty parts")
        return parts(node, x, axis, [affine(min(size, extent - start)) for start in range(0, extent, size)])
    return parts(node, x, axis, node.sizes("split", 1))


@converts("SequenceConstruct")
def sequence_of(node: Node) -> list[Tensor]:
    return node.operands


@converts("SequenceAt")
def sequence_at(node: Node) -> Tensor:
    sequence, position = _sequence(node), node.array(1).item()
    if not -len(sequence) <= position < len(sequence):
        raise ValueError(f"a sequence of {len(sequence)} has no position {position}")
    return sequence[int(position)]


@converts("SequenceLength")
def sequence_length(node: Node) -> Tensor:
    return node.graph.constant(len(_sequence(node)), INDEX)


@converts("ConcatFromSequence")
def concat_sequence(node: Node) -> Tensor:
    sequence = _sequence(node)
    if node.attributes["new_axis"]:
        return _stacked(node, sequence, node.attributes["axis"])
    return shaping.concatenated(node.graph, sequence, node.axis(rank=sequence[0].ndim))
