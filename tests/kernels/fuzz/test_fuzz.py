import pytest

from tests.kernels.fuzz.cases import failures
from tests.kernels.fuzz.faults import FAULTS

SEEDS = range(200)


def test_random_programs_match_numpy_and_stay_within_their_buffers():
    assert list(failures(SEEDS)) == []


@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_is_found(plant):
    assert next(failures(SEEDS, plant), None) is not None
