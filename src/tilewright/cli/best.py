"""`tilewright best`: lists the stored winners, and pins them."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tilewright.cli import flags
from tilewright.cli.failures import say
from tilewright.cli.output import print_result, print_table
from tilewright.kernels.errors import InputError
from tilewright.storage.wording import conditions, duration

if TYPE_CHECKING:
    from tilewright.storage.records import Measured
    from tilewright.storage.store import Store
    from tilewright.tasks.measure.records import MeasureResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_workloads(parser, nargs="*")
    parser.add_argument("--threads", metavar="N", type=flags.at_least(1), help="only winners for this thread count")
    flags.add_format(parser, "csv and json have every column of `best`")
    pinning = parser.add_mutually_exclusive_group()
    pinning.add_argument("--pin", action="store_true", help="keep these winners, whatever later runs find")
    pinning.add_argument("--unpin", action="store_true", help="let tuning replace them again")
    flags.add_program(parser, "with --pin, go back to this run's winner, once it has been checked")
    parser.add_argument("--target", metavar="T", help="only winners for this target")
    parser.add_argument("--cold", action="store_true", help="only winners of tuning with cold caches")
    flags.add_sizes(parser)
    flags.add_device(parser)
    flags.add_store(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.storage.store import Store
    from tilewright.storage.tables import CHAMPIONS

    if (args.pin or args.unpin) and not args.workloads:
        raise InputError("name the workloads whose winners to pin or unpin")
    if args.run and not args.pin:
        raise InputError("--run goes with --pin; `tilewright show WORKLOAD --run NAME` shows that run's winner")
    store, condition = Store(args.store), _condition(args)
    query = f"FROM best WHERE {condition} ORDER BY workload, target, machine, threads, sizes, cold"
    if args.run and not _go_back(store, args):
        return 1
    if (args.pin and not args.run) or args.unpin:
        for champion in map(CHAMPIONS.decode, store.rows(query)):
            store.pin(champion.task, champion.fingerprint if args.pin else None)
    rows = store.rows(query)
    if args.format != "table":
        print_result(store.sql(query), args.format)
    elif rows:
        _print_winners(rows)
    if not rows:
        say(f"{store.path} has no winners{' for that' if args.workloads else ''}; `tilewright tune` finds them")
    return 1 if args.workloads and not rows else 0


def _condition(args: argparse.Namespace) -> str:
    tests = ["cold" if args.cold else "true", *[f"threads = {args.threads}"] * bool(args.threads)]
    if args.sizes:
        tests.append(f"sizes IN {[args.sizes]}")
    if args.target:
        from tilewright.kernels.target import resolve_target

        tests.append(f"target IN {[resolve_target(args.target).key]}")
    if args.workloads:
        from tilewright.cli.winners import jobs_of

        tests.append(f"workload_key IN {[job.workload.key for job in jobs_of(args)]}")
    return " AND ".join(tests)


def _go_back(store: "Store", args: argparse.Namespace) -> bool:
    """Pins the run's programs, unless one fails its check. Of many workloads, a run may have tuned only some."""
    from tilewright.cli.winners import jobs_of, program, programs, race

    jobs, checked = jobs_of(args), []
    for job in [job for job in jobs if store.programs(job.workload.key, args.run, args.trial)] or jobs:
        for stored in (
            programs(store, job, args.run) if args.trial is None else [program(store, job, args.run, args.trial)]
        ):
            if args.sizes not in (None, stored.task.sizes):
                continue
            present = store.champion(stored.task)
            results = race(store, job, [present, stored] if present else [stored], args)
            if results is None:
                raise InputError(f"code for {stored.task.target} cannot be checked here: give a --device that runs it")
            if not results[-1].ok:
                say(f"nothing is pinned, for that program of {stored.task.workload} fails: {results[-1].error_msg}")
                return False
            checked.append((stored, results))
    if not checked:
        raise InputError(f"the run {args.run} has no winner for the sizes {args.sizes}")
    for stored, results in checked:
        _pin(store, stored, results)
    return True


def _pin(store: "Store", stored: "Measured", results: Sequence["MeasureResult"]) -> None:
    from dataclasses import fields

    from tilewright.storage.records import Champion, Measured, current_versions

    task, result = stored.task, results[-1]
    assert result.seconds
    if not isinstance(stored, Champion):  # `best` is made of champions' rows, and a trial has none
        known: dict[str, Any] = {each.name: getattr(stored, each.name) for each in fields(Measured)}
        timing: dict[str, Any] = {"seconds": result.seconds, "run_secs": tuple(result.costs), "noisy": result.noisy}
        known["versions"] = current_versions()
        store.add_champion(Champion(**known | timing, spread=result.spread, merged="challenger"))
    store.pin(task, stored.fingerprint)
    for other in store.pinned() - {task}:  # or a pin under the other setting of rewrites might load in its place
        if other.without_rewrites == task.without_rewrites:
            store.pin(other, None)
    until_now = (
        f", against {duration(results[0].seconds)} for the winner until now"
        if results[1:] and results[0].seconds
        else ""
    )
    rewrite = "; it uses a rewrite, so load it with rewrites=True" if stored.is_rewritten else ""
    say(f"checked and pinned {task.workload}: {duration(result.seconds)}{until_now}{rewrite}")


def _print_winners(rows: Sequence[dict[str, Any]]) -> None:
    several_machines = len({row["machine"] for row in rows}) > 1
    columns = {
        "workload": [row["workload"] for row in rows],
        "threads": [row["threads"] for row in rows],
        "time": [f"{duration(row['seconds'])} ±{row['spread']:.1%}" for row in rows],
        "GFLOP/s": [row["gflops"] or None for row in rows],
        "vs default": [row["speedup"] and f"{row['speedup']:.2f}x" for row in rows],
        "target": [row["target"] for row in rows],
        "machine": [row["machine"] if several_machines else None for row in rows],
        "run": [row["run"] for row in rows],
        "notes": [", ".join([*conditions(row), *(flag for flag in ("pinned", "noisy") if row[flag])]) for row in rows],
    }
    shown = {name: cells for name, cells in columns.items() if any(cells)}
    print_table(list(shown), zip(*shown.values(), strict=True))
