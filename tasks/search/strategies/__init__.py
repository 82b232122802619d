"""The search strategies. Each is imported only when a run asks for it by name."""

from pkgutil import resolve_name
from typing import Any

# By the name that `--strategy` takes: the class, and its arguments.
STRATEGIES = {
    "auto": ("auto:AutoSearch",),
    "evolutionary": ("evolution:QuickEvolution",),
    "replay-trace": ("simple:ReplayTrace",),
    "replay-func": ("simple:ReplayFunc",),
    "descent": ("local:CoordinateDescent",),
    "grid": ("simple:GridSearch",),
    **{sampler: ("samplers:OptunaSearch", sampler) for sampler in ("tpe", "cmaes", "nsga2", "qmc")},
}


def named_strategy(name: str) -> Any:
    kind, *arguments = STRATEGIES[name]
    return resolve_name(f"{__name__}.{kind}")(*arguments)
