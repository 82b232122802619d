"""The operators in ONNX Runtime, fully optimised, with inputs and output bound in place."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import onnx
import onnxruntime

from tilewright.kernels.runtime.arrays import Array, aligned_copy
from tilewright.tasks.bench.peers import Call, InOwnLayout, Problem, is_amx_off, on_first_call
from tilewright.tasks.bench.peers.onnx_graphs import models, variable_inputs


def using_threads(threads: int) -> AbstractContextManager[object]:
    return nullcontext()  # each session has its own


def calls(problem: Problem) -> Iterator[Call]:
    if problem.is_quantized and not is_amx_off():
        return
    for model in models(problem):
        yield on_first_call(partial(_bound, model, variable_inputs(problem), problem.out, problem.threads))
        if problem.out.ndim == 4:
            yield on_first_call(partial(_in_blocked_layout, model, problem))


def _options(threads: int) -> Any:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads, options.inter_op_num_threads = threads, 1
    options.log_severity_level = 4
    return options


def _session(model: Any, threads: int, optimised_to: Path | None = None) -> Any:
    options = _options(threads)
    options.optimized_model_filepath = str(optimised_to or "")
    return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def _bound(model: Any, inputs: Mapping[str, Array], out: Array, threads: int, result: object = None) -> Call:
    session = _session(model, threads)
    binding = session.io_binding()
    for name, array in inputs.items():
        binding.bind_input(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
    binding.bind_output(model.graph.output[0].name, "cpu", 0, out.dtype.type, out.shape, out.ctypes.data)

    def run(kept: object = (inputs, out)) -> object:  # the binding holds only their addresses
        session.run_with_iobinding(binding)
        return out if result is None else result

    return run


def _in_blocked_layout(model: Any, problem: Problem) -> Call:
    """As inside a network, where images keep ORT's blocks of channels: the reorders at both ends are not timed."""
    with TemporaryDirectory() as folder:
        _session(model, 1, path := Path(folder, "optimised.onnx"))
        model = onnx.load(path)
    nodes, given = list(model.graph.node), variable_inputs(problem)
    first = [node for node in nodes if node.op_type == "ReorderInput" and node.input[0] in given]
    last = [node for node in nodes[-1:] if node.op_type == "ReorderOutput"]

    def part(chosen: list[Any], arrays: Mapping[str, Array]) -> tuple[Any, dict[str, Array]]:
        used = {name: array for name, array in arrays.items() if any(name in node.input for node in chosen)}
        kind = onnx.helper.np_dtype_to_tensor_dtype(problem.out.dtype)
        inputs = [onnx.helper.make_tensor_value_info(name, kind, array.shape) for name, array in used.items()]
        outputs = [onnx.helper.make_tensor_value_info(chosen[-1].output[0], kind, None)]
        graph = onnx.helper.make_graph(chosen, "part", inputs, outputs, model.graph.initializer)
        return onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=model.ir_version), used

    def evaluate(chosen: list[Any], arrays: Mapping[str, Array]) -> Array:
        piece, used = part(chosen, arrays)
        return aligned_copy(np.asarray(_session(piece, 1).run(None, used)[0]))

    given |= {node.output[0]: evaluate([node], given) for node in first}
    middle = [node for node in nodes if node not in first + last]
    out = evaluate(middle, given)
    result = InOwnLayout(lambda: evaluate(last, {last[0].input[0]: out})) if last else None
    return _bound(*part(middle, given), out, problem.threads, result)


def whole_model(path: str, inputs: Mapping[str, Array], sizes: Mapping[str, int], threads: int) -> Call:
    """With its dynamic dimensions fixed at `sizes`, which lets it fold the arithmetic on shapes."""
    options = _options(threads)
    for name, size in sizes.items():
        options.add_free_dimension_override_by_name(name, size)
    return partial(onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run, None, dict(inputs))
