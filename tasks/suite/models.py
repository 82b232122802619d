"""The WORKLOAD word of a model: `model.onnx`, or with its dynamic shapes fixed, `model.onnx:batch=1,image=1x3x8x8`."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from tilewright.kernels.errors import InputError
from tilewright.tasks.tuning.job import Job

_WORD = re.compile(r"(.+?\.onnx)(?::(.*))?", re.IGNORECASE)


@dataclass(frozen=True)
class ModelWord:
    path: Path
    shapes: Mapping[str, int | Sequence[int]]

    @classmethod
    def of(cls, word: str, folder: Path = Path()) -> Self:
        match = _WORD.fullmatch(word.strip())
        assert match is not None
        return cls(folder / os.path.expanduser(match[1]), parse_shapes(match[2] or ""))

    def jobs(self) -> Iterator[Job]:
        """The model's distinct layers, each weighted by how often it occurs."""
        from tilewright.kernels.onnx.network import read_network

        network = read_network(self.path, self.shapes)
        if not network.layers:
            raise InputError(f"{self.path} has no layer to tune" + (network.gaps and f", and {network.gaps}"))
        if network.gaps:
            warnings.warn(f"{self.path} has {network.gaps}; going on with its other layers", stacklevel=1)
        return (Job(workload, weight=count) for workload, count in network.workloads())

    def __str__(self) -> str:
        """The word that means the same in any directory."""
        settings = (
            f"{name}={'x'.join(map(str, shape)) if isinstance(shape, list | tuple) else shape}"
            for name, shape in self.shapes.items()
        )
        return f"{self.path.absolute()}:{','.join(settings)}" if self.shapes else str(self.path.absolute())


def is_model(word: str) -> bool:
    return not word.lstrip().startswith("{") and _WORD.fullmatch(word.strip()) is not None


def parse_shapes(text: str) -> dict[str, int | Sequence[int]]:
    shapes: dict[str, int | Sequence[int]] = {}
    for setting in filter(str.strip, text.split(",")):
        name, _, shape = (part.strip() for part in setting.rpartition("="))
        if not name or not re.fullmatch(r"[0-9]{1,15}(\s*[xX×]\s*[0-9]{1,15})*", shape):
            raise InputError(f"{setting.strip()!r} is not a shape: write batch=1, or for an input, image=1x3x224x224")
        extents = tuple(map(int, re.findall(r"\d+", shape)))
        shapes[name] = extents[0] if len(extents) == 1 else extents
    return shapes


def with_shapes(words: Sequence[str], shapes: Mapping[str, int | Sequence[int]]) -> list[str]:
    """The same arguments, with these shapes given to every model among them."""
    if not isinstance(shapes, Mapping):
        raise InputError(f"shapes is a dictionary, such as {{'batch': 1}}, not {shapes!r}")
    models = {word: ModelWord.of(word) for word in words if is_model(word)}
    if not models:
        raise InputError("shapes are for .onnx models, and none is given; in a suite, write model.onnx:batch=1")
    fixed = {word: str(replace(model, shapes={**model.shapes, **shapes})) for word, model in models.items()}
    return [fixed.get(word, word) for word in words]
