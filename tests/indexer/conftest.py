import pytest

from dropin.problem import make_problem


@pytest.fixture(scope="session")
def indexer(load_kernel):
    return load_kernel("indexer")


@pytest.fixture
def draw(indexer, device):
    """Makes a case's `Problem`."""
    return lambda case: make_problem("indexer", case, indexer, device)
