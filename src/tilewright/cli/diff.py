"""`tilewright diff`: two runs' winners, by their decisions, their loops and a race."""

import argparse
import difflib
import json
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tilewright.cli import flags
from tilewright.cli.failures import say
from tilewright.cli.output import print_table
from tilewright.storage.wording import duration, factor

if TYPE_CHECKING:
    from tilewright.storage.records import Measured
    from tilewright.storage.store import Store
    from tilewright.tasks.measure.records import MeasureResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_workloads(parser, nargs=1)
    parser.add_argument("before", metavar="RUN", help="a run that has a winner of it")
    parser.add_argument("after", metavar="RUN", help="and another")
    flags.add_winner(parser)
    flags.add_sizes(parser)
    flags.add_device(parser)


def run(args: argparse.Namespace) -> int:
    from dataclasses import replace

    from tilewright.cli.winners import job_of, program, race
    from tilewright.storage.replay import replay
    from tilewright.storage.store import Store

    store, job = Store(args.store), job_of(args)
    after = program(store, job, args.after)
    before = program(store, replace(job, threads=after.task.threads), args.before)
    old, new = (replay(store, each, job.workload) for each in (before, after))
    if old.fingerprint() == new.fingerprint():
        print(f"{args.before} and {args.after} have the same winner of {job.workload.name}")
        return 0
    _print_decisions(store, before, after)
    loops = difflib.unified_diff(str(old).splitlines(), str(new).splitlines(), before.run, after.run, lineterm="")
    print("", *loops, "", sep="\n", flush=True)
    if (results := race(store, job, [before, after], args)) is None:
        say(f"no race, since this machine cannot run code for {after.task.target}: give a --device that can")
        return 0
    return _print_race([before, after], results)


def _print_decisions(store: "Store", before: "Measured", after: "Measured") -> None:
    if before.space != after.space:
        print(f"{before.run} searched the space {before.space}, and {after.run} {after.space}\n")
    query = "FROM choices WHERE workload_key = ? AND space IN (?, ?)"
    offers = {row["name"]: row for row in store.rows(query, after.task.workload_key, before.space, after.space)}
    rows = []
    for name in before.decisions | after.decisions:
        values = [
            json.dumps(each.decisions[name]).strip('"') if name in each.decisions else "" for each in (before, after)
        ]
        if values[0] != values[1]:
            rows.append([name, *values, *(offers.get(name, {}).get(column, "") for column in ("unit", "meaning"))])
    if rows:
        print_table(["decision", before.run, after.run, "unit", "meaning"], rows)
    else:
        print("their decisions are the same")


def _print_race(programs: Sequence["Measured"], results: Sequence["MeasureResult"]) -> int:
    from tilewright.tasks.measure.winner import clearly_faster

    rows = []
    for each, result in zip(programs, results, strict=True):
        now = f"{duration(result.seconds)} ±{result.spread:.1%}" if result.seconds else f"fails: {result.error_msg}"
        rows.append([each.run, each.seconds and duration(each.seconds), now])
    print_table(["winner of", "time then", "raced now"], rows)
    if not all(result.ok for result in results):
        return 1
    (fast, leader), (slow, _) = sorted(zip(results, programs, strict=True), key=lambda pair: pair[0].seconds or 0)
    verdict = "the race cannot tell them apart"
    if fast.seconds and slow.seconds and clearly_faster(fast, slow):
        verdict = f"the winner of {leader.run} is {factor(slow.seconds / fast.seconds)} as fast"
    print(f"\n{verdict}{', on a noisy machine' if fast.noisy or slow.noisy else ''}")
    return 0
