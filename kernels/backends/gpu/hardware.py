"""The limits that all GPUs share."""

from tilewright.kernels.platform.processors import KIB

WARP = 32
ALIGNMENT = 16  # of every buffer in bytes, which is also the widest access
MOST_THREADS = 1024
MOST_PER_AXIS = {"threadIdx.z": 64, "blockIdx.x": 2**31 - 1, "blockIdx.y": 65535, "blockIdx.z": 65535}
SHARED_BYTES = 48 * KIB  # what a block may declare on any GPU
LOCAL_BYTES = 32 * KIB  # the driver sets this much aside for every thread that the device can hold
REGISTERS_PER_THREAD, REGISTERS_PER_BLOCK = 255, 65536
FILLING_BLOCKS = 120  # about one for each multiprocessor of a large GPU; it only sets defaults
