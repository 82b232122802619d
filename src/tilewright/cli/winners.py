"""From a command's workloads and flags to the schedules that it should use."""

import argparse

from tilewright.cli.failures import say
from tilewright.loading import Chosen, choose_schedule
from tilewright.tasks.suite.resolve import resolve_jobs
from tilewright.tasks.tuning.job import Job


def jobs_of(args: argparse.Namespace) -> list[Job]:
    """A flag overrides what a suite says."""
    given = {name: value for name in ("threads", "target", "cold") if (value := getattr(args, name, None))}
    return resolve_jobs(args.workloads, **given)


def choose(job: Job, args: argparse.Namespace) -> Chosen:
    chosen = choose_schedule(
        job.workload, job.threads, job.target, args.store, cold=bool(job.cold), rewrites=bool(args.rewrites)
    )
    if job.device and not job.target:
        say(
            f"warning: {job.workload.name} is tuned on the device {job.device}, but this is code for "
            f"{chosen.target.name}: give its row a target, or pass --target"
        )
    return chosen
