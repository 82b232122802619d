"""`tilewright import`: reads AutoTVM, Ansor and MetaSchedule logs into the `imported` view."""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.cli import flags
from tilewright.cli.failures import say
from tilewright.kernels.errors import InputError

if TYPE_CHECKING:
    from tilewright.storage.importing.logs import Summary


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", metavar="LOG", type=Path, nargs="+", help="a log, or a MetaSchedule database's folder")
    parser.add_argument("--suite", metavar="FILE", type=Path, help="write the equivalent workloads as a .toml or .csv")
    flags.add_store(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.storage.importing.logs import import_log
    from tilewright.storage.importing.metaschedule import records_file
    from tilewright.storage.importing.suite import suite_writer
    from tilewright.storage.store import Store
    from tilewright.storage.wording import count

    store, write_suite = Store(args.store), args.suite and suite_writer(args.suite)
    status, specs = 0, dict[str, None]()
    for path in dict.fromkeys(map(records_file, args.logs)):
        try:
            summary = import_log(store, path, lambda message: say(f"warning: {message}"))
        except InputError as error:  # the other logs are still worth having
            say(error)
            status = 2
        else:
            print(f"{path}: {_describe(summary)}")
            specs |= dict.fromkeys(filter(None, summary.workloads))
    if write_suite and specs:
        write_suite(specs)
        print(f"wrote {count(len(specs), 'workload')} to {args.suite}; to tune them: tilewright tune {args.suite}")
    elif write_suite:
        say(f"no record names a computation that we have, so {args.suite} was not written")
        return status or 1
    elif specs:
        say(f"these logs name {count(len(specs), 'workload')} that we can tune; --suite FILE writes them as a suite")
    return status


def _describe(summary: "Summary") -> str:
    from tilewright.storage.wording import count

    details = {
        "failed": summary.failures,
        "with no equivalent workload": summary.workloads[None],
    }
    records = count(summary.records, f"{' and '.join(sorted(summary.tuners))} record")
    parts = [f"{records}, {summary.added:,} new", *(f"{n:,} {what}" for what, n in details.items() if n)]
    return ", ".join(parts) + (f"; {count(summary.damaged, 'line')} skipped" if summary.damaged else "")
