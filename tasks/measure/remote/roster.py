"""How a worker describes itself to the scheduler, and which workers of a key a tuner can use."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tilewright.kernels.codegen.compiled import CODEGEN_VERSION
from tilewright.kernels.codegen.llvm import llvm_version
from tilewright.kernels.platform.cuda import NoGpuError
from tilewright.kernels.platform.machine import MachineClass
from tilewright.kernels.target import Target
from tilewright.kernels.version import __version__
from tilewright.tasks.measure.device import Device, gpu_of, local_device

ENTRY = "tilewright"  # in the scheduler's record of a worker
_ALIGN = ". Install one version on both"


def resource(key: str) -> str:
    return f"device:{key}"


def description() -> dict[str, Any]:
    about = {"version": _version(), "llvm": llvm_version(), **_described(local_device())}
    with suppress(NoGpuError):
        about["gpu"] = _described(gpu_of(local_device()))
    return about


def _described(device: Device) -> dict[str, Any]:
    return {
        "host": device.host,
        "machine": device.machine.to_json(),
        "target": device.target.to_json(),
        "cores": device.cores,
    }


@dataclass(slots=True)
class Roster:
    usable: dict[str, Device] = field(default_factory=dict)  # by the worker's address
    refused: list[str] = field(default_factory=list)  # why, for each worker of the key that is incompatible
    other_keys: set[str] = field(default_factory=set)


def read_roster(workers: Mapping[str, Mapping[str, Any]], key: str, heard_since: float, *, builds: bool) -> Roster:
    """Sorts the scheduler's workers. One that `builds` needs our LLVM too, for records name the tuner's versions."""
    roster = Roster()
    for address, worker in workers.items():
        about = worker.get(ENTRY)
        if worker["last_seen"] < heard_since or worker["status"] != "running":
            continue
        if resource(key) not in worker["resources"]:
            roster.other_keys.update(name.partition(":")[2] for name in worker["resources"] if about)
        elif not about:
            roster.refused.append(f"{address} was not started by `tilewright worker`")
        elif about["version"] != _version():
            roster.refused.append(f"{address} runs Tilewright {about['version']}, and this is {_version()}{_ALIGN}")
        elif builds and about["llvm"] != llvm_version():
            roster.refused.append(f"{address} builds with LLVM {about['llvm']}, and this is {llvm_version()}{_ALIGN}")
        else:
            roster.usable[address] = _device(about)
    return roster


def _device(about: Mapping[str, Any]) -> Device:
    machine, target = MachineClass.from_json(about["machine"]), Target.from_json(about["target"])
    return Device(about["host"], machine, target, about["cores"], _device(about["gpu"]) if "gpu" in about else None)


def _version() -> str:
    return f"{__version__} (code generator {CODEGEN_VERSION})"
