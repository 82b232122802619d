"""Recognises the computation in a MetaSchedule workload, which is a TIR module saved as a graph of JSON nodes."""

import base64
import json
import math
from collections import Counter
from dataclasses import dataclass
from typing import Any

from tilewright.storage.importing.equivalents import spec

Node = dict[str, Any]
Affine = dict[int | None, int]  # a coefficient for each variable's node number; None stands for the constant


@dataclass(frozen=True)
class _Access:
    buffer: str
    shape: tuple[int, ...]
    dtype: str
    indices: tuple[Affine, ...]


def module_spec(line: str) -> str | None:
    """Our spec for one line of a workloads file. There is none for another computation, nor for another serialiser."""
    try:
        _, module = json.loads(line)
        return _Graph(json.loads(base64.b64decode(module)[8:])["nodes"]).recognise()  # 8 bytes give the length
    except (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError):
        return None


class _Graph:
    def __init__(self, nodes: list[Node]) -> None:
        self.nodes = nodes

    def recognise(self) -> str | None:
        """One sum, of a tensor or of a product of two, perhaps after a stage that pads with zeros."""
        blocks = [node["attrs"] for node in self.nodes if node["type_key"] in ("tir.Block", "tir.SBlock")]
        *padding, block = sorted(
            (each for each in blocks if self.items(each["writes"])), key=lambda b: b["init"] != "0"
        )
        store = self.attrs(block["body"], "tir.BufferStore")
        total = self.attrs(store["value"], "tir.Add")
        output, term = self.access(store), self.nodes[int(total["b"])]
        factors = [term["attrs"]["a"], term["attrs"]["b"]] if term["type_key"] == "tir.Mul" else [total["b"]]
        inputs = [self.access(self.attrs(factor, "tir.BufferLoad")) for factor in factors]
        if self.access(self.attrs(total["a"], "tir.BufferLoad")) != output or len(padding) > 1:
            return None
        if any(each.dtype != output.dtype for each in inputs):
            return None
        if len(inputs) == 2 and len(output.shape) == 4:
            return _conv2d(output, inputs[0], inputs[1], self.padding(padding[0], inputs[0]) if padding else 0)
        return None if padding else _contraction(output, inputs)

    def padding(self, block: Node, padded: _Access) -> int:
        """The width of the border of zeros that `block` puts round an image."""
        store = self.attrs(block["body"], "tir.BufferStore")
        value = store["value"]
        if self.nodes[int(value)]["type_key"] == "tir.Call":  # if_then_else(inside, image[...], 0)
            _, value, fill = self.items(self.attrs(value, "tir.Call")["args"])
            if float(self.attrs(fill, "FloatImm")["value"]) != 0:
                raise ValueError("the border is not zero")
        image = self.access(self.attrs(value, "tir.BufferLoad"))
        offsets = [-index.get(None, 0) for index in image.indices]
        borders = [outer - inner for outer, inner in zip(padded.shape, image.shape, strict=True)]
        pad = offsets[-1]
        if store["buffer"] != padded.buffer or offsets != [0, 0, pad, pad] or borders != [0, 0, 2 * pad, 2 * pad]:
            raise ValueError("the border is uneven")
        return pad

    def attrs(self, number: int | str, kind: str) -> Node:
        node = self.nodes[int(number)]
        if node["type_key"] != kind:
            raise ValueError(f"expected {kind}")
        return dict(node["attrs"])

    def items(self, number: int | str) -> list[int]:
        return list(self.nodes[int(number)].get("data", []))

    def access(self, attrs: Node) -> _Access:
        buffer = self.attrs(attrs["buffer"], "tir.Buffer")
        shape = tuple(int(self.attrs(extent, "IntImm")["value"]) for extent in self.items(buffer["shape"]))
        return _Access(attrs["buffer"], shape, buffer["dtype"], tuple(map(self.affine, self.items(attrs["indices"]))))

    def affine(self, number: int | str, depth: int = 0) -> Affine:
        match self.nodes[int(number)]:
            case {"type_key": "tir.Var"}:
                return {int(number): 1}
            case {"type_key": "IntImm", "attrs": {"value": value}}:
                return {None: int(value)}
            case {"type_key": "tir.Mul", "attrs": {"a": a, "b": b}} if depth < 4:
                factor = int(self.attrs(b, "IntImm")["value"])
                return {key: factor * value for key, value in self.affine(a, depth + 1).items()}
            case {"type_key": "tir.Add" | "tir.Sub" as kind, "attrs": {"a": a, "b": b}} if depth < 4:
                terms = Counter(self.affine(a, depth + 1))
                (terms.update if kind == "tir.Add" else terms.subtract)(self.affine(b, depth + 1))
                return dict(terms)
        raise ValueError("the index is not a short affine one")


def _contraction(output: _Access, inputs: list[_Access]) -> str | None:
    """Spells the accesses as einsum subscripts, with letters in order of appearance from the output on."""
    letters: dict[int | None, str] = {}
    subscripts = []
    for access in (output, *inputs):
        if any(list(index.values()) != [1] or None in index for index in access.indices):
            return None
        variables = [variable for index in access.indices for variable in index]
        subscripts.append("".join(letters.setdefault(each, chr(ord("a") + len(letters))) for each in variables))
    shape, depth, dtype = output.shape, inputs[0].shape[-1], output.dtype
    match subscripts:
        case ["ab", "ac", "cb"]:
            return spec("matmul", m=shape[0], n=shape[1], k=depth, dtype=dtype)
        case ["ab", "ac", "bc"]:
            return spec("dense", m=shape[0], n=shape[1], k=depth, dtype=dtype)
        case ["abc", "abd", "adc"]:
            return spec("batch_matmul", b=shape[0], m=shape[1], n=shape[2], k=depth, dtype=dtype)
        case [rows, summed] if summed[:-1] == rows and len(set(summed)) == len(summed):
            return spec("row_sum", rows=math.prod(shape), cols=depth, dtype=dtype)
    return None


def _conv2d(output: _Access, image: _Access, weights: _Access, pad: int) -> str | None:
    (batch,), (filter_,), (y,), (x,) = output.indices
    _, (channel,), (dy,), (dx,) = weights.indices
    stride, dilation = image.indices[2][y], image.indices[2][dy]
    expected = ({batch: 1}, {channel: 1}, {y: stride, dy: dilation}, {x: stride, dx: dilation})
    (n, c, h, w), (f, _, kernel, width) = image.shape, weights.shape
    if image.indices != expected or weights.indices[0] != {filter_: 1} or kernel != width:
        return None
    window = {"kernel": kernel, "stride": stride, "pad": pad, "dilation": dilation}
    return spec("conv2d", n=n, c=c, h=h - 2 * pad, w=w - 2 * pad, f=f, **window, dtype=output.dtype)
