"""The short test that kernel-builder runs, with LOCAL_KERNELS naming its build. The full suite is at the root."""

import os

import pytest
import torch
from kernels import get_kernel

REPO_ID = "dropin-kernels/nvfp4"


@pytest.mark.kernels_ci
def test_quantise_and_multiply():
    assert f"{REPO_ID}=" in os.environ.get("LOCAL_KERNELS", ""), "LOCAL_KERNELS must name the build; none is downloaded"
    nvfp4 = get_kernel(REPO_ID, version=1)
    torch.manual_seed(0)
    x = torch.randn(40, 128, dtype=torch.float16, device="cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda")

    def gram_matrix(api):
        codes, scales = api.nvfp4_quantize(x, 512.0)
        return codes, scales, api.mm_fp4(codes, codes.T, scales, scales.T, 512.0**-2, torch.float16)

    torch.testing.assert_close(gram_matrix(nvfp4), gram_matrix(nvfp4.reference))
