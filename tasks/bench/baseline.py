"""The yardsticks that the report holds a winner against: NumPy's time and the machine's ceilings, from one race."""

from dataclasses import replace

from tilewright.kernels.backends.compile import build
from tilewright.kernels.platform.cores import available_memory, usable_cores
from tilewright.kernels.platform.machine import machine_class
from tilewright.kernels.platform.timing_lock import timing_alone
from tilewright.kernels.platform.topology import on_timing_cores
from tilewright.kernels.target import Target
from tilewright.storage.records import Baseline, Champion
from tilewright.storage.replay import replay
from tilewright.storage.store import Store
from tilewright.tasks.bench.ceilings import arithmetic_of, peak_gflops, traffic
from tilewright.tasks.bench.compare import Comparison, compare
from tilewright.tasks.bench.explain import Subject, explain
from tilewright.tasks.bench.peers import NUMPY
from tilewright.tasks.bench.race import wait_until_idle

LONGEST_CALL = 0.25  # seconds; only `tilewright bench` waits for the race of a slower winner


def measure_baseline(store: Store, champion: Champion) -> Baseline:
    """With the winner's explanation, in a second or two. What cannot be had here, or not that soon, is None."""
    task, workload = champion.task, store.workload(champion.task)
    here = task.machine == machine_class().key and task.threads <= usable_cores()
    if not here or 8 * sum(traffic(workload)) > available_memory():
        return Baseline(task=task, fingerprint=champion.fingerprint)
    if task.cold or champion.seconds > LONGEST_CALL:  # a race is with warm caches
        dtype = arithmetic_of(workload)
        with timing_alone(), on_timing_cores(task.threads):
            peak = peak_gflops(dtype, task.threads) if dtype else None
        return Baseline(task=task, fingerprint=champion.fingerprint, peak_gflops=peak)
    (row, *_) = store.rows("SELECT target_description FROM machines WHERE target = ?", task.target)
    subject = Subject(
        replay(store, champion, workload), Target.from_json(row["target_description"]), task.threads, champion
    )
    kernel = build(subject.schedule, task.threads, subject.target)
    comparison = compare(kernel, seconds=0.1, peers=[NUMPY])
    if task.threads > 1:
        wait_until_idle()  # or BLAS's threads would spin into the next timing
    explanation = explain(store, subject, (kernel, comparison), seconds=0.4)
    return replace(baseline_of(champion, comparison), explanation=explanation.as_json())


def baseline_of(champion: Champion, comparison: Comparison) -> Baseline:
    return Baseline(
        task=champion.task,
        fingerprint=champion.fingerprint,
        seconds=comparison.ours.seconds,
        numpy_seconds=comparison.peers[NUMPY].seconds if NUMPY in comparison.peers else None,
        peak_gflops=comparison.peak_gflops,
        peak_gbps=comparison.peak_gbps,
    )
