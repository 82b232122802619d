"""From an ONNX file and the store to a model that runs."""

import os
import warnings
from collections.abc import Mapping, Sequence

from tilewright.compiling import build_all
from tilewright.kernels.errors import InputError
from tilewright.kernels.onnx.model import Model
from tilewright.kernels.runtime.kernel import thread_count
from tilewright.loading import UntunedWarning, choose_schedule
from tilewright.storage.store import Store


def load_model(
    path: str | os.PathLike[str],
    threads: int | None = None,
    store: Store | str | os.PathLike[str] | None = None,
    *,
    shapes: Mapping[str, int | Sequence[int]] | None = None,
    cold: bool = False,
    rewrites: bool = False,
) -> Model:
    """The ONNX model at `path`, on the stored winners. For layers that have none, it warns once and guesses.

    `shapes` fixes what is dynamic: a named dimension's size, as in `{"batch": 1}`, or an input's whole shape.
    `cold` and `rewrites` choose among winners, as for `load`.
    """
    from tilewright.kernels.onnx.network import read_network  # needs the onnx extra

    if not isinstance(path, str | os.PathLike):
        raise InputError(f"load_model takes the path of an .onnx file, not a {type(path).__name__}")
    if not isinstance(shapes, Mapping | None):
        raise InputError(f"shapes is a dictionary, such as {{'batch': 1}}, not {shapes!r}")
    threads, store, network = thread_count(threads), Store(store), read_network(path, shapes)
    if network.gaps:
        raise InputError(f"{path} cannot run, as it has {network.gaps}. Its other layers can still be tuned")
    chosen = {
        each.key: choose_schedule(each, threads, store=store, cold=cold, rewrites=rewrites)
        for each, _ in network.workloads()
    }
    tuned = {key for key, choice in chosen.items() if choice.champion}
    if untuned := len(chosen) - len(tuned):
        message = f"{store.path} has no winner for {untuned} of the {len(chosen)} kernels of {path}"
        warnings.warn(f"{message} with threads={threads}; guessing their schedules", UntunedWarning, stacklevel=2)
    kernels = build_all([(each.schedule, each.target) for each in chosen.values()], threads)
    return Model(network, dict(zip(chosen, kernels, strict=True)), tuned)
