"""Each field of `TuneSettings` in words, for the flags of `tilewright tune` and the form in Prefect's UI."""

from typing import NamedTuple

from tilewright.tasks.tuning.settings import ALLOCATIONS, DEFAULT_TRIALS, STRATEGIES


class Option(NamedTuple):
    metavar: str | None  # None for a switch
    help: str


OPTION_GROUPS = {
    "budget": {
        "trials": Option("N", f"trials for each workload; {DEFAULT_TRIALS} if there is no other limit"),
        "time": Option("DURATION", "limit for the whole run, such as 90s, 10m or 1h30m"),
        "total_trials": Option("N", "trials for all workloads together"),
        "early_stopping": Option("N", "leave a workload after this many trials without a gain"),
        "allocation": Option("NAME", f"how workloads share a budget: {' or '.join(ALLOCATIONS)}"),
    },
    "kernel": {
        "threads": Option("N", "threads that the kernel uses; default: the cores available"),
        "target": Option("T", "native (the default), a CPU such as znver3, cuda or cuda:sm_90"),
        "cold": Option(None, "tune for inputs that are not in the cache"),
        "rewrites": Option(None, "try algebra that rounds differently, such as Winograd's convolution"),
    },
    "results": {
        "store": Option("DIR", "default: $TILEWRIGHT_STORE, else your data directory"),
        "run": Option("NAME", "names the run; the same name again resumes it"),
    },
    "search": {
        "strategy": Option("NAME", f"{', '.join(STRATEGIES)}, or file.py:name"),
        "space": Option("FILE.py:NAME", "a schedule function or knob template, in place of the automatic space"),
        "cost_model": Option("FILE.py:NAME", "your own cost model"),
        "transfer": Option(None, "learn from other workloads' records"),
        "seed": Option("N", "seeds the search"),
    },
    "measurement": {
        "device": Option("KEY", "time on the Dask workers of this key"),
        "build_device": Option("KEY", "build on the Dask workers of this key"),
        "scheduler": Option("ADDRESS", "the Dask scheduler; default: $TILEWRIGHT_SCHEDULER"),
        "insecure": Option(None, "allow a scheduler on another machine without TLS"),
        "priority": Option("N", "among runs that wait for a device, the highest goes first"),
        "build_timeout": Option("DURATION", "limit for building one candidate; default: scales with the workload"),
        "run_timeout": Option("DURATION", "limit for timing one candidate; default: scales with the workload"),
    },
}
OPTIONS = {name: option for group in OPTION_GROUPS.values() for name, option in group.items()}
