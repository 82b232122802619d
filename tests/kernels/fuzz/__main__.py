"""Hunts for wrong results and crashes with random programs, which the generators make in turns."""

import argparse
import sys
import time
from importlib import import_module
from itertools import count, islice

from tests.kernels.fuzz.hunt import GENERATORS, failures


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.kernels.fuzz", description=__doc__)
    parser.add_argument("cases", type=int, nargs="?", default=200, help="how many programs to run in all")
    parser.add_argument("--start", type=int, default=0, help="each generator's first seed")
    parser.add_argument("--processes", type=int, default=1, help="how many run at a time")
    parser.add_argument("--only", nargs="+", choices=GENERATORS, default=list(GENERATORS), help="which generators")
    parser.add_argument("--show", type=int, metavar="SEED", help="print that case of --only, and run it here")
    args = parser.parse_args()
    if args.cases < 1 or args.processes < 1:
        parser.error("give at least one case and one process")
    if args.show is not None:
        generator = import_module(GENERATORS[args.only[0]])
        if hasattr(generator, "show_case"):
            generator.show_case(args.show)
        generator.check_case(args.show)
        return 0
    cases = islice(((name, seed) for seed in count(args.start) for name in args.only), args.cases)
    started, failed = time.monotonic(), 0
    for (name, seed), cause in failures(cases, args.processes):
        failed += 1
        print(f"--only {name} --show {seed}: {cause}", flush=True)
    print(f"{failed} of {args.cases} cases failed, in {time.monotonic() - started:.0f} s")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main())
