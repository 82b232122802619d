"""The runtime, the timing worker and tuning, through the real `cuda-bindings` and a fake driver."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright.cli import main
from tilewright.kernels.errors import InputError
from tilewright.kernels.target import gpu_target, host_target, resolve_target

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def python(program, tmp_path_factory):
    """Runs Python where the driver is the fake one. A process loads only one, so this one must not."""
    pytest.importorskip("cuda.bindings")
    folder = tmp_path_factory.mktemp("driver")
    source = Path(__file__).with_name("libcuda.c")
    subprocess.run([program("cc", "gcc"), "-shared", "-fPIC", source, "-o", folder / "libcuda.so.1"], check=True)

    def run(*arguments, status=0, **variables):
        found = {"LD_LIBRARY_PATH": str(folder), "PYTHONPATH": f"{ROOT}/src:{ROOT}", "CUDA_VISIBLE_DEVICES": "0"}
        environment = os.environ | found | variables
        done = subprocess.run([sys.executable, *map(str, arguments)], env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run


def test_the_device_tests_pass_with_few_packages(python, tmp_path):
    absent = ("cloudpickle", "duckdb", "filelock", "lightgbm", "optuna", "platformdirs", "prefect", "pytest", "rich")
    absent += ("pyarrow", "pydantic", "threadpoolctl", "torch")
    for package in absent:
        (tmp_path / f"{package}.py").write_text(f"raise ImportError('no {package} here')")

    output = python(
        ROOT / "benchmarks/gpu.py", "--programs", 2, "--trials", 2, "row_sum:rows=2,cols=8", PYTHONPATH=str(tmp_path)
    )

    assert output.count("passed") == 10 and "Emulated GPU, 4 multiprocessors, cuda:sm_90" in output


TUNING = """
import sys, warnings
import numpy as np
import tilewright as tw
from tilewright.tasks.measure.remote import roster
from tilewright.tasks.tuning.plan import plan
from tilewright.tasks.tuning.parts import Parts
from tilewright.tasks.tuning.job import Job
from tilewright.tasks.tuning.settings import TuneSettings

warnings.simplefilter("error", tw.UntunedWarning)
workload, x = tw.workload("row_sum:rows=3,cols=40"), np.ones((3, 40), np.float32)
tw.build(workload, target="cuda")(x)  # on a GPU that takes one process at a time, the worker must still get its turn
result = tw.tune(workload, trials=3, target="cuda", strategy="descent", store=sys.argv[1])
assert (result.kernel(x) == 40).all() and (tw.load(workload, target="cuda", store=sys.argv[1])(x) == 40).all()
assert "threadIdx" in str(result.schedule), "the space must be that of the GPU"
print(tw.Store(sys.argv[1]).sql("SELECT target, machine, threads, error_no FROM trials").to_pylist())

worker = {"last_seen": 1, "status": "running", "resources": {"device:a": 1}, roster.ENTRY: roster.description()}
(remote,) = roster.read_roster({"address": worker}, "a", 0, builds=False).usable.values()
assert plan(Job(workload), Parts(TuneSettings(target="cuda"), 1), remote).target == result.target
assert plan(Job(workload), Parts(TuneSettings(), 1), remote).device is remote
"""


def test_a_winner_is_stored_under_its_gpu_and_loaded(python, tmp_path):
    output = python("-c", TUNING, tmp_path / "store", FAKE_EXCLUSIVE_LOCK=str(tmp_path / "context"))

    assert output.count("'target': 'cuda:sm_90+") == output.count("'machine': 'emulated-gpu-4c-") == 3
    assert output.count("'threads': 1, 'error_no': 0") == 3


LIBRARIES = """
import sys, types
import numpy as np
import tilewright as tw
from tests.kernels.gpu.on_device import ForeignArray, centring, new_stream, numbers, refused

kernel, x, own = tw.build(centring(), target="cuda"), numbers(5, 8), new_stream()

class Tensor(ForeignArray):
    device = "cuda:0"
    def __init__(self, array):
        super().__init__(array, own)
        del self.__cuda_array_interface__["stream"]
    def new_empty(self, shape, dtype):
        return Tensor(np.zeros(shape, dtype))

class Cupy(ForeignArray):
    pass

streams = types.SimpleNamespace(current_stream=lambda device: types.SimpleNamespace(cuda_stream=own))
autograd = types.SimpleNamespace(graph=types.SimpleNamespace(increment_version=lambda tensor: None))
sys.modules["torch"] = types.SimpleNamespace(Tensor=Tensor, float32="float32", cuda=streams, autograd=autograd)
sys.modules["cupy"] = types.SimpleNamespace(ndarray=Cupy, empty=lambda shape, dtype: Cupy(np.zeros(shape, dtype), own))
fake = sys.modules["tests.kernels.gpu.fake_driver"]
for given in (Tensor(x), Cupy(x, own)):
    result = kernel(given)
    assert type(result) is type(given) and fake.queues[own], "the call must not wait"
    assert (result.get() == x - x.sum(0)).all()
    del result
with refused(tw.InputError, "first visible GPU"):
    kernel(Cupy(x, own, data=(fake.ON_ANOTHER_GPU, False)))
del kernel, given
assert not fake.memory.regions and "module" not in dict(fake.objects.values())
"""


def test_arrays_of_other_libraries_are_checked_and_made_and_nothing_leaks(python):
    python("-c", LIBRARIES)


def test_the_doctor_times_a_kernel_on_a_driver_older_than_the_bindings(python, tmp_path):
    script = """
from tilewright.cli import doctor, main
doctor.TEST_KERNEL = "matmul:m=4,n=4,k=4"
raise SystemExit(main(["doctor"]))
"""
    output = python("-c", script, FAKE_CUDA_VERSION="12020", TILEWRIGHT_STORE=str(tmp_path))

    assert "on cuda:sm_90: " in output and output.count("correct") == 2


def test_with_no_gpu_one_line_says_so(python):
    output = python(
        "-m",
        "tilewright",
        "tune",
        "softmax:rows=4,cols=4",
        "--target=cuda",
        "--direct",
        status=2,
        CUDA_VISIBLE_DEVICES="",
    )

    assert output.count("\n") == 1 and "offers no GPU" in output


def test_code_runs_on_its_own_architecture_and_later_ones():
    ampere, hopper = resolve_target("cuda:sm_80"), resolve_target("CUDA:sm_90")

    assert ampere.runs_on(hopper) and not hopper.runs_on(ampere) and not ampere.runs_on(host_target())
    assert gpu_target(103).name == "cuda:sm_100"
    with pytest.raises(InputError, match="cuda:sm_75"):
        resolve_target("cuda:sm_35")


def test_ptx_is_shown_but_not_exported(capsys, tmp_path):
    assert main(["show", "softmax:rows=4,cols=8", "--as", "ptx"]) == 0
    assert ".visible .entry tw_kernel_0" in capsys.readouterr().out
    assert main(["export", "softmax:rows=4,cols=8", "--target", "cuda:sm_90", "-o", str(tmp_path / "out")]) == 2
    assert "CPUs only" in capsys.readouterr().err and not (tmp_path / "out").exists()
