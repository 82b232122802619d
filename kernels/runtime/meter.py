"""How often a kernel is called, at which sizes and for how long. `ir/meter.ll` does the counting."""

from collections.abc import Iterator
from ctypes import Structure, c_int64, c_void_p

import numpy as np

from tilewright.kernels.runtime.native import runtime

_ROWS = 256  # for exact sizes, and as many again for near ones
_CALLS, _TIMED, _NANOSECONDS, _SIZES = 1, 2, 3, 4  # the fields of `%row`


class _MeterRecord(Structure):
    """`%meter` of `ir/meter.ll`."""

    _fields_ = (("count", c_void_p), ("table", c_void_p), ("sizes", c_int64), ("half", c_int64))


class Meter:
    """It is off at first, and then costs a call one test. Any thread may call the kernel while one reads this."""

    def __init__(self) -> None:
        self.header = _MeterRecord()
        self._table = self._taken = np.zeros((0, _SIZES), np.int64)

    def start(self, sizes: int) -> None:
        """`sizes` is the number of the kernel's symbolic extents."""
        if not self.header.table:  # never replaced, for a call may be writing to it
            self._table = np.zeros((2 * _ROWS if sizes else 1, _SIZES + sizes), np.int64)
            self._taken = self._table.copy()
            self.header.table, self.header.sizes, self.header.half = self._table.ctypes.data, sizes, _ROWS
        self.header.count = runtime().code["tw_count"]

    def stop(self) -> None:
        self.header.count = None

    def discard(self) -> None:
        self._taken = self._table.copy()

    def take(self) -> Iterator[tuple[tuple[int, ...], int, float]]:
        """The sizes, calls and seconds since the last time. A row waits until one of its calls has been timed."""
        table = self._table.copy()
        for place in np.flatnonzero((table[:, _CALLS] != self._taken[:, _CALLS]) & (table[:, _TIMED] > 0)):
            whole, new = table[place], table[place] - self._taken[place]
            sample = new if new[_TIMED] else whole
            self._taken[place] = whole
            calls = int(new[_CALLS])
            yield tuple(whole[_SIZES:].tolist()), calls, calls * int(sample[_NANOSECONDS]) / int(sample[_TIMED]) / 1e9
