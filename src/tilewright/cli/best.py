"""`tilewright best`: lists the stored winners, and pins them."""

import argparse
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tilewright.cli import flags
from tilewright.cli.failures import say
from tilewright.cli.output import print_result, print_table
from tilewright.kernels.errors import InputError

if TYPE_CHECKING:
    from tilewright.storage.store import Store


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_workloads(parser, nargs="*")
    parser.add_argument("--threads", metavar="N", type=flags.at_least(1), help="only winners for this thread count")
    flags.add_format(parser, "csv and json have every column of `best`")
    pinning = parser.add_mutually_exclusive_group()
    pinning.add_argument("--pin", action="store_true", help="keep these winners, whatever later runs find")
    pinning.add_argument("--unpin", action="store_true", help="let tuning replace them again")
    flags.add_store(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.storage.store import Store

    if (args.pin or args.unpin) and not args.workloads:
        raise InputError("name the workloads whose winners to pin or unpin")
    store, condition = Store(args.store), _condition(args.workloads, args.threads)
    query = f"FROM best WHERE {condition} ORDER BY workload, target, machine, threads, sizes, cold"
    rows = _pinned(store, query, args.pin) if args.pin or args.unpin else store.rows(query)
    if args.format != "table":
        print_result(store.sql(query), args.format)
    elif rows:
        _print_winners(rows)
    if not rows:
        say(f"{store.path} has no winners{' for that' if args.workloads else ''}; `tilewright tune` finds them")
    return 1 if args.workloads and not rows else 0


def _condition(words: Sequence[str], threads: int | None) -> str:
    condition = "true" if threads is None else f"threads = {threads}"
    if not words:
        return condition
    from tilewright.tasks.suite.resolve import resolve_jobs

    return f"{condition} AND workload_key IN {[job.workload.key for job in resolve_jobs(words)]}"


def _pinned(store: "Store", query: str, pin: bool) -> list[dict[str, Any]]:
    from tilewright.storage.tables import CHAMPIONS

    for champion in map(CHAMPIONS.decode, store.rows(query)):
        store.pin(champion.task, champion.fingerprint if pin else None)
    return store.rows(query)


def _print_winners(rows: Sequence[dict[str, Any]]) -> None:
    from tilewright.storage.wording import conditions, duration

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
