"""Races attention, plain, causal and grouped, against PyTorch's fused kernel and the FMA peak.

The share of the peak counts only the products that the mask lets through. `suite.py --set attention` races plain
attention against all the libraries.
"""

import argparse
import tempfile
from functools import partial

import numpy as np
import torch
from tables import markdown

import tilewright as tw
from tilewright import ops
from tilewright.kernels.platform.timing_lock import timing_alone
from tilewright.kernels.runtime.arrays import aligned_copy, aligned_empty
from tilewright.tasks.bench.ceilings import arithmetic_probe
from tilewright.tasks.bench.race import race

CASES = {  # heads, heads of keys, length, width, and whether it is causal
    "short": (12, 12, 128, 64, False),
    "long": (4, 4, 2048, 64, False),
    "causal": (4, 4, 2048, 64, True),
    "causal, short": (12, 12, 256, 64, True),
    "causal and grouped": (8, 2, 1024, 128, True),
    "very long": (1, 1, 8192, 64, False),
}


def as_workload(heads, groups, length, width, causal):
    q, k, v = (tw.placeholder((count, length, width)) for count in (heads, groups, groups))
    r, t, sharing = tw.reduce_axis(width), tw.reduce_axis(length), heads // groups
    scores = tw.compute((heads, length, length), lambda h, i, j: tw.sum(q[h, i, r] * k[h // sharing, j, r], r))

    def logit(h, i, j):
        scaled = scores[h, i, j] * width**-0.5
        return tw.where(j <= i, scaled, -np.inf) if causal else scaled

    weights = ops.softmax(tw.compute(scores.shape, logit))
    mixed = tw.compute(q.shape, lambda h, i, c: tw.sum(weights[h, i, t] * v[h // sharing, t, c], t))
    return tw.Workload([q, k, v], [mixed], "attention")


def measure(case, args, store):
    heads, groups, length, width, causal = case
    workload, numbers = as_workload(*case), np.random.default_rng(0)
    inputs = [aligned_copy(numbers.standard_normal(x.shape, np.float32)) for x in workload.inputs]
    options = {"threads": args.threads, "store": store, "direct": True, "progress": False}
    kernel = (
        tw.tune(workload, trials=args.trials, **options).kernel if args.trials else tw.build(workload, args.threads)
    )
    ours = partial(kernel, *inputs, out=aligned_empty(inputs[0].shape, "float32"))
    tensors = [torch.from_numpy(array)[None] for array in inputs]
    theirs = partial(
        torch.nn.functional.scaled_dot_product_attention, *tensors, is_causal=causal, enable_gqa=groups < heads
    )
    np.testing.assert_allclose(ours(), theirs()[0], atol=1e-5)
    peak = arithmetic_probe("float32", args.threads)
    with timing_alone():
        times = race({"ours": [ours], "theirs": [theirs], "peak": peak.calls}, args.seconds, args.threads)
    flops = 4 * heads * width * length * ((length + 1) / 2 if causal else length)
    own, other = times["ours"].seconds, times["theirs"].seconds
    return f"{1e3 * own:.3g}", f"{1e3 * other:.3g}", f"{other / own:.2f}×", f"{flops / own / 1e9 / peak.giga_rate:.0%}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--trials", type=int, default=0, help="default: 0, for the default schedule")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=2.0, help="of each race")
    args = parser.parse_args()
    torch.set_num_threads(args.threads)
    print(markdown(["Attention", "Shape", "Tilewright (ms)", "PyTorch (ms)", "Against it", "Of the peak"], []))
    with tempfile.TemporaryDirectory() as store, torch.inference_mode():
        for name in args.only:
            shape = "{}/{} heads of {}×{}".format(*CASES[name])
            print(f"| {' | '.join([name, shape, *measure(CASES[name], args, store)])} |", flush=True)


if __name__ == "__main__":
    main()
