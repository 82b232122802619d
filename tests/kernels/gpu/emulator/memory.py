"""Memory that checks every access: for bounds, for alignment, and for a race with another thread."""

from bisect import bisect_right

import numpy as np

POISON = 0xFF  # a NaN in every floating-point type
_NOBODY, _SEVERAL = -1, -2


class Fault(Exception):
    """The kernel did something that a GPU would stop it for, or whose outcome a GPU leaves open."""


class Region:
    """An allocation, or a variable with `copies` for the blocks or the threads."""

    def __init__(self, name, space, start, size, copies=1):
        self.name, self.space, self.start, self.size = name, space, start, size
        self._pitch = -(-size // 16) * 16
        self.bytes = np.full(copies * self._pitch, POISON, np.uint8)
        self.history = None

    def locate(self, addresses, copies, width):
        """Offsets into `bytes`."""
        offsets = addresses.astype(np.int64) - self.start
        if offsets.min() < 0 or offsets.max() + width > self.size:
            raise Fault(f"illegal address: outside {self.name}")
        if (addresses % width).any():
            raise Fault(f"misaligned address in {self.name}")
        return offsets + copies * self._pitch


class History:
    """Who last touched each cell of a region, and between which barriers. Any order of threads is possible there."""

    def __init__(self, region, cell, block_size):
        self._name, self._cell, self._block_size = region.name, cell, block_size
        cells = region.bytes.size // cell
        self._writer, self._reader = np.full(cells, _NOBODY), np.full(cells, _NOBODY)
        self._written, self._read = np.full(cells, -1), np.full(cells, -1)
        self._cached = np.zeros(cells, bool)

    def note(self, offsets, width, threads, epoch, write, read_only):
        count = width // self._cell
        cells = (offsets[:, None] // self._cell + np.arange(count)).ravel()
        if (self._writer[cells] != _NOBODY).any() if read_only else write and self._cached[cells].any():
            raise Fault(f"race: {self._name} is both written and read through the read-only cache")
        if read_only:
            self._cached[cells] = True
            return
        threads, writer = np.repeat(threads, count), self._writer[cells]
        unordered = (self._written[cells] == epoch) | (writer // self._block_size != threads // self._block_size)
        if (unordered & (writer != threads) & (writer != _NOBODY)).any():
            raise Fault(f"race: {self._name} is used with no barrier after another thread wrote it")
        alone = (self._read[cells] != epoch) | (self._reader[cells] == threads)
        if write:
            self._writer[cells], self._written[cells] = threads, epoch
            if (self._writer[cells] != threads).any():
                raise Fault(f"race: two threads write the same part of {self._name}")
            if not alone.all():
                raise Fault(f"race: {self._name} is written with no barrier after another thread read it")
        else:
            self._reader[cells], self._read[cells] = threads, epoch
            self._reader[cells[~alone | (self._reader[cells] != threads)]] = _SEVERAL


def by_region(addresses):
    """A mask for each region that the addresses lie in, or just None if that is one."""
    regions = addresses >> 32
    return [None] if (regions == regions[0]).all() else [regions == region for region in np.unique(regions)]


class AddressSpace:
    """Regions lie 4 GiB apart, and an address is never used twice."""

    def __init__(self):
        self._starts, self.regions, self._next = [], {}, 1 << 40

    def allocate(self, size, name="a buffer", space="global", copies=1, alignment=256):
        start = self._next + alignment  # no better aligned than was asked for
        self._next += 1 << 32
        self._starts.append(start)
        self.regions[start] = Region(name, space, start, size, copies)
        return self.regions[start]

    def free(self, start):
        del self.regions[start]
        self._starts.remove(start)

    def find(self, address):
        region = self.regions[self._starts[place - 1]] if (place := bisect_right(self._starts, address)) else None
        if region is None or address >= region.start + region.size:
            raise Fault(f"illegal address {address:#x}")
        return region

    def view(self, address, size):
        """For the host."""
        region = self.find(address)
        if address + size > region.start + region.size:
            raise Fault(f"illegal address: outside {region.name}")
        return region.bytes[address - region.start :][:size]
