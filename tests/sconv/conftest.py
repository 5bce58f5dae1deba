import pytest

from dropin.problem import make_problem


@pytest.fixture(scope="session")
def sconv(load_kernel):
    return load_kernel("sconv")


@pytest.fixture
def draw(sconv, device):
    """Makes a case's `Problem`."""
    return lambda case: make_problem("sconv", case, sconv, device)
