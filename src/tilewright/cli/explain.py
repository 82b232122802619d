"""`tilewright explain`: where a winner's time goes, what bounds it, and what to try."""

import argparse
import json
import textwrap
from typing import TYPE_CHECKING

from tilewright.cli import flags
from tilewright.cli.failures import say

if TYPE_CHECKING:
    from tilewright.storage.explanation import Explanation

_RACE_SECONDS = 1.0


def add_arguments(parser: argparse.ArgumentParser) -> None:
    flags.add_workloads(parser)
    parser.add_argument("--json", action="store_true", help="print every figure as one JSON object")
    flags.add_winner(parser)
    flags.add_sizes(parser)


def run(args: argparse.Namespace) -> int:
    from tilewright.cli.winners import choose, job_of
    from tilewright.kernels.backends.compile import build
    from tilewright.kernels.platform.cores import usable_cores
    from tilewright.kernels.target import host_target
    from tilewright.storage.store import Store
    from tilewright.tasks.bench.compare import compare
    from tilewright.tasks.bench.explain import Subject, explain

    chosen, raced = choose(job_of(args), args), None
    if chosen.champion is None:
        say(f"warning: {chosen.note}")
    if chosen.target.runs_on(host_target()) and chosen.threads <= usable_cores():
        kernel = build(chosen.schedule, chosen.threads, chosen.target)
        raced = kernel, compare(kernel, _RACE_SECONDS, peers=())
        for note in raced[1].notes:
            say(f"warning: {note}")
    explanation = explain(
        Store(args.store),
        Subject(chosen.schedule, chosen.target, chosen.threads, chosen.champion),
        raced,
        _RACE_SECONDS,
    )
    if args.json:
        print(json.dumps(explanation.as_json(), indent=2))
    else:
        _print(chosen.schedule.mod.title, explanation)
    return 0


def _print(title: str, explanation: "Explanation") -> None:
    from tilewright.cli.output import print_table, printable
    from tilewright.storage.wording import count

    print(printable(f"{title} on {explanation.target}, {count(explanation.threads, 'thread')}"))
    advice = [each.text for each in explanation.advice]
    for heading, sentences in (("What bounds it", explanation.findings), ("What to try", advice)):
        if sentences:
            print(f"\n{heading}")
        for sentence in map(printable, sentences):
            print(textwrap.fill(sentence, 100, initial_indent="  - ", subsequent_indent="    ", break_on_hyphens=False))
    for headings, rows in (explanation.stage_table(), explanation.decision_table()):
        if rows:
            print()
            print_table(headings, rows)
