"""How soon, and in how much memory, does a new process have a model's first answer? And is its export as fast in C?

The model is loaded with its dynamic dimensions, as it is served, and ONNX Runtime with its default settings.
"""

import argparse
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
import warnings
from pathlib import Path

import networks
import numpy as np
from tables import markdown

import tilewright as tw
from tilewright.kernels.platform.cores import usable_cores
from tilewright.kernels.platform.machine import machine_class
from tilewright.kernels.runtime.ports import dimension_sizes

# Each prints its peak memory, in MB, as soon as it has the answer.
FIRST_ANSWER = """
import pickle, re, sys
path, threads, store, inputs = pickle.load(open("call.pickle", "rb"))
{}
print(int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1]) / 1e3, flush=True)
"""
MODEL = "import tilewright as tw\ntw.load_model(path, threads, store)(**inputs)"
EXPORT = "import tilewright as tw\ntw.load_library('.').net(**inputs)"
ORT = """import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
onnxruntime.InferenceSession(path, options).run(None, inputs)"""

# For each number on stdin, makes that many calls and prints the seconds of one.
PROGRAM = r"""
#include <stdio.h>
#include <stdlib.h>
#include <time.h>
#include "net.h"

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

int main(void) {
    size_t bytes[] = {BYTES}, count = sizeof bytes / sizeof *bytes;
    void *a[sizeof bytes / sizeof *bytes];
    FILE *inputs = fopen("inputs", "rb"), *outputs = fopen("outputs", "wb");
    for (size_t i = 0; i < count; i++) {
        a[i] = aligned_alloc(64, bytes[i] + 64 - bytes[i] % 64);
        if (i < INPUTS && fread(a[i], 1, bytes[i], inputs) != bytes[i]) return 1;
    }
    net_model *model;
    if (net_load(&model, "net.weights")) return 1;
    for (int calls; scanf("%d", &calls) == 1; fflush(stdout)) {
        double start = now();
        for (int call = 0; call < calls; call++)
            if (net_run(model, ARRAYS)) return 1;
        printf("%g\n", (now() - start) / calls);
    }
    for (size_t i = INPUTS; i < count; i++) fwrite(a[i], 1, bytes[i], outputs);
    return fclose(outputs);
}
"""


def first_answer(script, folder, cache):
    """Seconds from the start of the process, and megabytes."""
    command = [sys.executable, "-P", "-W", "ignore", "-c", FIRST_ANSWER.format(script)]
    environment = os.environ | {"TILEWRIGHT_CACHE": cache, "ORT_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": ""}
    began = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, env=environment, stdout=subprocess.PIPE) as process:
        megabytes = float(process.stdout.readline())
        return time.perf_counter() - began, megabytes


def c_against_python(model, inputs, folder, rounds):
    outputs = model(**inputs) if len(model.outputs) > 1 else [model(**inputs)]
    arrays = [*inputs.values(), *outputs]
    (folder / "inputs").write_bytes(b"".join(array.tobytes() for array in inputs.values()))
    (folder / "main.c").write_text(PROGRAM)
    macros = [f"-DINPUTS={len(inputs)}", f"-DBYTES={','.join(str(array.nbytes) for array in arrays)}"]
    sizes = dimension_sizes(model.inputs, [array.shape for array in inputs.values()]).values()
    macros.append("-DARRAYS=" + ",".join([*(f"a[{position}]" for position in range(len(arrays))), *map(str, sizes)]))
    subprocess.run(["cc", "-O2", *macros, "main.c", "net.o", "-lm", "-lpthread"], cwd=folder, check=True)
    timer, pipe = timeit.Timer(lambda: model(**inputs)), subprocess.PIPE
    calls = max(1, round(0.05 / timer.timeit(1)))
    with subprocess.Popen(["./a.out"], cwd=folder, stdin=pipe, stdout=pipe, text=True) as program:

        def in_c(calls):
            print(calls, file=program.stdin, flush=True)
            return float(program.stdout.readline())

        # In turns, and each after a call that warms its caches and threads.
        timers = (lambda calls: timer.timeit(calls) / calls, in_c)
        samples = [[(each(1), each(calls))[1] for each in timers] for _ in range(rounds)]
    first = np.frombuffer((folder / "outputs").read_bytes(), outputs[0].dtype, outputs[0].size)
    np.testing.assert_allclose(first, outputs[0].ravel(), atol=1e-4 * np.abs(outputs[0]).max())
    return statistics.median(theirs / ours for ours, theirs in samples)


def measure(name, args, folder):
    path, store = (
        str(networks.file_of(name, args.folder).absolute()),
        str(Path(args.store or folder / "store").absolute()),
    )
    cache, inputs = str(folder / "cache"), networks.NETWORKS[name].inputs()
    (folder / "call.pickle").write_bytes(pickle.dumps((path, args.threads, store, inputs)))
    starts = [first_answer(MODEL, folder, cache)]
    export = f"-P -m tilewright export --whole --untuned --name net -o . --threads {args.threads} --store".split()
    subprocess.run([sys.executable, *export, store, path], cwd=folder, check=True, capture_output=True)
    runs = [[first_answer(script, folder, cache) for script in (MODEL, EXPORT, ORT)] for _ in range(args.repeat)]
    starts += [min(each) for each in zip(*runs, strict=True)]
    os.environ["TILEWRIGHT_CACHE"] = cache
    with warnings.catch_warnings(action="ignore", category=tw.UntunedWarning):
        ratio = c_against_python(tw.load_model(path, args.threads, store), inputs, folder, 5 * args.repeat)
    return [name, *(f"{seconds:.2f} s, {megabytes:.0f} MB" for seconds, megabytes in starts), f"{ratio - 1:+.1%}"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    networks.add_arguments(parser, default=("resnet50", "minilm"))
    parser.add_argument("--threads", type=int, default=usable_cores())
    parser.add_argument("--store", help="with winners; by default the kernels are untuned")
    parser.add_argument("--repeat", type=int, default=3)
    args = parser.parse_args()
    headings = ["model", "cold cache", "warm cache", "its export", "ONNX Runtime", "C's time against Python's"]
    print(f"{machine_class().cpu}, {args.threads} threads\n\n{markdown(headings, [])}")
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            print(markdown(headings, [measure(name, args, Path(folder))]).splitlines()[-1], flush=True)


if __name__ == "__main__":
    main()
