import pytest


@pytest.fixture(scope="session")
def mla(load_kernel):
    return load_kernel("flash-mla")
