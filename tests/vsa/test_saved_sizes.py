"""Sizes that had to be converted are kept as that copy, so the caller's tensor is free once the call returns."""

import contextlib

import pytest
import torch

CALLS = {
    "mean": lambda vsa, x, sizes: vsa.fused_block_mean(x, sizes, 64),
    "sparse": lambda vsa, x, sizes: vsa.block_sparse_attn(x, x, x, x.new_ones(1, 1, 1, 1).bool(), sizes)[0],
    "video": lambda vsa, x, sizes: vsa.video_sparse_attn(x, x, x, sizes, sizes, 1),
}


@pytest.mark.parametrize("name", CALLS)
def test_int64_sizes_may_be_edited_or_made_for_inference(vsa, device, name):
    torch.manual_seed(0)
    x = torch.randn(1, 1, 64, 128, device=device).bfloat16().requires_grad_()
    out = CALLS[name](vsa, x, torch.tensor([40], dtype=torch.int32, device=device))
    seed = torch.randn_like(out)
    expected = torch.autograd.grad(out, x, seed)
    for mode in (contextlib.nullcontext, torch.inference_mode):
        with mode():
            sizes = torch.tensor([40], device=device)
        out = CALLS[name](vsa, x, sizes)
        with mode():
            sizes.fill_(7)
        torch.testing.assert_close(torch.autograd.grad(out, x, seed), expected)
