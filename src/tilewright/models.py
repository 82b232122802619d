"""From an ONNX model and the store to a model that runs."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.kernels.errors import InputError
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.graph.model import Model
from tilewright.kernels.graph.source import Shapes
from tilewright.kernels.runtime.kernel import Kernel, thread_count
from tilewright.loading import UntunedWarning, load_all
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
    from tilewright.kernels.frontends.onnx.source import OnnxSource  # needs the onnx extra

    if not isinstance(path, str | os.PathLike | bytes | bytearray | memoryview):
        raise InputError(f"load_model takes the path of an .onnx file, or its bytes, not a {type(path).__name__}")
    threads, store = thread_count(threads), Store(store)
    source = OnnxSource(path if isinstance(path, str | os.PathLike) else bytes(path))
    return Model(source, StoredKernels(source.name, threads, store.path, cold, rewrites), shapes)


@dataclass(frozen=True)
class StoredKernels:
    """Gives a model the kernels that it asks for: the store's winners, or else guesses."""

    owner: str
    threads: int
    store: str | os.PathLike[str]
    cold: bool
    rewrites: bool

    def __call__(self, workloads: Sequence[Workload]) -> list[tuple[Kernel, bool]]:
        loaded = load_all(workloads, self.threads, store=self.store, cold=self.cold, rewrites=self.rewrites)
        if untuned := sum(choice.champion is None for _, choice in loaded):
            message = f"{self.store} has no winner for {untuned} of the {len(loaded)} kernels of {self.owner}"
            warnings.warn(f"{message} with threads={self.threads}; guessing their schedules", UntunedWarning, 5)
        return [(kernel, choice.champion is not None) for kernel, choice in loaded]
