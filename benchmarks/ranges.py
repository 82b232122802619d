"""A model tuned once for a range of lengths, against the same model with one fixed length, tuned for that alone.

The lengths lie between those that the range is tuned at. The aim is to be within 10% at each, with nothing compiled for
a new length: "first call" is the first at that length, over a later one.
"""

import argparse
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import numpy as np
from networks import FOLDER, NETWORKS, file_of

import tilewright as tw
from tilewright.tasks.bench.race import race


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="minilm", choices=("minilm", "distilgpt2"))
    parser.add_argument("--folder", default=FOLDER, help="where the models' files are kept")
    parser.add_argument("--longest", type=int, default=512)
    parser.add_argument("--lengths", type=int, nargs="+", default=[3, 21, 100, 300])
    parser.add_argument("--time", type=float, default=20, help="seconds of tuning for each length; 0 for none")
    parser.add_argument("--threads", type=int, default=1)
    args = parser.parse_args()
    path, inputs_at = file_of(args.model, args.folder), NETWORKS[args.model].inputs
    warnings.simplefilter("ignore")

    def tuned(store, shapes, seconds, fixed):
        if seconds:
            tw.tune(path, shapes=shapes, time=seconds, threads=args.threads, store=store, direct=True, progress=False)
        return tw.load_model(path, args.threads, store, shapes=shapes if fixed else None)

    batch, length = tw.load_model(path, args.threads).inputs[0].shape
    with tempfile.TemporaryDirectory() as stores:
        ranged = tuned(Path(stores, "range"), {batch: 1, length: range(1, args.longest + 1)}, 3 * args.time, False)
        ranged(**inputs_at(64))
        print("| Length | Range | Alone | Ratio | First call |\n|--:|--:|--:|--:|--:|")
        for size in args.lengths:
            alone, inputs = tuned(Path(stores, str(size)), {batch: 1, length: size}, args.time, True), inputs_at(size)
            began = time.perf_counter()
            result = ranged(**inputs)
            first, expected = time.perf_counter() - began, alone(**inputs)
            assert np.abs(result - expected).max() <= 1e-4 * np.abs(expected).max()
            teams = {"range": [partial(ranged, **inputs)], "alone": [partial(alone, **inputs)]}
            ours, theirs = (each.seconds for each in race(teams, 2, args.threads).values())
            figures = f"{ours * 1e3:.2f} ms | {theirs * 1e3:.2f} ms | {ours / theirs:.2f} | {first / ours:.1f}×"
            print(f"| {size} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
