"""`tilewright import`: reads AutoTVM, Ansor and MetaSchedule logs into the `imported` view."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.cli import flags
from tilewright.cli.failures import say
from tilewright.kernels.errors import InputError

if TYPE_CHECKING:
    from tilewright.storage.importing.logs import ImportSummary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", metavar="LOG", type=Path, nargs="+", help="a log, or a MetaSchedule database's folder")
    parser.add_argument("--suite", metavar="FILE", type=Path, help="write the equivalent workloads as a .toml or .csv")
    flags.add_store(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.kernels.platform.cores import usable_cores
    from tilewright.storage.importing.formats import records_file
    from tilewright.storage.importing.logs import import_log
    from tilewright.storage.importing.suite import suite_writer
    from tilewright.storage.store import Store
    from tilewright.storage.wording import count

    store, write_suite = Store(args.store), args.suite and suite_writer(args.suite)
    status, workloads = 0, dict[tuple[str, int | None], None]()
    for path in dict.fromkeys(map(records_file, args.logs)):
        try:
            summary = import_log(store, path, lambda message: say(f"warning: {message}"))
        except InputError as error:  # the other logs are still worth having
            say(error)
            status = 2
        else:
            print(f"{path}: {_describe(summary)}")
            workloads |= summary.workloads
    specs, most_cores = {spec for spec, _ in workloads}, max((cores or 0 for _, cores in workloads), default=0)
    if write_suite and specs:
        write_suite(workloads)
        print(f"wrote {count(len(specs), 'workload')} to {args.suite}; to tune them: tilewright tune {args.suite}")
        if most_cores > usable_cores():
            say(
                f"it asks for {most_cores} threads, and this machine has {usable_cores()} cores: --threads overrides it"
            )
    elif write_suite:
        say(f"no record names a computation that we have, so {args.suite} was not written")
        return status or 1
    elif specs:
        say(f"these logs name {count(len(specs), 'workload')} that we can tune; --suite FILE writes them as a suite")
    return status


def _describe(summary: "ImportSummary") -> str:
    from tilewright.storage.wording import count

    details = {
        "failed": summary.failures,
        "with no equivalent workload": summary.unmatched,
    }
    records = count(summary.records, f"{' and '.join(sorted(summary.tuners))} record")
    parts = [f"{records}, {summary.added:,} new", *(f"{n:,} {what}" for what, n in details.items() if n)]
    return ", ".join(parts) + (f"; {count(summary.damaged, 'line')} skipped" if summary.damaged else "")
