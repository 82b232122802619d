"""Runs a PTX function in many threads. Those at the same instruction move together, as elements of NumPy arrays.

The order is only one of those that a GPU may take, but `History` faults wherever another could end differently.
"""

import re
from functools import cache

import numpy as np

from tests.kernels.gpu.emulator.arithmetic import PREDICATE, TYPES, U32, U64, semantics, with_carry
from tests.kernels.gpu.emulator.memory import Fault, by_region

WARP = 32
_EVERYONE = slice(None)
_RUNNING, _AT_SHUFFLE, _AT_BARRIER, _DONE = range(4)
_semantics = cache(semantics)


class Threads:
    """`numbers` count through the whole grid. `parameters` hold a row of bytes for each thread."""

    def __init__(self, launch, function, numbers, parameters):
        self._launch, self._function, self._numbers, self.parameters = launch, function, numbers, parameters
        self._count, self._active = len(numbers), _EVERYONE
        self._registers = launch.special_registers(numbers)
        self._carry = np.zeros(self._count, bool)
        # The copy of a variable that each thread sees.
        blocks = numbers // launch.block_size
        self._copies = {"global": 0 * numbers, "shared": blocks - blocks[0], "local": np.arange(self._count)}
        self._variables = {
            name: launch.memory.allocate(size, name, space, self._copies[space][-1] + 1, alignment).start
            for name, (space, alignment, size) in function.variables.items()
        }
        self._next, self._state = np.zeros(self._count, int), np.full(self._count, _RUNNING)

    def run(self):
        try:
            while (self._state != _DONE).any():
                if (running := self._state == _RUNNING).any():
                    place = int(self._next[running].min())
                    self._advance(place, running & (self._next == place))
                elif (self._state == _AT_SHUFFLE).any():
                    self._shuffle()
                else:
                    self._pass_barrier()
        finally:
            for start in self._variables.values():
                self._launch.memory.free(start)

    def _advance(self, place, chosen):
        """Up to the next instruction at which threads may part or meet."""
        self._active = active = _EVERYONE if chosen.all() else np.flatnonzero(chosen)
        while True:
            instruction, place = self._function.instructions[place], place + 1
            name, _, operands, predicate, text = instruction
            if name == "bra":
                taken = predicate is None or self._read(predicate.lstrip("!"), PREDICATE) ^ (predicate[0] == "!")
                self._next[active] = np.where(taken, self._function.labels[operands[0]], place)
                return
            assert predicate is None, text
            if state := {"ret": _DONE, "bar": _AT_BARRIER, "shfl": _AT_SHUFFLE}.get(name):
                self._next[active], self._state[active] = place, state
                return
            try:
                self._execute(instruction)
            except Fault as fault:
                raise Fault(f"{fault}, at `{text}`") from None
            if active is not _EVERYONE and place in self._function.labels.values():
                self._next[active] = place
                return

    def _pass_barrier(self):
        places = np.where(self._state == _DONE, -1, self._next).reshape(-1, self._launch.block_size)
        if (places != places[:, :1]).any():
            raise Fault("the threads of a block do not all reach the same barrier")
        self._state[self._state == _AT_BARRIER] = _RUNNING
        self._launch.epoch += 1

    def _shuffle(self):
        place = self._next[self._state == _AT_SHUFFLE].min()
        self._active = active = np.flatnonzero((self._state == _AT_SHUFFLE) & (self._next == place))
        _, modifiers, (result, source, distance, *rest), _, text = self._function.instructions[place - 1]
        assert (modifiers, rest) == (("sync", "bfly", "b32"), ["31", "-1"]), text
        lanes = self._numbers[active] % self._launch.block_size % WARP
        if (
            len(active) % WARP
            or (lanes.reshape(-1, WARP) != np.arange(WARP)).any()
            or (np.diff(active)[lanes[1:] > 0] != 1).any()
        ):
            raise Fault(f"not all the lanes of a warp reach `{text}`")
        self._write(result, self._read(source, U32)[np.arange(len(active)) ^ int(distance)])
        self._state[active] = _RUNNING

    def _execute(self, instruction):
        name, modifiers, operands, _, text = instruction
        if name in ("ld", "st"):
            self._access(name == "st", modifiers, operands)
        elif name == "call":
            self._call(*operands)
        elif name == "mov" and "{" in text:
            self._repack(TYPES[modifiers[0]], *map(_listed, operands))
        elif "cc" in modifiers or name in ("addc", "subc"):
            a, b = (self._read(operand, TYPES[f"u{modifiers[-1][1:]}"]) for operand in operands[1:])
            total, carry = with_carry(name, a, b, self._carry[self._active] & name.endswith("c"))
            self._write(operands[0], total)
            if "cc" in modifiers:
                self._carry[self._active] = carry
        else:
            function, types, result = _semantics(name, modifiers)
            value = function(*map(self._read, operands[1:], types))
            assert value.dtype == result, text
            self._write(operands[0], value)

    def _access(self, write, modifiers, operands):
        address, values = operands if write else operands[::-1]
        dtype, values = TYPES[modifiers[-1]], _listed(values)
        base, _, offset = address[1:-1].partition("+")
        offset, width, active = int(offset or 0), dtype.itemsize * len(values), self._active
        if "param" in modifiers:
            if base not in self.parameters:
                self.parameters[base] = np.zeros((self._count, 32), np.uint8)
            places = [(active, offset // dtype.itemsize + n) for n in range(len(values))]
            return self._move(write, values, self.parameters[base].view(dtype), places)
        addresses = np.broadcast_to(self._read(base, U64).view(np.int64) + offset, self._numbers[active].shape)
        for chosen in by_region(addresses):
            self._active = active if chosen is None else np.arange(self._count)[active][chosen]
            own = addresses if chosen is None else addresses[chosen]
            region = self._launch.memory.find(int(own[0]))
            if {"global", "shared", "local"}.intersection(modifiers) - {region.space}:
                raise Fault(f"illegal address: {region.name} is in {region.space} memory")
            offsets = region.locate(own, self._copies[region.space][self._active], width)
            self._launch.note(region, offsets, width, self._numbers[self._active], write, "nc" in modifiers)
            first = offsets // dtype.itemsize
            self._move(write, values, region.bytes.view(dtype), [first + n for n in range(len(values))])
        self._active = active

    def _move(self, write, operands, elements, places):
        for operand, place in zip(operands, places, strict=True):
            if write:
                elements[place] = self._read(operand, elements.dtype)
            else:
                self._write(operand, elements[place])

    def _call(self, result, name, arguments):
        callee, active = self._launch.functions[name], self._active
        given = {
            own: self.parameters[each][active] for own, each in zip(callee.parameters, _listed(arguments), strict=True)
        }
        threads = Threads(self._launch, callee, self._numbers[active], given)
        threads.run()
        returned = self.parameters.setdefault(result[1:-1], np.zeros((self._count, 32), np.uint8))
        returned[active] = threads.parameters["func_retval0"]

    def _repack(self, dtype, results, sources):
        """Between a register and its parts."""
        given, wanted = (np.dtype(f"u{dtype.itemsize // len(names)}") for names in (sources, results))
        parts = np.stack(np.broadcast_arrays(*(self._read(source, given) for source in sources)), axis=1).view(wanted)
        for place, result in enumerate(results):
            if result != "_":
                self._write(result, parts[:, place])

    def _read(self, operand, dtype):
        if operand[0] == "%" or operand in self._function.bits:
            raw = self._register(operand)[self._active]
            return raw.view(dtype) if raw.itemsize == dtype.itemsize else raw.astype(f"u{dtype.itemsize}").view(dtype)
        if operand in self._variables:
            return np.array([self._variables[operand]], dtype)
        return _literal(operand, dtype)

    def _write(self, name, value):
        """A register that is wider than the value is filled with zeros, or with the sign."""
        register = self._register(name)
        register[self._active] = (
            value.view(register.dtype) if value.itemsize == register.itemsize else value.astype(register.dtype)
        )

    def _register(self, name):
        if name not in self._registers:
            bits = self._function.bits[re.sub(r"\d+$", "", name)]
            self._registers[name] = np.full(self._count, -1).astype(bool if bits == 1 else f"u{bits // 8}")
        return self._registers[name]


def _listed(operand):
    return operand.strip("{}() ").replace(" ", "").split(",")


@cache
def _literal(text, dtype):
    bits = int(text[2:], 16) if text[:2] in ("0f", "0d") else int(text.rstrip("U"), 0)
    if dtype == PREDICATE:
        return np.array([bits != 0])
    return np.array([bits % (1 << 8 * dtype.itemsize)], f"u{dtype.itemsize}").view(dtype)
