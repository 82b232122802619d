"""From an ONNX model and the store to a model that runs."""

from __future__ import annotations

import os
import sys
import traceback
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tilewright.kernels.errors import InputError
from tilewright.kernels.graph.model import Model
from tilewright.kernels.graph.source import Shapes, dimensions_of
from tilewright.kernels.platform.cores import thread_count
from tilewright.model_cache import SavedPrograms, ShelvedModel
from tilewright.storage.cache import CodeCache
from tilewright.storage.location import UntunedWarning, store_path

if TYPE_CHECKING:
    from tilewright.kernels.expr.workload import Workload
    from tilewright.kernels.runtime.kernel import Kernel
    from tilewright.storage.store import Store


def load_model(
    path: str | os.PathLike[str] | bytes,
    threads: int | None = None,
    store: Store | str | os.PathLike[str] | None = None,
    *,
    shapes: Shapes | None = None,
    cold: bool = False,
    rewrites: bool = False,
) -> Model:
    """The ONNX model at `path`, or in those bytes, on the stored winners. For layers with none, it warns and guesses.

    Dynamic dimensions stay dynamic, unless `shapes` gives each a size: by its name, as in `{"batch": 1}`, or in an
    input's whole shape. `cold` and `rewrites` choose among winners, as for `load`.
    """
    if not isinstance(path, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputError(f"load_model takes the path of an .onnx file, or its bytes, not a {type(path).__name__}")
    threads, store, disk = thread_count(threads), store_path(store), CodeCache.configured()
    source = ShelvedModel.of(path if isinstance(path, str | os.PathLike) else bytes(path), disk)
    dimensions = dimensions_of(source.inputs, shapes)
    advice = "" if dimensions.is_fixed else ". If it was tuned for one size of each dimension, give the same shapes="
    supply = StoredKernels(source.name, threads, store, cold, rewrites, advice)
    saved = SavedPrograms(disk, source.key, dimensions, supply) if disk and source.key else None
    return Model(source, supply, shapes, saved)


@dataclass(frozen=True)
class StoredKernels:
    """Gives a model the kernels that it asks for: the store's winners, or else guesses."""

    owner: str = field(repr=False)  # the rest tells programs in the cache apart
    threads: int
    store: str | os.PathLike[str]
    cold: bool
    rewrites: bool
    advice: str = ""  # ends the warning of guesses

    def __call__(self, workloads: Sequence[Workload]) -> list[tuple[Kernel, bool]]:
        from tilewright.loading import load_all  # a model from the cache needs neither the compiler nor the store

        loaded = load_all(workloads, self.threads, store=self.store, cold=self.cold, rewrites=self.rewrites)
        self.warn_of_guesses(tuned := [choice.champion is not None for _, choice in loaded])
        return [(kernel, is_tuned) for (kernel, _), is_tuned in zip(loaded, tuned, strict=True)]

    def warn_of_guesses(self, tuned: Sequence[bool]) -> None:
        if not all(tuned):
            message = f"{self.store} has no winner for {tuned.count(False)} of the {len(tuned)} kernels of {self.owner}"
            message += f" with threads={self.threads}; guessing their schedules{self.advice}"
            modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
            level = next((n for n, name in enumerate(modules, 1) if not name.startswith("tilewright.")), 1)
            warnings.warn(message, UntunedWarning, level)
