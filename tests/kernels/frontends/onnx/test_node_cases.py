"""Each operator against node cases of the `onnx` package. `conformance.py` runs all of them, which takes minutes."""

import importlib
import pkgutil
import re
import warnings
from collections import defaultdict
from functools import cache
from pathlib import Path

import numpy as np
import onnx.backend.test.case.node as node_cases
import pytest
from onnx import helper

import tilewright as tw
from tests.kernels.frontends.onnx.conformance import check
from tilewright import onnx_backend
from tilewright.kernels.frontends.onnx.operators import CONVERTERS

OPERATORS = sorted(name for name in CONVERTERS if "." not in name)
BY_DEFINITION = ["Attention", "Mish"]
# Their cases have sequences at the edge of the model, or they have none. `test_networks` has them.
WITHOUT_CASES = re.compile("Sequence(?<!ReverseSequence)|GlobalLpPool|Simplified")
MODULES = {"batchnorm", "greaterequal", "lessequal", "instancenorm", "rangeop"}


@cache
def cases_by_operator():
    """Importing a module makes its cases, so only those that we need are imported."""
    wanted = {name.lower() for name in (*OPERATORS, *BY_DEFINITION)} | MODULES
    with warnings.catch_warnings(action="ignore"):
        for module in pkgutil.iter_modules(node_cases.__path__):
            if module.name.replace("_", "") in wanted:
                importlib.import_module(f"{node_cases.__name__}.{module.name}")
    cases = defaultdict(list)
    for case in node_cases._NodeTestCases:
        if "_expanded" not in case.name:
            cases[case.model.graph.node[0].op_type].append(case)
    return cases


@pytest.mark.parametrize("operator", [name for name in (*OPERATORS, *BY_DEFINITION) if not WITHOUT_CASES.search(name)])
def test_an_operator_passes_a_case_on_inputs_and_on_constants(operator, tmp_path):
    for case in cases_by_operator()[operator]:
        try:
            check(case, tmp_path)
        except tw.InputError:
            continue
        return check(case, tmp_path, constant=True)
    pytest.fail("every case is refused")


@pytest.mark.filterwarnings("ignore::tilewright.UntunedWarning")
def test_the_back_end_runs_a_node_on_the_cpu_only():
    node = helper.make_node("Neg", ["x"], ["y"])
    assert onnx_backend.run_node(node, [np.int32([1, 2])])["y"].tolist() == [-1, -2]
    assert onnx_backend.supports_device("CPU") and not onnx_backend.supports_device("CUDA")
    with pytest.raises(tw.InputError, match="not on CUDA"):
        onnx_backend.run_node(node, [np.int32([1])], "CUDA")


def test_the_manual_lists_exactly_the_operators_that_have_converters():
    manual = (Path(__file__).parents[4] / "docs" / "operators.md").read_text()
    table = manual.split("| Kind | Operators |")[1].split("\n\n")[0]
    rows = re.findall(r"^\| .* \| (.*) \|$", table, re.MULTILINE)
    assert sorted(", ".join(rows).split(", ")) == OPERATORS
