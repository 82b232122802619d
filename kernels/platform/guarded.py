"""Memory between two pages that cannot be touched, so that a stray access is a crash and not a silent success."""

import ctypes
import mmap
import os

import numpy as np

POISON = 0xFF  # a NaN in every floating-point type

_PROT_NONE = 0
_mprotect = ctypes.CDLL(None, use_errno=True).mprotect
_mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


class GuardedMemory:
    """`size` bytes that end exactly at a guard page, or as near as `alignment` lets them.

    Only one end can touch a guard page. What lies between the bytes and either guard is poison, which spoils a result
    if it is read and shows in `intact` if it is written.
    """

    def __init__(self, size: int, alignment: int = 1) -> None:
        page, padded = mmap.PAGESIZE, -(-size // alignment) * alignment
        span = -(-padded // page) * page
        whole = np.frombuffer(mmap.mmap(-1, span + 2 * page, flags=mmap.MAP_PRIVATE), np.uint8)
        self._pages = whole[page : page + span]
        start = span - padded
        self.bytes = self._pages[start : start + size]
        self.address = whole.ctypes.data + page + start
        self._margins = self._pages[:start], self._pages[start + size :]
        for margin in self._margins:
            margin.fill(POISON)
        _protect(whole.ctypes.data, page, _PROT_NONE)
        _protect(whole.ctypes.data + page + span, page, _PROT_NONE)

    def make_read_only(self) -> None:
        _protect(self._pages.ctypes.data, self._pages.size, mmap.PROT_READ)
        self.bytes.flags.writeable = False

    def intact(self) -> bool:
        """Whether nothing was written just outside the bytes since the last call."""
        spoilt = [margin for margin in self._margins if margin.min(initial=POISON) != POISON]
        for margin in spoilt:
            margin.fill(POISON)
        return not spoilt


def _protect(address: int, size: int, access: int) -> None:
    if _mprotect(address, size, access):
        raise OSError(ctypes.get_errno(), f"mprotect: {os.strerror(ctypes.get_errno())}")
