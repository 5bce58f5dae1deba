import pytest
import torch

from dropin.problem import make_problem

from .checkpoint_tools import decoded


@pytest.fixture(scope="session")
def nvfp4(load_kernel):
    return load_kernel("nvfp4")


@pytest.fixture
def draw(nvfp4, device):
    """Makes a case's `Problem`."""
    return lambda case, number=0: make_problem("nvfp4", case, nvfp4, device, number)


@pytest.fixture
def loads_as(nvfp4):
    def check(weights, *arguments, **options):
        layer = nvfp4.NVFP4Linear.from_checkpoint(*arguments, **options)
        torch.testing.assert_close(decoded(nvfp4, layer), weights, rtol=1e-6, atol=0)
        return layer

    return check
