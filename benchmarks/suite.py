"""Tunes workloads, then races each winner against the libraries and the machine's ceilings. Weights are constant.

python benchmarks/suite.py                      the suite of 14, on one thread and on all cores
python benchmarks/suite.py --variable-weights   with weights that change from call to call, on every side
python benchmarks/suite.py --rewrites           with rewrites permitted, which they are not by default
python benchmarks/suite.py --random 16          shapes outside the suite
python benchmarks/suite.py --set products       one kind of kernel
python benchmarks/suite.py --only conv2d        part of the suite
python benchmarks/suite.py SPEC...

Results are kept in --dir, so a repeated command does only what is missing and then prints the tables.
Each case has a store of its own there: none learns from another, and their order does not matter.
"""

import argparse
import json
import random
import shutil
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

from charts import draw_speedups
from shapes import SETS, SUITE, random_specs
from tables import markdown

import tilewright as tw
from tilewright.kernels.export.symbols import identifier
from tilewright.kernels.ops.specs import parse_spec
from tilewright.kernels.platform.cores import usable_cores
from tilewright.kernels.platform.machine import machine_class
from tilewright.tasks.bench.compare import Comparison, compare
from tilewright.tasks.bench.race import RaceTime
from tilewright.tasks.bench.table import label, tabulate, verdict

WITH_WEIGHTS = ("matmul", "dense", "conv2d", "conv2d_bn_relu", "layer_norm")  # every input but the first
ROOT = Path(__file__).parent.parent


def workloads_of(specs, constants):
    plain = [tw.workload(spec) for spec in specs]
    return [
        each.with_constants(*range(1, len(each.inputs)))
        if constants and parse_spec(each.name).operator in WITH_WEIGHTS
        else each
        for each in plain
    ]


def draw(comparisons, path):
    series = {}
    for each in filter(lambda each: each.speedup, comparisons):
        series.setdefault(f"threads={each.threads}", {})[label(each)] = each.speedup
    draw_speedups(series, "the best library", path)


def run_case(workload, threads, args):
    """The race, and the default's share of the winner's speed. A case's folder keeps them, or resumes its tuning."""
    name = f"{identifier(workload.name)}{'-const' * bool(workload.constants)}-{threads}t-{args.trials}"
    name += "-rewrites" * args.rewrites
    folder = args.dir / machine_class().key / name
    saved, store = folder / "result.json", folder / "store"
    if args.again == "tune" and folder.exists():
        shutil.rmtree(folder)
    if args.again or not saved.exists():
        started = time.monotonic()
        options = {"trials": args.trials, "threads": threads, "store": store, "direct": True, "progress": False}
        tuned = tw.tune(workload, run="suite", rewrites=args.rewrites, **options)
        racing = time.monotonic()
        result = compare(tuned.kernel, args.seconds * min(threads, 2))
        partial = saved.with_suffix(".partial")
        partial.write_text(json.dumps(asdict(result) | {"first_guess": 1 / (tuned.speedup or 1)}))
        partial.replace(saved)
        cells = [cell for cell in tabulate([result])[1][0] if cell is not None]
        costs = f"(tuned in {racing - started:.0f} s, raced in {time.monotonic() - racing:.1f} s)"
        failures = [f"{count} trials: {error}" for error, count in tuned.failures.items()]
        print(*cells, costs, *failures, *result.notes, sep="  ", file=sys.stderr)
    fields = json.loads(saved.read_text())
    peers = {peer: RaceTime(**timing) for peer, timing in fields["peers"].items()}
    first_guess = fields.pop("first_guess")
    return Comparison(**fields | {"ours": RaceTime(**fields["ours"]), "peers": peers}), first_guess


def tables(comparisons, brief):
    """One for each thread count."""
    for threads in sorted({each.threads for each in comparisons}):
        group = [each for each in comparisons if each.threads == threads]
        headings, rows = tabulate(group)
        title = f"**{threads} thread{'s' * (threads > 1)}**"
        yield f"{title}: {summary}." if (summary := verdict(group)) else title
        if not brief:
            named = [[f"`{each.workload}`", *row[2:]] for each, row in zip(group, rows, strict=True)]
            yield markdown([headings[0], *headings[2:]], named)


def about_defaults(first_guesses):
    if first_guesses:
        mean, (lowest, name) = geometric_mean(share for share, _ in first_guesses), min(first_guesses)
        yield f"**The first guess** has {mean:.0%} of the winner's speed in geometric mean; {lowest:.0%} for {name}."


def lasting_seed(folder):
    """Drawn once for a folder, so that a run on random shapes resumes too."""
    path = folder / "seed"
    if not path.exists():
        path.write_text(str(random.randrange(10_000)))
    return int(path.read_text())


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("specs", nargs="*", metavar="SPEC")
    parser.add_argument("--set", nargs="+", choices=SETS, default=[], help="default: suite")
    parser.add_argument("--only", nargs="+", metavar="TEXT", help="the workloads whose spec contains any of these")
    parser.add_argument("--random", type=int, default=0, metavar="N", help="N random shapes; 16 give one of each kind")
    parser.add_argument("--seed", type=int, help="of the random shapes; default: drawn once for --dir")
    parser.add_argument("--variable-weights", action="store_true", help="nobody may pack them ahead")
    parser.add_argument("--rewrites", action="store_true", help="permits Winograd's convolution")
    parser.add_argument("--trials", type=int, default=64, help="for each workload; default: 64")
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, usable_cores()}))
    parser.add_argument("--seconds", type=float, default=1.0, help="of racing; twice that on several threads")
    parser.add_argument("--dir", type=Path, default=ROOT / "build" / "suite", help="default: build/suite")
    parser.add_argument("--again", choices=("tune", "race"), help="repeats finished cases, from this step on")
    parser.add_argument("--chart", type=Path, help="draws the speedups there")
    parser.add_argument("--brief", action="store_true", help="the summaries, without a row for each workload")
    parser.add_argument("--quick", action="store_true", help="a smoke run: one workload, four trials, nothing kept")
    return parser.parse_args()


def run(args):
    args.dir.mkdir(parents=True, exist_ok=True)
    seed = lasting_seed(args.dir) if args.seed is None else args.seed
    specs = [
        *args.specs,
        *(spec for name in args.set for spec in SETS[name]),
        *random_specs(args.random, seed),
    ] or SUITE
    specs = [spec for spec in specs if any(text in spec for text in args.only or [""])][: 1 if args.quick else None]
    if not specs:
        sys.exit(f"no workload contains {' or '.join(args.only)}")
    comparisons, first_guesses, failures = [], [], []
    for threads in args.threads:
        for workload in workloads_of(specs, not args.variable_weights):
            try:
                comparison, share = run_case(workload, threads, args)
                comparisons.append(comparison)
                first_guesses.append((share, f"`{workload.name}`, threads={threads}"))
            except RuntimeError as error:  # nothing could be tuned, or the winner is wrong
                failures.append(f"**Failed**: `{workload.name}` on {threads} threads: {error}")
                print(failures[-1], file=sys.stderr)
    drawn = f"; shapes drawn with `--seed {seed}`" if args.random else ""
    conditions = f"{machine_class().cpu}, {usable_cores()} cores; {args.trials} trials a workload{drawn}."
    report = "\n\n".join([conditions, *tables(comparisons, args.brief), *about_defaults(first_guesses), *failures])
    print(report)
    (args.dir / f"{'-'.join(args.set) or ('random' if args.random else 'suite')}.md").write_text(report + "\n")
    if comparisons and args.chart:
        draw(comparisons, args.chart)
    return bool(failures)


def main():
    args = parse_arguments()
    if not args.quick:
        return run(args)
    with tempfile.TemporaryDirectory() as folder:
        args.dir, args.trials, args.seconds = Path(folder), min(args.trials, 4), 0.1
        return run(args)


if __name__ == "__main__":
    sys.exit(main())
