"""The yardsticks that the report holds a winner against: NumPy's time, and the machine's ceilings."""

import numpy as np

from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.ops.specs import spec_of
from tilewright.kernels.platform.cores import available_memory
from tilewright.kernels.platform.machine import machine_class
from tilewright.kernels.platform.timing_lock import timing_alone
from tilewright.kernels.runtime.arrays import aligned_empty
from tilewright.storage.records import Baseline, Task
from tilewright.tasks.bench.ceilings import float_type, peak_gbps, peak_gflops, traffic
from tilewright.tasks.bench.peers import Problem, with_numpy
from tilewright.tasks.bench.race import race, wait_until_idle

LONGEST_CALL = 0.25  # seconds at the FMA peak; beyond that, only `tilewright bench` waits for NumPy


def measure_baseline(workload: Workload, task: Task) -> Baseline:
    """Takes a fraction of a second. A figure that cannot be had here, or not that soon, is None."""
    read, written = traffic(workload)
    if task.machine != machine_class().key or 4 * (read + written) > available_memory():
        return Baseline(task=task)
    dtype = float_type(workload)
    with timing_alone():
        gflops = peak_gflops(dtype, task.threads) if dtype else None
        if task.cold:  # the other two are measured with warm caches
            return Baseline(task=task, peak_gflops=gflops)
        gbps = peak_gbps(read, written, task.threads)
        quick = max(workload.flops / (gflops or 1), (read + written) / gbps) < LONGEST_CALL * 1e9
        seconds = numpy_seconds(workload, task.threads) if quick else None
    return Baseline(task=task, numpy_seconds=seconds, peak_gflops=gflops, peak_gbps=gbps)


def numpy_seconds(workload: Workload, threads: int) -> float | None:
    """NumPy's best time for a floating-point operator of the catalogue; None for anything else."""
    if (spec := spec_of(workload)) is None or float_type(workload) is None:
        return None
    *inputs, out = (aligned_empty(workload.shape_of(t), t.dtype) for t in (*workload.inputs, *workload.outputs))
    generator = np.random.default_rng(0)
    for array in inputs:
        generator.random(out=array, dtype=array.dtype)
    with with_numpy.using_threads(threads):
        calls = list(with_numpy.calls(Problem(spec.operator, spec.parameters, inputs, out, threads)))
        timing = race({"numpy": calls}, seconds=0.1, threads=1, lap=0.008)["numpy"]
    if threads > 1:
        wait_until_idle()  # or BLAS's threads would spin into the next timing
    return timing.seconds
