import pytest

from tests.kernels.fuzz.faults import FAULTS
from tests.kernels.fuzz.hunt import failures

QUICK = {"graphs": 150, "conditionals": 20, "reductions": 60, "exactness": 70, "loops": 20, "products": 36}
QUICK |= {"softmaxes": 16, "stencils": 12}


def first_cases(generator):
    return [(generator, seed) for seed in range(QUICK[generator])]


@pytest.mark.parametrize("generator", QUICK)
def test_random_programs_are_right_and_stay_within_their_buffers(generator):
    assert list(failures(first_cases(generator))) == []


@pytest.mark.parametrize(("plant", "generator"), FAULTS.items())
def test_a_planted_fault_is_found(plant, generator):
    assert next(failures(first_cases(generator), prepare=plant), None) is not None
