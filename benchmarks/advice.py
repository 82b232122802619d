"""Does the advice of `tilewright explain` help? Tunes a case, follows the advice, tunes again, and races the two."""

import argparse
import tempfile

from tables import markdown

import tilewright as tw
from tilewright.kernels.platform.timing_lock import timing_alone
from tilewright.kernels.reference.reference import Reference
from tilewright.kernels.runtime.arrays import aligned_copy, aligned_empty
from tilewright.storage.wording import duration
from tilewright.tasks.bench.baseline import measure_baseline
from tilewright.tasks.bench.compare import kernel_call
from tilewright.tasks.bench.race import race

DENSE, PRODUCT = tw.workload("dense:m=32,n=256,k=256"), tw.workload("matmul:m=192,n=256,k=256")
CONV = tw.workload("conv2d:n=1,c=64,h=56,w=56,f=64,kernel=3,pad=1")


def tiles(*heights):
    def template(sch, cfg):
        i, j, k = sch.get_loops(sch.get_block(sch.mod.outputs[0].name))
        cfg.define_knob("rows", list(heights))
        (i_outer, rows), (j_outer, columns) = sch.split(i, [None, cfg["rows"].val]), sch.split(j, [None, 32])
        sch.reorder(j_outer, i_outer, k, rows, columns)
        sch.unroll(rows)
        sch.vectorize(columns)

    return template


# The advice, then what is tuned before and after it.
CASES = [
    ("constants", {"workload": DENSE}, {"workload": DENSE.with_constants("W")}),
    ("rewrites", {"workload": CONV}, {"workload": CONV, "rewrites": True}),
    ("range", {"workload": PRODUCT, "space": tiles(1, 2)}, {"workload": PRODUCT, "space": tiles(1, 2, 4, 6)}),
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=32)
    trials, rows = parser.parse_args().trials, []
    for kind, *steps in CASES:
        with tempfile.TemporaryDirectory() as store:
            options = {"threads": 1, "trials": trials, "store": store, "direct": True, "progress": False}
            before = tw.tune(**options | steps[0])
            given = [each["kind"] for each in measure_baseline(tw.Store(store), before.champion).explanation["advice"]]
            kernels = [before.kernel, tw.tune(**options | steps[1]).kernel]
        workload = kernels[0].workload
        inputs = [aligned_copy(array) for array in Reference(workload).inputs]
        outputs = [aligned_empty(workload.shape_of(tensor), tensor.dtype) for tensor in workload.outputs]
        with timing_alone():
            times = race({str(n): [kernel_call(each, inputs, outputs)] for n, each in enumerate(kernels)}, 1.5, 1)
        old, new = (time.seconds for time in times.values())
        rows.append([f"`{workload.name}`", ", ".join(given), kind, duration(old), duration(new), f"{old / new:.2f}×"])
    print(markdown(["Workload", "Advice given", "Followed", "Before", "After", "Gain"], rows))


if __name__ == "__main__":
    main()
