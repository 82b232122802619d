"""Each stage's share of a kernel's time. Stages take turns inside shared loops, so none can be timed alone.

A copy of the kernel has each thread note the stage that it enters, with one store, and the notes are sampled meanwhile.
"""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np

from tilewright.kernels.codegen.compiled import Compiled
from tilewright.kernels.codegen.functions import MARK_BYTES, Module
from tilewright.kernels.codegen.llvm import compile_ir
from tilewright.kernels.expr.nodes import Buffer
from tilewright.kernels.lower.ir import Body, For, LoopProgram, Mark, statements, stores, with_bodies
from tilewright.kernels.lower.passes import lower
from tilewright.kernels.platform.cores import usable_cores
from tilewright.kernels.platform.noise import seconds_kept_waiting
from tilewright.kernels.runtime.arrays import Array, address_of, aligned_empty
from tilewright.kernels.runtime.stopwatch import Stopwatch
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.schedule.state import PARALLEL, Block
from tilewright.kernels.target import Target

_INTERVAL = 2e-4  # seconds between samples


class StageSampler:
    """`arguments` are the inputs and the outputs. `blocks` are the stages that run in every call."""

    lost = 0.0  # the share of the last sampling for which other processes had the cores

    def __init__(self, schedule: Schedule, target: Target, threads: int, arguments: Sequence[Array]) -> None:
        program, workload = lower(schedule, target), schedule.mod
        self.blocks = stages_in_a_call(program)
        numbers = {buffer: self.blocks.index(b) + 1 for buffer, b in program.writers.items() if b in self.blocks}
        steps = tuple(_marked(step, numbers) for step in program.run.steps)
        module = Module(replace(program, run=replace(program.run, steps=steps)), target, "marked")
        compiled = Compiled(compile_ir(module.text(), target), "marked", target, program.prepared_bytes, threads > 1)
        self._marks = aligned_empty((min(threads, usable_cores()), MARK_BYTES // 4), np.int32)
        self._marks[:] = 0
        self._buffers = [*arguments, *(aligned_empty((size,), np.uint8) for size in compiled.prepared), self._marks]
        sizes = [workload.sizes[size.name] for size in workload.size_vars]
        self._stopwatch = Stopwatch(compiled, list(map(address_of, self._buffers)), sizes, len(self._marks))

    def sample(self, seconds: float, call_seconds: float) -> dict[Block, float]:
        """Shares of all threads' time. What is left of 1 is spent waiting, or between calls."""
        self._stopwatch.time(1)
        seen = [np.zeros(0, np.int32)]
        with ThreadPoolExecutor(1) as pool:
            running = pool.submit(self._run, max(1, round(seconds / call_seconds)))
            while not running.done():
                time.sleep(_INTERVAL)
                seen.append(self._marks[:, 0].copy())
            running.result()
        counts = np.bincount(np.concatenate(seen), minlength=len(self.blocks) + 1)
        return {
            block: float(count / max(1, counts.sum())) for block, count in zip(self.blocks, counts[1:], strict=True)
        }

    def _run(self, calls: int) -> None:
        waited = seconds_kept_waiting()
        seconds = self._stopwatch.time(calls) * calls
        self.lost = (seconds_kept_waiting() - waited) / seconds / len(self._marks)


def stages_in_a_call(program: LoopProgram) -> list[Block]:
    """The others read only constants, and run when those are bound."""
    written = (store.buffer for step in program.run.steps for store in stores(step))
    return list(dict.fromkeys(program.writers[buffer] for buffer in written if buffer in program.writers))


def _marked(body: Body, numbers: Mapping[Buffer, int]) -> Body:
    """Marks each outermost statement that one thread runs for one stage alone, so the inner loops stay as they are."""
    result: Body = ()
    for statement in body:
        stages = {numbers[store.buffer] for store in stores((statement,)) if store.buffer in numbers}
        forks = any(isinstance(each, For) and each.kind == PARALLEL for each in statements((statement,)))
        if forks or len(stages) > 1:
            result += with_bodies(statement, lambda inner: _marked(inner, numbers))
        else:
            result += (*map(Mark, stages), statement)
    return result
