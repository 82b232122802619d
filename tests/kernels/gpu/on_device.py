"""The tests that need a driver. `benchmarks/gpu.py` runs them on a GPU, and `test_driver.py` on the fake one.

They use no pytest, which a GPU's machine may lack.
"""

import os
import pickle
import re
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

import tilewright as tw
from tests.kernels.gpu.fuzzing import draw_case
from tilewright.kernels.backends.derive import default_schedule
from tilewright.kernels.backends.gpu.runtime.arrays import download, upload
from tilewright.kernels.backends.gpu.runtime.context import DeviceMemory, current, hold
from tilewright.kernels.codegen.compiled import pack, unpack
from tilewright.kernels.platform.cuda import api, call
from tilewright.kernels.reference.reference import Reference
from tilewright.kernels.target import resolve_target
from tilewright.measure import LocalBuilder, LocalRunner, MeasureErrorNo, MeasureInput, MeasureTask

NON_BLOCKING = 1
_held = []


class ForeignArray:
    """An array of some other library, whose contents are still on their way, on its own stream."""

    def __init__(self, array, stream, offset=0, **interface):
        self._array, self._stream = array, stream
        with current():
            self._memory = DeviceMemory(array.nbytes + offset)
            upload(self._memory.address + offset, array, stream)
        described = {"shape": array.shape, "typestr": array.dtype.str, "data": (self._memory.address + offset, False)}
        self.__cuda_array_interface__ = {**described, "version": 3, "stream": stream, **interface}

    def get(self):
        with current():
            return download(
                self.__cuda_array_interface__["data"][0], self._array.shape, self._array.dtype, self._stream
            )


def new_stream():
    _held.append(hold())  # as the library that owns a stream would
    with current():
        return int(call("cuStreamCreate", NON_BLOCKING))


@contextmanager
def refused(error, words):
    try:
        yield
    except error as caught:
        assert words in str(caught), caught
    else:
        raise AssertionError(f"no {error.__name__} about {words!r}")


def numbers(*shape, seed=0):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(np.float32)


def centring(rows=5):
    """Two kernels, with a temporary between them."""
    x = tw.placeholder((rows, 8), name="X")
    k = tw.reduce_axis(rows)
    totals = tw.compute((8,), lambda j: tw.sum(x[k, j], axis=k), name="totals")
    return tw.Workload([x], [tw.compute(x.shape, lambda i, j: x[i, j] - totals[j], name="Y")])


def arrays_in_main_memory_are_copied_both_ways():
    kernel = tw.build(tw.workload("matmul:m=9,n=7,k=5"), target="cuda")
    a, b, wide = numbers(9, 5), numbers(7, 5, seed=1).T, np.zeros((9, 14), np.float32)
    np.testing.assert_array_equal(kernel(a, b), a @ b)
    kernel(a, b, out=wide[:, ::2])
    np.testing.assert_array_equal(wide[:, ::2], a @ b)
    assert not wide[:, 1::2].any()
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(kernel))(a, b), a @ b)


def arrays_on_the_gpu_follow_their_streams():
    kernel, x, first, second = tw.build(centring(), target="cuda"), numbers(5, 8), new_stream(), new_stream()
    for streams, offset in [((first, first), 0), ((first, second), 0), ((first, first), 4)]:
        given, out = ForeignArray(x, streams[0], offset), ForeignArray(0 * x, streams[1], offset)
        assert kernel(given, out=out) is out
        np.testing.assert_array_equal(out.get(), x - x.sum(0))
    kernel(given := ForeignArray(x, first), out=given)
    np.testing.assert_array_equal(given.get(), x - x.sum(0))


def a_first_call_can_be_captured_in_a_graph():
    kernel, x, stream = tw.build(centring(), target="cuda"), numbers(5, 8), new_stream()
    given, out = ForeignArray(x, stream), ForeignArray(0 * x, stream)
    with current():
        call("cuStreamBeginCapture", stream, api().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL)
        kernel(given, out=out)
        with refused(tw.InputError, "a CUDA graph cannot"):
            kernel(x, out=out)
        graph = call("cuGraphInstantiate", call("cuStreamEndCapture", stream), 0)
        assert not out.get().any()
        for _ in range(2):
            call("cuGraphLaunch", graph, stream)
    np.testing.assert_array_equal(out.get(), x - x.sum(0))


def a_forked_child_is_told_to_spawn():
    kernel, x = tw.build(centring(), target="cuda"), numbers(5, 8)
    if not (child := os.fork()):
        try:
            with refused(tw.InputError, "spawn"):
                kernel(x)
            del kernel
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    np.testing.assert_array_equal(kernel(x), x - x.sum(0))


def bad_arguments_are_refused():
    kernel, x, stream = tw.build(centring(), target="cuda"), numbers(5, 8), new_stream()
    good = ForeignArray(x, stream)
    for words, given, out in [
        ("must have dtype float32", ForeignArray(x.astype(float), stream), x),
        ("must have shape", ForeignArray(x[:4], stream), x),
        ("contiguous", ForeignArray(x, stream, strides=(4, 20)), x),
        ("first visible GPU", ForeignArray(x, stream, data=(x.ctypes.data, False)), x),
        ("read-only", good, ForeignArray(x, stream, data=(good.__cuda_array_interface__["data"][0], True))),
        ("pass out=", good, None),
    ]:
        with refused(tw.InputError, words):
            kernel(given, out=out)
    with refused(tw.InputError, "takes 1 inputs"):
        kernel(x, x)


def one_kernel_serves_any_sizes_and_threads():
    kernel, inputs = tw.build(centring(tw.var("n")), target="cuda"), [numbers(rows, 8) for rows in (1, 70, 3, 33)]
    with ThreadPoolExecutor(2) as pool:
        for x, result in zip(inputs, pool.map(kernel, inputs), strict=True):
            np.testing.assert_array_equal(result, x - x.sum(0))


def constants_are_prepared_once_when_bound():
    x, w = tw.placeholder((8,), name="X"), tw.placeholder((8,), name="W")
    squares = tw.compute((8,), lambda i: w[i] * w[i], name="squares")
    workload = tw.Workload([x, w], [tw.compute((8,), lambda i: x[i] + squares[i])], constants=[w])
    kernel, a, b = tw.build(tw.Schedule(workload), target="cuda"), numbers(8), numbers(8, seed=1)
    assert kernel.compiled.prepared
    wanted, bound = a + b * b, kernel.bind(W=b)
    np.testing.assert_array_equal(kernel(a, b), wanted)
    b[:] = 0
    np.testing.assert_array_equal(bound(a), wanted)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(bound))(a), wanted)


def a_gather_out_of_range_raises_and_harms_nothing():
    table, at = tw.placeholder((8,), name="table"), tw.placeholder((3,), "int32", name="at")
    kernel = tw.build(tw.Workload([table, at], [tw.compute((3,), lambda i: table[at[i]])]), target="cuda")
    with refused(IndexError, "out of range"):
        kernel(numbers(8), np.array([0, 8, 1], np.int32))
    np.testing.assert_array_equal(kernel(numbers(8), np.array([0, 7, 1], np.int32)), numbers(8)[[0, 7, 1]])


def a_broken_kernel_costs_one_trial():
    workload = centring()
    task = MeasureTask(workload, resolve_target("cuda"), 1)
    store = r"(st\.global\S*\s+\[%rd\d+)(?:\+\d+)?\]"
    edits = [
        (store, r"\1+1073741824]", MeasureErrorNo.RUNTIME_DEVICE, "the GPU faulted"),
        (store, r"\1+-1024]", MeasureErrorNo.RUNTIME_DEVICE, "outside its buffers"),
        (r"sub\.rn\.f32", "add.rn.f32", MeasureErrorNo.WRONG_ANSWER, "Y["),
        (r"\.entry", ".nonsense", MeasureErrorNo.COMPILE_DEVICE, "cannot be loaded"),
        (r"\tret;", "$L__forever:\n\tbar.sync 0;\n\tbra.uni $L__forever;", MeasureErrorNo.RUN_TIMEOUT, "timeout"),
        (r"\tret;", "\tret;", MeasureErrorNo.NO_ERROR, ""),
    ]
    candidates = [MeasureInput(task, default_schedule(workload, task.target, 1))] * len(edits)
    with LocalBuilder(None, 1) as builder, LocalRunner(60, 2, 2, 0) as runner:
        built = builder.build(candidates, verbose=0)
        for each, (pattern, replacement, error_no, words) in zip(built, edits, strict=True):
            compiled = unpack(Path(each.filename).read_bytes())
            ptx, changes = re.subn(pattern, replacement, compiled.object_code.decode())
            Path(each.filename).write_bytes(pack(replace(compiled, object_code=ptx.encode())))
            runner.timeout = 1 if error_no == MeasureErrorNo.RUN_TIMEOUT else 60
            (result,) = runner.run(candidates[:1], [each], verbose=0)
            assert changes and result.error_no == error_no and words in (result.error_msg or ""), result
    assert len(result.costs) == 2 and result.seconds > 0


def random_programs_match_numpy(count):
    for seed in range(count):
        _, schedule, _ = draw_case(seed)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "on random inputs")
            reference = Reference(schedule.mod, seed=seed)
        mismatch = reference.check(tw.build(schedule, target="cuda")(*reference.inputs))
        assert mismatch is None, f"seed {seed}: {mismatch}"


def pytorch_tensors_stay_on_the_gpu():
    import torch

    kernel, x = tw.build(centring(), target="cuda"), numbers(5, 8)
    for stream in (torch.cuda.default_stream(), torch.cuda.Stream()):
        with torch.cuda.stream(stream):
            result = kernel(torch.from_numpy(x).cuda() + 0)
            assert result.is_cuda
            np.testing.assert_array_equal(result.cpu().numpy(), x - x.sum(0))


CHECKS = (
    arrays_in_main_memory_are_copied_both_ways,
    arrays_on_the_gpu_follow_their_streams,
    a_first_call_can_be_captured_in_a_graph,
    a_forked_child_is_told_to_spawn,
    bad_arguments_are_refused,
    one_kernel_serves_any_sizes_and_threads,
    constants_are_prepared_once_when_bound,
    a_gather_out_of_range_raises_and_harms_nothing,
    a_broken_kernel_costs_one_trial,
)
