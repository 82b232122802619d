"""`tilewright serve`."""

import argparse
import os

from tilewright.cli.flags import at_least


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("suite", metavar="SUITE.toml", help="the schedule, budgets, store and workloads")
    parser.add_argument(
        "--port",
        metavar="N",
        type=at_least(0),
        default=4200,
        help="for the server that is started on loopback unless PREFECT_API_URL names one; 0: any; default: 4200",
    )


def run(args: argparse.Namespace) -> int:
    from tilewright.flows.connection import set_console_level
    from tilewright.flows.request import Request
    from tilewright.storage.store import Store
    from tilewright.tasks.suite.suite import read_suite

    suite = read_suite(args.suite)
    if suite.jobs:
        Request.of([args.suite], {"usage": False}).check()
    Store(suite.settings.store).directory.require_writable()
    os.environ.setdefault("PREFECT_RUNNER_POLL_FREQUENCY", "5")
    set_console_level("INFO")
    from tilewright.flows.serve import serve

    serve(suite, args.port, _announce)
    return 0


def _announce(facts: dict[str, str]) -> None:
    print("\n".join(f"{label:<10}{text}" for label, text in facts.items()), flush=True)
