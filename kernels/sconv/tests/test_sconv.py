"""The short test that kernel-builder runs, with LOCAL_KERNELS naming its build. The full suite is at the root."""

import os

import pytest
import torch
from kernels import get_kernel

REPO_ID = "dropin-kernels/sconv"


@pytest.mark.kernels_ci
def test_prefill_then_decode_equals_one_convolution():
    assert f"{REPO_ID}=" in os.environ.get("LOCAL_KERNELS", ""), "LOCAL_KERNELS must name the build; none is downloaded"
    sconv = get_kernel(REPO_ID, version=1)
    torch.manual_seed(0)
    with torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"):
        x, weight, cache = torch.randn(10, 64), torch.randn(64, 4), torch.full((2, 3, 64), torch.nan)
        slots, lengths = torch.tensor([1]), torch.tensor([9])

    starts, has_history, meta = sconv.fused_extend_sconv_metadata(
        B=1, T=9, cache_indices=slots, his_mode=sconv.HIS_ZEROS, extend_seq_lens=lengths
    )
    prompt = sconv.causal_conv1d(x[:9], weight, cache, **meta)
    sconv.update_sconv_cache(x[:9], cache, slots, has_history, starts)
    mask = sconv.fused_decode_sconv_metadata(1, slots)[2]["cache_mask"]
    last = sconv.fused_causal_conv1d_update_decode(x[9:], weight, cache, slots, mask)

    torch.testing.assert_close(torch.cat([prompt, last]), sconv.reference.causal_conv1d_fn(x.T[None], weight)[0].T + x)
