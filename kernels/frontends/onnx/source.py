"""An ONNX model as a source of graphs."""

import mmap
import os
import tempfile
import weakref
from contextlib import suppress
from typing import IO, Any

import numpy as np

from tilewright.kernels.errors import InputError
from tilewright.kernels.frontends.onnx.reading import declared_dimensions, dtype_of, read_model
from tilewright.kernels.frontends.onnx.translation import translate
from tilewright.kernels.graph.graph import TensorGraph
from tilewright.kernels.graph.source import unnamed_dimension
from tilewright.kernels.runtime.arrays import Array
from tilewright.kernels.runtime.ports import TensorSpec
from tilewright.kernels.target import CACHE_LINE

_SHELVED_BYTES = 1 << 16  # smaller weights stay in memory

# Only for the names of layers. Fusion knows none of these patterns.
_TITLES = {
    r"MatMul\+.*Softmax.*\+MatMul": "Attention",
    r"ReduceMean\+Sub\+(Pow|Mul)\+ReduceMean\+Add\+Sqrt\+Div(\+Mul\+Add)?": "LayerNormalization",
    r"(Div|Mul)\+Erf\+Add\+Mul\+Mul": "Gelu",
}


class OnnxSource:
    """From a path, or from the bytes of a file. An input that has an initializer is a constant."""

    def __init__(self, given: str | os.PathLike[str] | bytes) -> None:
        self.name, self._model, self._weights = read_model(given)
        graph = self._model.graph
        self.inputs = tuple(_spec(each) for each in graph.input if each.name not in self._weights)
        self.outputs = tuple(map(_spec, graph.output))
        self._file: IO[bytes] | None = None
        self._shelved: dict[str, tuple[tuple[int, ...], np.dtype[Any], int]] = {}
        for spec in self.inputs:
            if not spec.dtype:
                raise InputError(
                    f"{self.name}: the input {spec.name} is not a tensor of a known type: export the model with tensors"
                )

    def translate(self, graph: TensorGraph) -> None:
        graph.titles = _TITLES
        translate(self._model, self._all_weights(), graph)

    def shelve(self) -> None:
        """Moves the weights into a file with no name. They then take no memory, whatever becomes of the model's own."""
        large = {name: array for name, array in self._weights.items() if array.nbytes > _SHELVED_BYTES}
        if not large or self._file:
            return
        with suppress(OSError):  # without room there, they stay
            file, shelved = tempfile.TemporaryFile(), {}  # noqa: SIM115
            weakref.finalize(self, file.close)
            for name, array in large.items():
                shelved[name] = array.shape, array.dtype, file.seek(-file.tell() % CACHE_LINE, os.SEEK_CUR)
                file.write(array.reshape(-1).view(np.uint8).data)
            file.flush()
            self._file, self._shelved = file, shelved
            self._weights = {name: array for name, array in self._weights.items() if name not in large}
        self._weights = {name: array.copy() for name, array in self._weights.items()}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_weights": self._all_weights(), "_file": None, "_shelved": {}}

    def _all_weights(self) -> dict[str, Array]:
        if self._file is None:
            return self._weights
        data = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        shelved = {name: np.ndarray(shape, dtype, data, at) for name, (shape, dtype, at) in self._shelved.items()}
        return self._weights | shelved


def _spec(declared: Any) -> TensorSpec:
    name, dimensions = declared.name, declared_dimensions(declared.type)
    shape = tuple(unnamed_dimension(name, axis) if d is None else d for axis, d in enumerate(dimensions or ()))
    return TensorSpec(name, None if dimensions is None else shape, dtype_of(declared.type))
