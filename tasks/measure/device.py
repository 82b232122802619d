"""A machine that times kernels, as it describes itself."""

import socket
from dataclasses import dataclass
from functools import cache

from tilewright.kernels.errors import InputError
from tilewright.kernels.platform.cores import usable_cores
from tilewright.kernels.platform.machine import MachineClass, machine_class
from tilewright.kernels.target import Target, host_gpu, host_target


@dataclass(frozen=True, slots=True)
class Device:
    host: str
    machine: MachineClass
    target: Target  # what to compile for it
    cores: int  # how many threads a kernel may use there
    gpu: "Device | None" = None  # that of a remote machine; this one's is looked for only when a job needs it


@cache
def local_device() -> Device:
    return Device(socket.gethostname(), machine_class(), host_target(), usable_cores())


def gpu_of(device: Device) -> Device:
    """The machine's GPU, as a device of its own. Raises `InputError` if there is none."""
    if device.gpu is not None:
        return device.gpu
    if device is not local_device():
        raise InputError(f"{device.host} offers no GPU: run `tilewright doctor` there, or choose another --device")
    target, machine = host_gpu()
    return Device(device.host, machine, target, 1)
