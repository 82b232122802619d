"""A machine that times kernels, as it describes itself."""

import socket
from dataclasses import dataclass
from functools import cache

from tilewright.kernels.platform.cores import usable_cores
from tilewright.kernels.platform.machine import MachineClass, machine_class
from tilewright.kernels.target import Target, host_target


@dataclass(frozen=True, slots=True)
class Device:
    host: str
    machine: MachineClass
    target: Target  # what to compile for it
    cores: int  # how many threads a kernel may use there


@cache
def local_device() -> Device:
    return Device(socket.gethostname(), machine_class(), host_target(), usable_cores())
