import pytest

from dropin.problem import make_problem


@pytest.fixture(scope="session")
def vsa(load_kernel):
    return load_kernel("vsa")


@pytest.fixture
def draw(vsa, device):
    """Makes a case's `Problem`."""
    return lambda case, number=0: make_problem("vsa", case, vsa, device, number)
