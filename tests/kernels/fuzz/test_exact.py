"""Random programs held to plain NumPy, exactly, and not to the reference evaluator."""

import pytest

from tests.kernels.fuzz.conditionals import check_conditionals
from tests.kernels.fuzz.reductions import check_reductions


@pytest.mark.parametrize("seed", range(20))
def test_shared_values_and_conditions(seed):
    check_conditionals(seed)


@pytest.mark.parametrize("seed", range(60))
def test_nested_reductions_and_guarded_gathers(seed):
    check_reductions(seed)
