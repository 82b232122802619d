"""How a measurement can end. The numbers are TVM's and are stored, so they never change."""

from enum import IntEnum


class MeasureErrorNo(IntEnum):
    """How a measurement ended."""

    NO_ERROR = 0
    INSTANTIATION_ERROR = 1  # the schedule or config cannot be applied
    COMPILE_HOST = 2  # lowering or compiling failed, or the build worker died
    COMPILE_DEVICE = 3  # the built file cannot be loaded on the device
    RUNTIME_DEVICE = 4  # the kernel failed or killed its process
    WRONG_ANSWER = 5  # the output differs from the reference
    BUILD_TIMEOUT = 6
    RUN_TIMEOUT = 7
    UNKNOWN_ERROR = 8
