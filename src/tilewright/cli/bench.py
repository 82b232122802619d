"""`tilewright bench`: races stored winners against the installed libraries and the machine's ceilings."""

import argparse
import json
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

from tilewright.cli import flags
from tilewright.cli.failures import say
from tilewright.cli.output import print_table
from tilewright.kernels.errors import InputError

if TYPE_CHECKING:
    from tilewright.storage.store import Store
    from tilewright.tasks.bench.compare import Comparison
    from tilewright.tasks.suite.entry import Entry


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_workloads(parser)
    flags.add_threads(parser)
    parser.add_argument("--time", metavar="T", default="3s", help="for each workload, roughly; default: 3s")
    parser.add_argument("--json", action="store_true", help="print one array of objects, with times in seconds")
    flags.add_rewrites(parser)
    flags.add_store(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.storage.store import Store
    from tilewright.tasks.bench.compare import WrongOutputError
    from tilewright.tasks.bench.table import tabulate, verdict
    from tilewright.tasks.suite.durations import parse_duration
    from tilewright.tasks.suite.models import is_model
    from tilewright.tasks.suite.resolve import resolve_entries

    if any(map(is_model, args.workloads)):
        return _bench_model(args, parse_duration(args.time))
    seconds, entries, store = parse_duration(args.time), resolve_entries(args.workloads), Store(args.store)
    comparisons, rewrites = [], flags.rewrites_allowed(args)
    for number, entry in enumerate(entries, 1):
        say(f"racing {entry.workload.name} ({number} of {len(entries)})")
        try:
            comparisons.append(_compare(entry, args.threads or entry.threads, rewrites, seconds, store))
        except WrongOutputError as error:
            say(error)
    for note in dict.fromkeys(note for each in comparisons for note in each.notes):
        say(note)
    if args.json:
        derived = ("speedup", "best_peer", "memory_bound", "share_of_ceiling")
        print(json.dumps([asdict(each) | {name: getattr(each, name) for name in derived} for each in comparisons]))
    elif comparisons:
        print_table(*tabulate(comparisons))
        if summary := verdict(comparisons):
            print(f"\n{summary}")
    return 0 if len(comparisons) == len(entries) else 1


def _bench_model(args: argparse.Namespace, seconds: float) -> int:
    from tilewright.kernels.runtime.kernel import thread_count
    from tilewright.storage.models import load_model
    from tilewright.tasks.bench.models import compare_model, sample_inputs
    from tilewright.tasks.suite.models import ModelWord

    if len(args.workloads) > 1:
        raise InputError("a model gets a table of its own: give it alone")
    word, threads = ModelWord.of(args.workloads[0]), thread_count(args.threads)
    _check_cores(threads)
    model = load_model(word.path, threads, args.store, shapes=word.shapes, rewrites=args.rewrites)
    result = compare_model(model, word.path, sample_inputs(model), threads, seconds)
    if args.json:
        print(json.dumps([asdict(result)]))
        return 0
    print(f"{result.profile}\n\nwhole model: {result.seconds * 1e3:.3f} ms")
    if result.ort_seconds is not None:
        print(f"ONNX Runtime: {result.ort_seconds * 1e3:.3f} ms; speedup {result.ort_seconds / result.seconds:.2f}×")
        print(f"the outputs differ by {result.error:.1e} of their scale")
    return 0


def _check_cores(threads: int | None) -> None:
    from tilewright.kernels.platform.cores import usable_cores

    if (threads or 1) > usable_cores():
        raise InputError(f"this process may use {usable_cores()} cores, too few for a fair race on {threads} threads")


def _compare(entry: "Entry", threads: int | None, rewrites: bool, seconds: float, store: "Store") -> "Comparison":
    from tilewright.kernels.platform.machine import machine_class
    from tilewright.kernels.runtime.build import build
    from tilewright.storage.loading import choose_schedule
    from tilewright.storage.records import Baseline
    from tilewright.tasks.bench.compare import compare
    from tilewright.tasks.bench.peers import NUMPY

    _check_cores(threads)
    chosen = choose_schedule(entry.workload, threads, store=store, rewrites=rewrites)
    if chosen.champion is None:
        say(f"warning: {chosen.note}")
    result = compare(build(chosen.schedule, chosen.threads, chosen.target), seconds)
    if chosen.champion and chosen.champion.task.machine == machine_class().key:
        baseline = Baseline(
            task=chosen.champion.task,
            numpy_seconds=result.peers[NUMPY].seconds if NUMPY in result.peers else None,
            peak_gflops=result.peak_gflops,
            peak_gbps=result.peak_gbps,
        )
        with suppress(OSError, InputError):  # a read-only store only misses a figure in its report
            store.add_baseline(baseline)
    return result
