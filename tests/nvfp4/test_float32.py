"""Float32 inputs keep their bits and their range."""

import math

import pytest
import torch

from dropin.paths import taking, watching_launches
from dropin.problem import judge
from dropin.suites.nvfp4.cases import Linear


@pytest.fixture
def identity(nvfp4, device):
    """[64, 64] weights of 2^10 times the identity: the code 4, and the scale 256."""
    codes, scales = nvfp4.nvfp4_quantize(torch.eye(64, device=device), 1536.0)
    return codes - (codes & 0x11), scales


def test_every_bit_of_every_magnitude_survives(nvfp4, device, path, identity):
    """The last row's sums would overflow before alpha, and the first row is subnormal."""
    torch.manual_seed(0)
    tops = torch.tensor([0, 1, 20, 127, 200, 254])[:, None]
    exponents = (tops - torch.randint(120, (6, 64))).clamp(min=0)
    exponents[:, :1] = tops
    bits = (exponents << 23 | torch.randint(1 << 23, (6, 64))).int()
    bits[-1, 0] |= 0x7FFFFF
    x = (bits.view(torch.float32) * (torch.randint(2, (6, 64)) * 2 - 1)).to(device)
    with taking(path):
        out = nvfp4.linear_fp4(x, *identity, 2.0**-10)
    assert out.dtype == torch.float32 and torch.equal(out, x)


def test_an_infinity_or_nan_spoils_only_its_row(nvfp4, device, path, identity):
    x = torch.ones(4, 64, device=device)
    x[0, 5], x[1, 9], x[2] = -math.inf, math.nan, 0
    with taking(path):
        out = nvfp4.linear_fp4(x, *identity, 2.0**-10)
    assert out[0, 5] == -math.inf and out[:2].isnan().sum() == 127 and torch.equal(out[2:], x[2:])


@pytest.mark.parametrize("case", [(2, 40, 2112), pytest.param((700, 1000, 7168), marks=pytest.mark.gpu)])
def test_long_sums(nvfp4, draw, path, case):
    """Each step of 16 may truncate the sum once."""
    problem = draw(Linear(*case, torch.float32, bias=None))
    with taking(path):
        [out] = problem.call(nvfp4)
    [exact] = problem.call(nvfp4.reference, precision=torch.float64)
    assert (out - exact).norm() / exact.norm() < case[2] / 16 * 2**-23


def test_chunks_give_the_whole_product(nvfp4, draw, path, monkeypatch, fresh_plans):
    monkeypatch.setattr(nvfp4.product.float32, "PIECE_BYTES", 3000)
    problem, launched = draw(Linear(8, 32, 64, torch.float32, alpha="each")), []
    with taking(path), watching_launches(launched.append):
        results = problem.call(nvfp4)
    judge(nvfp4, problem, results)
    splits = [launch for launch in launched if launch.name == "split_row"]
    assert [launch.grid[0] for launch in splits] == [3, 3, 2]
    assert len({launch.arguments["pieces"].buffer for launch in splits}) == 1


@pytest.mark.parametrize("shape", [(0, 32, 64), (4, 0, 64), (4, 32, 0)])
def test_empty_products(nvfp4, draw, path, shape):
    problem = draw(Linear(*shape, torch.float32))
    with taking(path):
        assert torch.equal(*problem.call(nvfp4), *problem.call(nvfp4.reference))
