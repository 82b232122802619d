"""The operators in OpenVINO, set for latency in the problem's own precision, on shared arrays."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import openvino

from tilewright.kernels.runtime.arrays import Array, aligned_copy
from tilewright.tasks.bench.peers import Call, Problem, on_first_call
from tilewright.tasks.bench.peers.onnx_graphs import models, variable_inputs

_CHANNELS_LAST, _CHANNELS_FIRST = (0, 2, 3, 1), (0, 3, 1, 2)


def using_threads(threads: int) -> AbstractContextManager[object]:
    return nullcontext()  # each compiled model has its own


def calls(problem: Problem) -> Iterator[Call]:
    if problem.out.dtype != np.float32 and not problem.is_quantized:  # it would compute a float64 in float32
        return
    if problem.operator == "matmul_4bit" and not {1, 2} <= set(problem.constants):
        return
    for model in models(problem):
        for channels_last in (False, True)[: 1 + (problem.out.ndim == 4)]:
            yield on_first_call(partial(_request, model, problem, channels_last))


def compile_model(model: Any, threads: int) -> Any:
    """Left alone, it may choose bfloat16, and it would pin the threads of the whole process."""
    settings = {"INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
    settings["DYNAMIC_QUANTIZATION_GROUP_SIZE"] = 0  # or it would round the activations of 4-bit products unasked
    return openvino.Core().compile_model(model, "CPU", settings | {"INFERENCE_NUM_THREADS": threads})


def _request(source: Any, problem: Problem, channels_last: bool) -> Call:
    model, inputs = openvino.Core().read_model(source.SerializeToString()), variable_inputs(problem)
    out = result = problem.out
    if channels_last:
        layouts = openvino.preprocess.PrePostProcessor(model)
        for port in (layouts.input("input0"), layouts.output()):
            port.tensor().set_layout(openvino.Layout("NHWC"))
            port.model().set_layout(openvino.Layout("NCHW"))
        model, out = layouts.build(), aligned_copy(out.transpose(_CHANNELS_LAST))
        inputs["input0"] = aligned_copy(inputs["input0"].transpose(_CHANNELS_LAST))
        result = out.transpose(_CHANNELS_FIRST)
    request = compile_model(model, problem.threads).create_infer_request()
    for name, array in inputs.items():
        request.set_tensor(name, openvino.Tensor(array, shared_memory=True))
    request.set_output_tensor(openvino.Tensor(out, shared_memory=True))

    def run(kept: object = inputs) -> object:  # the request holds only their addresses
        request.infer(share_outputs=True)
        return result

    return run


def whole_model(path: str, inputs: Mapping[str, Array], sizes: Mapping[str, int], threads: int) -> Call:
    """Compiled for the inputs' shapes alone."""
    model, given = openvino.Core().read_model(path), dict(inputs)
    model.reshape({name: list(array.shape) for name, array in inputs.items()})
    request = compile_model(model, threads).create_infer_request()
    return lambda: request.infer(given, share_inputs=True, share_outputs=True).to_tuple()
