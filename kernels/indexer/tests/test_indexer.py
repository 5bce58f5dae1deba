"""The short test that kernel-builder runs, with LOCAL_KERNELS naming its build. The full suite is at the root."""

import os

import pytest
import torch
from kernels import get_kernel

REPO_ID = "dropin-kernels/indexer"


@pytest.mark.kernels_ci
def test_decode_finds_the_keys_that_point_its_way():
    assert f"{REPO_ID}=" in os.environ.get("LOCAL_KERNELS", ""), "LOCAL_KERNELS must name the build; none is downloaded"
    indexer = get_kernel(REPO_ID, version=1)
    torch.manual_seed(0)
    with torch.device("cpu" if os.environ.get("TRITON_INTERPRET") == "1" else "cuda"):
        q, weights = torch.ones(1, 1, 32, 128).to(torch.float8_e4m3fn), torch.ones(1, 32)
        keys, cache = torch.randn(100, 128).bfloat16(), torch.zeros(2, 64, 1, 132, dtype=torch.uint8)
        slots, table, lengths = (torch.arange(100) + 64) % 128, torch.tensor([[1, 0]]).int(), torch.tensor([100]).int()
    keys[[3, 50, 99]] += 2

    indexer.indexer_k_quant_and_cache(keys, cache, slots, 128, "ue8m0")
    indices = indexer.select_paged_keys(q, cache, weights, lengths, table, k=3)

    assert indices.tolist() == [[[67, 114, 35]]]
