"""Do memory, open files, temporary files and processes stay level through a long tuning run?

python benchmarks/endurance.py [--quick]
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

import tilewright as tw
from tilewright.kernels.platform.machine import machine_class

WORKLOAD = "softmax:rows=16,cols=64"  # quick to compile and to run, with thousands of distinct programs
PARTS = 5


def footprint(tuner, temporary):
    workers = tuner.children(recursive=True)
    return (
        time.time(),
        tuner.memory_info().rss >> 20,
        sum(worker.memory_info().rss for worker in workers) >> 20,
        sum(process.num_fds() for process in (tuner, *workers)),
        len(os.listdir(temporary)),
        1 + len(workers),
    ), workers


def watch(trials, store, temporary):
    """Tunes in another process, and returns its footprints and every worker that it had."""
    options = ["--trials", str(trials), "--threads", "1", "--strategy", "replay-trace", "--direct", "--store", store]
    command = [Path(sys.executable).with_name("tilewright"), "tune", WORKLOAD, *options]
    footprints, everyone = [], set()
    with tempfile.TemporaryFile() as log:
        tuner = psutil.Popen(command, env=os.environ | {"TMPDIR": str(temporary)}, stdout=log, stderr=subprocess.STDOUT)
        while tuner.poll() is None:
            with contextlib.suppress(psutil.Error):  # a process ended meanwhile
                sizes, workers = footprint(tuner, temporary)
                footprints.append(sizes)
                everyone.update(workers)
            time.sleep(0.25)
        if tuner.returncode:
            log.seek(0)
            sys.exit(log.read().decode())
    return np.array(footprints), everyone


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a smoke run")
    trials = 60 if parser.parse_args().quick else 5000
    with tempfile.TemporaryDirectory() as store, tempfile.TemporaryDirectory() as temporary:
        footprints, workers = watch(trials, store, temporary)
        rows = tw.Store(store).rows("SELECT epoch(measured_at) AS time, error_no FROM trials ORDER BY trial")
        left = f"{sum(worker.is_running() for worker in workers)} processes and {len(os.listdir(temporary))} files"
    print(f"{WORKLOAD} on {machine_class().key}; the peak in each part of the run\n")
    print("| Trials | Per second | Tuner MiB | Workers MiB | Open files | Temporary files | Processes |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for part in np.array_split(np.arange(len(rows)), PARTS):
        begin, end = rows[max(part[0] - 1, 0)]["time"], rows[part[-1]]["time"]
        peaks = footprints[(begin - 0.25 <= footprints[:, 0]) & (footprints[:, 0] <= end + 0.25)].max(axis=0)
        cells = f"{part[0] + 1} to {part[-1] + 1}", f"{len(part) / (end - begin):.0f}", *map(int, peaks[1:])
        print("| " + " | ".join(map(str, cells)) + " |")
    failed = sum(row["error_no"] != 0 for row in rows)
    print(f"\n{len(rows)} trials, {failed} failed, {len(workers)} workers in all. Left behind: {left}.")


if __name__ == "__main__":
    main()
