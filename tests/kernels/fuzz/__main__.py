"""Runs random programs against NumPy: `python -m tests.kernels.fuzz 5000`, or `--show SEED` to look at one."""

import argparse
import sys
import time

from tests.kernels.fuzz.cases import check_case, draw_case, failures
from tilewright.analysis import ComputeDAG


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.kernels.fuzz", description=__doc__)
    parser.add_argument("cases", type=int, nargs="?", default=200, help="how many cases to run")
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--show", type=int, metavar="SEED", help="print one case, and run it in this process")
    args = parser.parse_args()
    if args.show is not None:
        _, schedule = draw_case(args.show)
        print(ComputeDAG(schedule.mod), schedule.trace.simplified(), schedule, sep="\n\n", flush=True)
        check_case(args.show)
        return 0
    started, failed = time.monotonic(), 0
    for seed, cause in failures(range(args.start, args.start + args.cases)):
        failed += 1
        print(f"seed {seed}: {cause}", flush=True)
    print(f"{failed} of {args.cases} cases failed, in {time.monotonic() - started:.0f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
