"""The short test that kernel-builder runs, with LOCAL_KERNELS naming its build. The full suite is at the root."""

import os

import pytest
import torch
from kernels import get_kernel

REPO_ID = "dropin-kernels/lean-attention"


@pytest.mark.kernels_ci
@pytest.mark.parametrize("batch_invariant", [False, True], ids=["lean", "split-k"])
@pytest.mark.parametrize("kv_dtype", [torch.float16, torch.float8_e4m3fn])
def test_decode_attention(kv_dtype, batch_invariant):
    assert f"{REPO_ID}=" in os.environ.get("LOCAL_KERNELS", ""), "LOCAL_KERNELS must name the build; none is downloaded"
    lean = get_kernel(REPO_ID, version=1)
    torch.manual_seed(0)
    with torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"):
        q, (k, v) = torch.randn(3, 4, 128).half(), torch.randn(2, 320, 1, 128).to(kv_dtype)
        arguments = (q, k, v, torch.tensor([0, 300, 300, 320], dtype=torch.int32), torch.randperm(320))

    out, lse = lean.decode_attention(*arguments, batch_invariant=batch_invariant, return_lse=True)

    exact_out, exact_lse = lean.reference.decode_attention(*arguments, return_lse=True)
    torch.testing.assert_close(out.double(), exact_out, atol=5e-4, rtol=1 / 1024)
    torch.testing.assert_close(lse.double(), exact_lse, atol=1e-5, rtol=1 / 65536)
