import pytest

from dropin.problem import make_problem


@pytest.fixture(scope="session")
def nvfp4(load_kernel):
    return load_kernel("nvfp4")


@pytest.fixture
def draw(nvfp4, device):
    """Makes a case's `Problem`."""
    return lambda case, number=0: make_problem("nvfp4", case, nvfp4, device, number)
