"""Decode widens keys inside its attention kernels, so the cache functions' tests say nothing of it."""

import pytest
import torch

from dropin.paths import taking


def attend_to_each_slot(mla, cache, head_dim, path, topk=1):
    """Token i attends to slot i alone, from the last of its `topk` indices, with a score of zero."""
    tokens = cache.shape[0] * cache.shape[1]
    q = torch.zeros(tokens, 1, 2, head_dim, dtype=torch.bfloat16, device=cache.device)
    indices = torch.full((tokens, 1, topk), -1, dtype=torch.int32, device=cache.device)
    indices[:, 0, -1] = torch.arange(tokens)
    with taking(path) as taken:
        out, lse = mla.flash_mla_with_kvcache(
            q, cache, None, None, 512, *mla.get_mla_metadata(), is_fp8_kvcache=True, indices=indices
        )
    assert taken == {path}
    return out[:, 0], lse[:, :, 0]


def fields(cache):
    """Views [page_size, bytes] of a one-page cache's codes and scales."""
    page_size, page = cache.shape[1], cache.flatten()
    if cache.shape[3] == 656:
        return cache[0, :, 0, :512], cache[0, :, 0, 512:528]
    return page[: page_size * 576].view(-1, 576)[:, :448], page[page_size * 576 :].view(-1, 8)[:, :7]


@pytest.mark.parametrize("head_dim", [576, 512])
@pytest.mark.slow
def test_a_lone_key_comes_back_exactly(mla, device, path, head_dim):
    """Every finite code, under arbitrary float32 scales or under every e8m0 scale that leaves it finite."""
    torch.manual_seed(0)
    cache = mla.allocate_k_cache(1, 36, head_dim, device=device)
    codes, scales = fields(cache)
    finite = torch.tensor([code for code in range(256) if code & 0x7F != 0x7F])
    codes.copy_(finite[torch.randperm(codes.numel()) % len(finite)].view(codes.shape))
    if head_dim == 576:
        scales.copy_((torch.randn(36, 4) * 2.0 ** torch.randint(-100, 100, (36, 4))).view(torch.uint8))
    else:
        scales.copy_((torch.arange(scales.numel()) % 246).view(scales.shape))

    out, lse = attend_to_each_slot(mla, cache, head_dim, path)

    assert torch.equal(out, mla.reference.dequantize_k_cache(cache)[0, :, :, :512].expand_as(out))
    assert not lse.any()


@pytest.mark.parametrize("topk", [1, 640], ids=["whole", "split"])
@pytest.mark.parametrize("head_dim", [576, 512])
@pytest.mark.slow
def test_an_attended_nan_spoils_its_token_alone(mla, device, path, head_dim, topk):
    cache = mla.quantize_k_cache(torch.ones(1, 4, 1, head_dim, dtype=torch.bfloat16, device=device))
    codes, scales = fields(cache)
    codes[0, 3], codes[1, -1], scales[2, :4] = 0x7F, 0xFF, 0xFF

    out, lse = attend_to_each_slot(mla, cache, head_dim, path, topk)

    assert out[:3].isnan().all() and lse[:3].isnan().all()
    assert (out[3] == 1).all() and not lse[3].any()
