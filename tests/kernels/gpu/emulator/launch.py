"""One launch of a kernel on the emulated GPU."""

from math import prod

import numpy as np

from tests.kernels.gpu.emulator.memory import History
from tests.kernels.gpu.emulator.threads import Threads

_THREADS_AT_ONCE = 1 << 13


class Launch:
    def __init__(self, memory, functions, name, grid, block):
        self.memory, self.functions, self._kernel = memory, functions, functions[name]
        self._grid, self._block, self.block_size = grid, block, prod(block)
        self.epoch = 0  # how many barriers have been passed
        accesses = [each for each in self._kernel.instructions if each.name in ("ld", "st")]
        self._cell = min([4, *(int(access.modifiers[-1][1:]) // 8 for access in accesses)])
        self._histories = {}

    def fits(self):
        """Whether a driver would accept it."""
        sides = (*self._grid, *self._block)
        within = all(
            1 <= side <= most for side, most in zip(sides, (2**31 - 1, 65535, 65535, 1024, 1024, 64), strict=True)
        )
        return within and self.block_size <= min(1024, self._kernel.most_threads)

    def run(self, arguments):
        """Each argument is an integer of 64 bits."""
        blocks, step = prod(self._grid), max(1, _THREADS_AT_ONCE // self.block_size)
        for first in range(0, blocks, step):
            numbers = np.arange(first * self.block_size, min(blocks, first + step) * self.block_size)
            parameters = {
                name: np.full((len(numbers), 1), argument, np.uint64).view(np.uint8)
                for name, argument in zip(self._kernel.parameters, arguments, strict=True)
            }
            with np.errstate(all="ignore"):
                Threads(self, self._kernel, numbers, parameters).run()

    def special_registers(self, numbers):
        coordinates = np.unravel_index(numbers, (*self._grid[::-1], *self._block[::-1]))
        names = [f"%{register}.{axis}" for register in ("ctaid", "tid") for axis in "zyx"]
        return {name: coordinate.astype(np.uint32) for name, coordinate in zip(names, coordinates, strict=True)}

    def note(self, region, offsets, width, threads, write, read_only):
        if region.space != "local":
            if region not in self._histories:
                self._histories[region] = History(region, self._cell, self.block_size)
            self._histories[region].note(offsets, width, threads, self.epoch, write, read_only)
