"""Attention on Transformers' latent cache, with `kv_b_proj` absorbed into the queries and the outputs."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ...cached import load
from .latent_keys import Keys

_MLA = load("flash-mla")
# flash-mla's keys: a value's channels, and then either RoPE's or none.
_VALUE, _ROPE = 512, 64


def unfit_widths(rank: int, rope: int) -> str | None:
    if (rank, rope) == (_VALUE, _ROPE) or rank + rope <= _VALUE:
        return None
    return f"its cache has {rank} + {rope} channels, and flash-mla takes {_VALUE} + {_ROPE}, or {_VALUE} at most in all"


def attend(
    query: Tensor, latent: Tensor, rope: Tensor, weight: Tensor, scale: float, keys: Keys | None, sinks: Tensor | None
) -> Tensor:
    """[batch, tokens, heads, value channels]. Without `keys`, every token sees the whole cache."""
    batch, heads, tokens, width = query.shape
    length, rank, rope_width = latent.shape[2], latent.shape[3], rope.shape[3]
    nope = width - rope_width
    per_head = weight.view(heads, -1, rank)
    to_keys, to_values = per_head.split([nope, per_head.shape[1] - nope], dim=1)

    plain, rotated = query.transpose(1, 2).reshape(-1, heads, width).split([nope, rope_width], dim=2)
    absorbed = torch.bmm(plain.transpose(0, 1), to_keys).transpose(0, 1)
    q = torch.cat([absorbed, rotated], dim=2).view(batch, tokens, heads, -1)
    # Each request is a page.
    cache, rope_cache = latent.transpose(1, 2).contiguous(), None
    if rank < _VALUE:
        # The one case that copies the cache: filled up with zeros, it is still far smaller than widened.
        zeros = cache.new_zeros(()).expand(batch, length, 1, _VALUE - rank - rope_width)
        q, cache = pad(q, (0, zeros.shape[3])), torch.cat([cache, rope.transpose(1, 2), zeros], dim=3)
    elif rope_width:
        rope_cache = rope.transpose(1, 2).contiguous()

    table = lengths = None
    if keys is None:
        table = torch.arange(batch, dtype=torch.int32, device=q.device)[:, None]
        lengths = table.new_full((batch,), length)
    out, _ = _MLA.flash_mla_with_kvcache(
        q,
        cache,
        table,
        lengths,
        _VALUE,
        _MLA.FlashMLASchedMeta(),
        softmax_scale=scale,
        indices=None if keys is None else keys.slots,
        topk_length=None if keys is None else keys.counts,
        attn_sink=None if sinks is None else sinks.float(),
        k_rope_cache=rope_cache,
    )
    mixed = out.view(-1, heads, _VALUE)[:, :, :rank].transpose(0, 1)
    return torch.bmm(mixed, to_values.mT).transpose(0, 1).view(batch, tokens, heads, -1)
