"""The libraries that we race. Each module gives every good way that we know to compute an operator in one library."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Protocol, TypeAlias, cast

import llvmlite.binding as llvm

from tilewright.kernels.runtime.arrays import Array

Call: TypeAlias = Callable[[], Any]  # computes the output, and returns what `np.asarray` makes it of

NUMPY, TORCH, ORT, OPENVINO = "NumPy", "PyTorch", "ORT", "OpenVINO"
_MODULES = {NUMPY: "with_numpy", TORCH: "with_torch", ORT: "with_ort", OPENVINO: "with_openvino"}
_NEEDS = {NUMPY: (), TORCH: ("torch",), ORT: ("onnxruntime", "onnx"), OPENVINO: ("openvino", "onnx")}
PEERS = tuple(_MODULES)


@dataclass(frozen=True)
class Problem:
    """An operator of the catalogue on given arrays. A peer may pack the inputs at `constants` ahead of time."""

    operator: str
    parameters: Mapping[str, Any]
    inputs: Sequence[Array]
    out: Array
    threads: int
    constants: Sequence[int] = ()

    @property
    def is_quantized(self) -> bool:
        return self.operator in ("qmatmul", "matmul_4bit")


@dataclass(frozen=True)
class InOwnLayout:
    """A result that is turned into rows only to be checked."""

    rows: Callable[[], Array]

    def __array__(self, dtype: object = None, copy: object = None) -> Array:
        return self.rows()


def on_first_call(make: Callable[[], Call]) -> Call:
    """So that a way which this release of the library refuses drops out alone."""
    made = cache(make)
    return lambda: made()()


class Peer(Protocol):
    def calls(self, problem: Problem) -> Iterator[Call]: ...

    def using_threads(self, threads: int) -> AbstractContextManager[object]: ...


class ModelPeer(Peer, Protocol):
    def whole_model(self, path: str, inputs: Mapping[str, Array], sizes: Mapping[str, int], threads: int) -> Call:
        """A call that returns all outputs. `sizes` are those of the dynamic dimensions."""


def missing_packages(name: str) -> list[str]:
    return [package for package in _NEEDS[name] if find_spec(package) is None]


def load_peer(name: str) -> Peer:
    """With its reports to its makers off, and on the instructions that our own kernels may use: never AMX."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]  # OpenVINO does without it
    os.environ.setdefault("ONEDNN_MAX_CPU_ISA", "AVX512_CORE_BF16")
    os.environ.setdefault("MKL_ENABLE_INSTRUCTIONS", "AVX512_E3")
    is_amx_off()
    return cast(Peer, import_module(f"{__name__}.{_MODULES[name]}"))


@cache
def is_amx_off() -> bool:
    """ONNX Runtime has no setting for it. But Linux grants AMX to no process that has a small stack for signals."""
    if not (llvm.get_process_triple().startswith("x86_64") and llvm.get_host_cpu_features().get("amx-tile")):
        return True
    libc, size = ctypes.CDLL(None), 8192
    libc.malloc.restype = ctypes.c_size_t
    failed = libc.sigaltstack((ctypes.c_size_t * 3)(libc.malloc(size), 0, size), None)
    arch_prctl, request_permission, tile_data = map(ctypes.c_long, (158, 0x1023, 18))
    return not failed and libc.syscall(arch_prctl, request_permission, tile_data) != 0
