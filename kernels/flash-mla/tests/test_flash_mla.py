"""The short test that kernel-builder runs, with LOCAL_KERNELS naming its build. The full suite is at the root."""

import os

import pytest
import torch
from kernels import get_kernel

REPO_ID = "dropin-kernels/flash-mla"

pytestmark = [pytest.mark.kernels_ci, pytest.mark.parametrize("head_dim", [576, 512])]


@pytest.fixture(scope="module")
def mla():
    if f"{REPO_ID}=" not in os.environ.get("LOCAL_KERNELS", ""):
        pytest.fail(f"set LOCAL_KERNELS={REPO_ID}=<the build to test>; this test never downloads")
    return get_kernel(REPO_ID, version=1)


@pytest.fixture
def inputs(head_dim):
    torch.manual_seed(0)
    with torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"):
        q, keys = (torch.randn(shape).div(10).bfloat16() for shape in ((2, 64, head_dim), (4, 64, 1, head_dim)))
        return q, keys, torch.randint(-1, 256, (2, 1, 128), dtype=torch.int32)


def test_prefill(mla, inputs):
    q, keys, indices = inputs
    out, *statistics = mla.flash_mla_sparse_fwd(q, keys.flatten(0, 1), indices, 0.5)
    exact_out, *exact_statistics = mla.reference.flash_mla_sparse_fwd(q, keys.flatten(0, 1), indices, 0.5)
    torch.testing.assert_close(out.double(), exact_out, atol=4e-4, rtol=1 / 128)
    torch.testing.assert_close([x.double() for x in statistics], exact_statistics, atol=5e-7, rtol=1 / 65536)


def test_decode(mla, inputs):
    q, keys, indices = inputs
    cache = mla.quantize_k_cache(keys)
    assert torch.equal(cache, mla.reference.quantize_k_cache(keys))
    arguments = (q[:, None], cache, None, None, 512, *mla.get_mla_metadata(), 0.5, False, True, indices)
    out, lse = mla.flash_mla_with_kvcache(*arguments)
    exact_out, exact_lse = mla.reference.flash_mla_with_kvcache(*arguments)
    torch.testing.assert_close(out.double(), exact_out, atol=4e-4, rtol=1 / 128)
    torch.testing.assert_close(lse.double(), exact_lse, atol=5e-7, rtol=1 / 65536)
