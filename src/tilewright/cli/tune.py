"""`tilewright tune`."""

import argparse
import json
import shlex
import signal
from functools import cache
from typing import TYPE_CHECKING, cast

from tilewright.cli.failures import say
from tilewright.cli.flags import add_workloads, at_least
from tilewright.tasks.tuning.settings import TuneSettings

if TYPE_CHECKING:
    from tilewright.tasks.tuning.result import RunResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s WORKLOAD... [options]"
    add_workloads(parser, "*")
    parser.add_argument("--direct", action="store_true", help="run the same stages without Prefect, and start sooner")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    group_called = cache(parser.add_argument_group)
    for name, field in TuneSettings.model_fields.items():
        layout = cast(dict[str, str], field.json_schema_extra)
        group, metavar = group_called(layout["group"]), layout["metavar"]
        flag, text = name.replace("_", "-"), field.description
        if metavar is not None:
            group.add_argument(f"--{flag}", metavar=metavar, type=at_least(0) if metavar == "N" else str, help=text)
        elif name == "rewrites":  # a suite may turn it on
            group.add_argument(f"--{flag}", action=argparse.BooleanOptionalAction, help=text)
        elif field.default:
            group.add_argument(f"--no-{flag}", dest=name, action="store_const", const=False, help=f"do not {text}")
        else:
            group.add_argument(f"--{flag}", action="store_const", const=True, help=text)


def run(args: argparse.Namespace) -> int:
    from tilewright.flows.launch import launch
    from tilewright.flows.progress import open_display
    from tilewright.flows.request import Request

    request = Request.of(args.workloads, {name: getattr(args, name) for name in TuneSettings.model_fields})
    display = open_display(True)
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)  # end as tidily as after Ctrl-C
    try:
        with display:
            result = launch(request, display, direct=args.direct)
    finally:
        signal.signal(signal.SIGTERM, handler)
        if display.result is not None:
            _summarise(display.result, args.json)
    return 0 if result.status == "completed" else 1


def _summarise(result: "RunResult", as_json: bool) -> None:
    print(json.dumps(result.as_json(), indent=2) if as_json else result, flush=True)
    for each in result.results:
        if each.error:
            say(each.error)
    if result.status != "completed":
        say(f"to resume, repeat the command with --run {shlex.quote(result.run)}")
