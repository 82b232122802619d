"""What recording costs, and what a real model gains from a run that tunes only what was recorded.

The exit status is 1 if recording adds 50 ns to a kernel's call or 2% to the model's, or refreshing spoils its output.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import timeit
import warnings
from functools import partial
from pathlib import Path

import networks
import numpy as np
from models import TOLERANCE

import tilewright as tw
from tilewright.storage.changes import changes


def cost(call, calls: int, rounds: int) -> tuple[float, float]:
    """The time of a call, and what recording adds to it, from the best of laps in turns."""
    timer, plain, recorded = timeit.Timer(call), [], []
    for _ in range(rounds):
        plain += timer.repeat(5, calls)
        with tw.record():
            recorded += timer.repeat(5, calls)
    return min(plain) / calls, (min(recorded) - min(plain)) / calls


def kernel_costs(store: Path) -> list[float]:
    added = []
    for name, extent in (("fixed", 16), ("symbolic", tw.var("n"))):
        x = tw.placeholder((extent,), name="x")
        kernel = tw.load(tw.Workload([x], [tw.compute((extent,), lambda i, x=x: x[i] + 1)]), 1, store)
        plain, extra = cost(partial(kernel, np.ones(16, "float32"), out=np.ones(16, "float32")), 2000, 60)
        print(f"| 16 additions, {name} size | {plain * 1e9:.0f} ns | {extra * 1e9:+.0f} ns |", flush=True)
        added.append(extra)
    return added


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="resnet50", choices=networks.NETWORKS)
    parser.add_argument("--folder", default=networks.FOLDER, help="where its file is kept (default: build/models)")
    parser.add_argument("--time", default="10m", help="of tuning (default: 10m; 45s for a quick look; 0 for none)")
    args = parser.parse_args()
    warnings.simplefilter("ignore", tw.UntunedWarning)
    with tempfile.TemporaryDirectory() as scratch:
        store = Path(scratch, "store")
        print("| Call | Time | Recording adds |\n|---|---|---|")
        failures = ["a kernel's call"] * (max(kernel_costs(Path(scratch, "kernels"))) >= 50e-9)
        path, inputs = networks.file_of(args.model, args.folder), networks.NETWORKS[args.model].inputs()
        shapes = {name: array.shape for name, array in inputs.items()}
        model, untuned = (tw.load_model(path, 1, each, shapes=shapes) for each in (store, Path(scratch, "empty")))
        plain, extra = cost(partial(model, **inputs), 1, 25)
        print(f"| {args.model} | {plain * 1e3:.2f} ms | {extra / plain:+.2%} |", flush=True)
        failures += ["the model's call"] * (extra >= 0.02 * plain)
        if args.time != "0":
            tune = ["tune", "--usage", "--time", args.time, "--direct", "--run", "night", "--store", store]
            subprocess.run([sys.executable, "-m", "tilewright", *tune], check=True, stdout=sys.stderr)
            changed = tw.refresh()
            with tw.record():
                laps = [
                    [timeit.timeit(partial(each, **inputs), number=1) for each in (untuned, model)] for _ in range(60)
                ]
            before, after = map(statistics.median, zip(*laps, strict=True))
            print(f"\nAfter {args.time}, {changed} kernels changed: {before * 1e3:.2f} ms → {after * 1e3:.2f} ms")
            print(*changes(tw.Store(store), "night").savings, sep="\n")
            old, new = untuned(**inputs), model(**inputs)
            failures += ["the output"] * bool(np.abs(new - old).max() > TOLERANCE * np.abs(old).max())
    if failures:
        raise SystemExit(f"beyond its limit: {', '.join(failures)}")


if __name__ == "__main__":
    main()
