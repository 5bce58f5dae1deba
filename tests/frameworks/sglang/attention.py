"""Latent attention, written out, for the tests of FlashMLA's callers."""

import torch


def keys_at(cache, slots):
    return cache.reshape(-1, cache.shape[-1])[slots.long()]


def attend(q, keys, scale):
    """[..., heads, d] over [..., keys, d]: the output, and the natural log-sum-exp."""
    scores = q.double() @ keys.double().mT * scale
    return (scores.softmax(-1) @ keys[..., :512].double()).float(), scores.logsumexp(-1).float()


def assert_close(out, expected):
    """Within the roundings of bfloat16 weights and outputs."""
    torch.testing.assert_close(out.float(), expected, atol=8e-3, rtol=8e-3)
