"""The short test that kernel-builder runs, with LOCAL_KERNELS naming its build. The full suite is at the root."""

import os

import pytest
import torch
from kernels import get_kernel

REPO_ID = "dropin-kernels/vsa"


@pytest.mark.kernels_ci
def test_video_attention_and_its_gradients():
    assert f"{REPO_ID}=" in os.environ.get("LOCAL_KERNELS", ""), "LOCAL_KERNELS must name the build; none is downloaded"
    vsa = get_kernel(REPO_ID, version=1)
    torch.manual_seed(0)
    with torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"):
        # Sums of multiples of 1/16 are exact in any order, so the reference selects the same tiles.
        *inputs, grad = ((torch.randn(5, 1, 1, 4 * 4 * 6, 64) * 16).round() / 16).half()

    def step(attend):
        q, k, v, gate = leaves = [x.detach().requires_grad_() for x in inputs]
        out = attend(q, k, v, (4, 4, 6), 0.5, gate).half()
        return out, *torch.autograd.grad(out, leaves, grad)

    torch.testing.assert_close(step(vsa.video_attention), step(vsa.reference.video_attention), atol=2e-3, rtol=1 / 512)
