"""From a command's workloads and flags to the schedules that it should use."""

import argparse

from tilewright.cli.failures import say
from tilewright.loading import Chosen, choose_schedule
from tilewright.tasks.suite.entry import Entry
from tilewright.tasks.suite.resolve import resolve_entries


def entries_of(args: argparse.Namespace) -> list[Entry]:
    """A flag overrides what a suite says."""
    given = {name: value for name in ("threads", "target", "cold") if (value := getattr(args, name, None))}
    return resolve_entries(args.workloads, **given)


def choose(entry: Entry, args: argparse.Namespace) -> Chosen:
    chosen = choose_schedule(
        entry.workload, entry.threads, entry.target, args.store, cold=bool(entry.cold), rewrites=bool(args.rewrites)
    )
    if entry.device and not entry.target:
        say(
            f"warning: {entry.workload.name} is tuned on the device {entry.device}, but this is code for "
            f"{chosen.target.name}: give its row a target, or pass --target"
        )
    return chosen
