"""Each supported operator against the node test cases that ship in the `onnx` package."""

import importlib
import pkgutil
import re
import warnings
from functools import cache
from pathlib import Path

import numpy as np
import onnx.backend.test.case.node as node_cases
import pytest
from onnx import TensorProto, numpy_helper

from tests.kernels.onnx.graphs import compiled
from tilewright.kernels.onnx.importer import OF_SHAPES
from tilewright.kernels.onnx.network import network_of
from tilewright.kernels.onnx.operators import CONVERTERS

OPERATORS = sorted([*CONVERTERS, *OF_SHAPES])
TYPES = {"bool", "float32", "float64", "int8", "uint8", "int32", "int64"}

# Their inputs after the first are settings, which a model holds as constants and the cases pass as inputs.
WITH_SETTINGS = r"BatchNorm|Dropout|Expand|Pad|Reduce|Reshape|Slice|Split|Squeeze|Unsqueeze"

# Besides other types and empty tensors, only these may be refused.
REFUSED = r"training|dropout.*mask|maxpool_with_argmax|pow_types_int"

# This case counts a window's overhang as padding. ONNX Runtime does not, and `test_networks` holds us to it.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"


@cache
def all_cases():
    """Importing a module makes its cases, so only those that we need are imported."""
    wanted = {name.lower() for name in OPERATORS} | {"batchnorm", "greaterequal", "lessequal"}
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    return [case for case in node_cases._NodeTestCases if "_expanded" not in case.name and case.name != DISPUTED]


def as_array(data):
    return numpy_helper.to_array(data) if isinstance(data, TensorProto) else data


@pytest.mark.parametrize("operator", OPERATORS)
def test_an_operator_passes_its_cases(operator):
    passed = 0
    for case in all_cases():
        graph = case.model.graph
        inputs, expected = ([as_array(each) for each in arrays] for arrays in case.data_sets[0])
        if graph.node[0].op_type != operator or not all(each.type.HasField("tensor_type") for each in graph.input):
            continue
        first = 1 if re.match(WITH_SETTINGS, operator) else len(inputs)
        for declared, array in zip(graph.input[first:], inputs[first:], strict=True):
            graph.initializer.append(numpy_helper.from_array(np.asarray(array), declared.name))

        network = network_of(case.model, {})

        if network.gaps:
            odd = any(x.dtype.name not in TYPES or x.size == 0 for x in (*inputs, *expected))
            assert odd or re.search(REFUSED, case.name), f"{case.name}: {network.gaps}"
            continue
        outputs = compiled(network)(*inputs[:first])
        for output, wanted in zip(outputs if len(expected) > 1 else [outputs], expected, strict=True):
            np.testing.assert_allclose(output, wanted, case.rtol, max(case.atol, 1e-6), err_msg=case.name, strict=True)
        passed += 1
    assert passed


def test_the_manual_lists_exactly_the_supported_operators():
    manual = (Path(__file__).parents[3] / "docs" / "models.md").read_text()
    table = manual.split("## Supported operators")[1].split("Not supported")[0]
    assert sorted(re.findall(r"`([A-Z]\w+)`", table)) == OPERATORS
