"""LSTM, GRU and RNN."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from tilewright.kernels.expr.nodes import Tensor
from tilewright.kernels.frontends.onnx.operators.node import Node, Unsupported, converts
from tilewright.kernels.graph import shaping
from tilewright.kernels.ops import activations as a
from tilewright.kernels.ops import elementwise, layout, linear, recurrent

_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
# Each with the settings that it takes, and their defaults.
_ACTIVATIONS: dict[str, tuple[Any, dict[str, float]]] = {
    "elu": (a.elu, {"alpha": 1.0}),
    "hardsigmoid": (a.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "leakyrelu": (a.leaky_relu, {"alpha": 0.01}),
    "relu": (a.relu, {}),
    "sigmoid": (a.sigmoid, {}),
    "softplus": (a.softplus, {}),
    "softsign": (a.softsign, {}),
    "tanh": (a.tanh, {}),
    "thresholdedrelu": (a.thresholded_relu, {"alpha": 1.0}),
}


@converts(*_USUAL)
def layer(node: Node) -> tuple[Tensor, ...]:
    given, lengths = node.attributes, node.optional(4)
    backward = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}.get(given["direction"], [])
    if len(backward) != node[1].shape[0]:
        raise ValueError(f"weights {list(node[1].shape)} do not fit the direction {given['direction']!r}")

    def time_first(x: Tensor) -> Tensor:
        return layout.transpose(x, (1, 0, 2)) if given.get("layout") else x

    x, (_, rows, size), functions = time_first(node[0]), node[2].shape, _activations(node, len(backward))
    x, _ = shaping.matched(node.graph, (x, node[1]), (2, 2))
    starts = [time_first(each) if (each := node.optional(n)) else None for n in range(5, 6 + (node.operator == "LSTM"))]
    starts = [each and shaping.with_extent(node.graph, each, 1, x.extents[1]) for each in starts]
    lengths = lengths and shaping.with_extent(node.graph, lengths, 0, x.extents[1])
    results = []
    for side, reverse in enumerate(backward):
        biases = _side(node[3], side) if node.optional(3) else layout.full([2 * rows], 0, x.dtype)
        cell = recurrent.Cell(
            _side(node[2], side),
            layout.strided_slice(biases, 0, rows, rows),
            [next(functions) for _ in _USUAL[node.operator]],
        )
        if node.operator == "LSTM":
            step = recurrent.lstm_step(cell, node.optional(7) and _side(node[7], side), bool(given["input_forget"]))
        elif node.operator == "GRU":
            step = recurrent.gru_step(cell, bool(given["linear_before_reset"]))
        else:
            step = recurrent.rnn_step(cell)
        state = tuple(_side(each, side) if each else layout.full((x.shape[1], size), 0, x.dtype) for each in starts)
        projected = linear.dense(x, _side(node[1], side), layout.strided_slice(biases, 0, 0, rows))
        outputs, last = recurrent.run_steps(step, projected, state, lengths, reverse)
        results.append([layout.expand_dims(outputs, [1]), *(layout.expand_dims(each, [0]) for each in last)])
    outputs, *states = (layout.concatenate(sides, -3) for sides in zip(*results, strict=True))
    return layout.transpose(outputs, (2, 0, 1, 3)) if given.get("layout") else outputs, *map(time_first, states)


def _side(x: Tensor, side: int) -> Tensor:
    return layout.squeeze(layout.strided_slice(x, 0, side, 1), [0])


def _activations(node: Node, sides: int) -> Iterator[recurrent.Activation]:
    given, usual = node.attributes, _USUAL[node.operator]
    names = given.get("activations", usual * sides)
    if len(names) < len(usual) * sides:
        raise ValueError(f"it needs {len(usual) * sides} activations, not {names}")
    settings = {name: iter(given.get(f"activation_{name}", ())) for name in ("alpha", "beta")}
    for place, name in enumerate(names):
        if name.lower() not in _ACTIVATIONS:
            raise Unsupported(f"the activation {name}")
        function, defaults = _ACTIVATIONS[name.lower()]
        function = partial(function, **{key: next(settings[key], default) for key, default in defaults.items()})
        # As in ONNX Runtime, the memory of an LSTM is not clipped on its way out.
        yield partial(_clipped, function, given["clip"]) if "clip" in given and place % len(usual) < 2 else function


def _clipped(function: recurrent.Activation, limit: float, x: Tensor) -> Tensor:
    return function(elementwise.clip(x, low=-limit, high=limit))
