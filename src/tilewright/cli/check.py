"""`tilewright check`."""

import argparse
import json
from collections import Counter

from tilewright.cli.failures import say
from tilewright.cli.flags import add_scheduler, add_store, add_threads


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", metavar="SUITE", help="a .toml or .csv suite, or any other WORKLOAD")
    parser.add_argument(
        "--tolerance", metavar="SHARE", type=_share, help="the slowdown to let pass; default: the suite's, else 10%%"
    )
    parser.add_argument("--strict", action="store_true", help="fail also where the machine is too noisy to tell")
    parser.add_argument("--json", action="store_true", help="print the verdicts as JSON")
    add_threads(parser)
    add_store(parser)
    add_scheduler(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.cli.output import print_table
    from tilewright.flows.request import Request
    from tilewright.storage.store import Store
    from tilewright.tasks.measure.health import MeasurementError
    from tilewright.tasks.nightly.checkup import check_winners
    from tilewright.tasks.suite.schema import DEFAULT_TOLERANCE
    from tilewright.tasks.suite.suite import read_settings
    from tilewright.tasks.suite.words import is_suite

    request = Request.of([args.suite], {name: getattr(args, name) for name in ("store", "threads", "scheduler")})
    tolerance = args.tolerance or (read_settings(args.suite).tolerance if is_suite(args.suite) else DEFAULT_TOLERANCE)
    try:
        checkups = check_winners(request.jobs, request.settings, tolerance)
    except MeasurementError as error:
        say(error)
        return 1
    if args.json:
        print(json.dumps([checkup.as_json() for checkup in checkups], indent=2))
    else:
        rows = [checkup.summary() for checkup in checkups]
        print_table(list(rows[0]), (list(row.values()) for row in rows))
    verdicts = Counter(checkup.verdict for checkup in checkups)
    failed = verdicts.keys() - ({"ok"} if args.strict else {"ok", "cannot tell"})
    outcome = "failed" if failed else "cannot tell on this noisy machine" if "cannot tell" in verdicts else "passed"
    say(f"{outcome}: {', '.join(f'{number} {verdict}' for verdict, number in verdicts.items())}")
    if "missing" in verdicts:
        say(f"`tilewright tune {args.suite}` puts the missing winners into {Store(request.settings.store).path}")
    return 1 if failed else 0


def _share(text: str) -> float:
    try:
        share = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        share = 0.0
    if not 0 < share < (100 if text.endswith("%") else 1):
        raise argparse.ArgumentTypeError(f"expected a share such as 10% or 0.1, got {text!r}")
    return share
