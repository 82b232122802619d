"""The libraries that we race. Each module gives every good way that we know to compute an operator in one library."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol, TypeAlias, cast

from tilewright.kernels.runtime.arrays import Array

Call: TypeAlias = Callable[[], Any]  # computes the output, row-major, and returns it

NUMPY, TORCH, ORT, ORT_CONST = "NumPy", "PyTorch", "ORT", "ORT const"
_MODULES = {NUMPY: "with_numpy", TORCH: "with_torch", ORT: "with_ort", ORT_CONST: "with_ort"}
_NEEDS = {NUMPY: (), TORCH: ("torch",), ORT: ("onnxruntime", "onnx"), ORT_CONST: ("onnxruntime", "onnx")}


@dataclass(frozen=True)
class Problem:
    """An operator of the catalogue on given arrays. A peer may pack the inputs at `constants` ahead of time."""

    operator: str
    parameters: Mapping[str, Any]
    inputs: Sequence[Array]
    out: Array
    threads: int
    constants: Sequence[int] = ()


class Peer(Protocol):
    def calls(self, problem: Problem) -> Iterator[Call]: ...

    def using_threads(self, threads: int) -> AbstractContextManager[object]: ...


def missing_packages(name: str) -> list[str]:
    return [package for package in _NEEDS[name] if find_spec(package) is None]


def load_peer(name: str) -> Peer:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or importing ONNX Runtime reports to its makers
    return cast(Peer, import_module(f"{__name__}.{_MODULES[name]}"))
