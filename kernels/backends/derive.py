"""Derives a schedule from the expression alone. With every decision at its default, that is the default schedule."""

from collections.abc import Sequence

from tilewright.kernels.backends import backend_of
from tilewright.kernels.expr.workload import Workload
from tilewright.kernels.platform.forking import no_fork
from tilewright.kernels.schedule.choice import Chooser, following
from tilewright.kernels.schedule.schedule import Schedule
from tilewright.kernels.space.order import RULES, Rule
from tilewright.kernels.space.site import Derivation
from tilewright.kernels.target import Target


def derive(
    workload: Workload,
    target: Target,
    threads: int,
    chooser: Chooser | None = None,
    *,
    seed: int | None = None,
    rules: Sequence[Rule] | None = None,
    rewrites: bool = False,
) -> Schedule:
    """`chooser` settles the decisions; without one they are drawn from `seed`. `rewrites` permits inexact algebra."""
    with no_fork:
        derivation = Derivation(Schedule(workload, seed, chooser=chooser), target, threads, rewrites)
        backend, rules = backend_of(target), RULES if rules is None else rules
        if backend.rules() is not RULES and any(rule in RULES for rule in rules):  # `RULES` stands for any back end's
            rules = [*(rule for rule in rules if rule not in RULES), *backend.rules()]
        for rule in rules:
            for site in derivation.open_sites():
                rule(site)
        backend.check_limits(derivation.sch, target)
    return derivation.sch


def default_schedule(workload: Workload, target: Target, threads: int) -> Schedule:
    return derive(workload, target, threads, following({}))
