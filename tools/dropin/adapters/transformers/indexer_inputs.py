"""Each DSA family's indexer, up to where it scores the keys. Each function takes the arguments of that `forward`."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor

Angles = tuple[Tensor, Tensor]


class Pools(NamedTuple):
    """For keys that each stand for several tokens."""

    size: int
    # The cache keeps these two, to finish a pool later and to undo one.
    tail: Tensor
    members: Tensor
    # Whether the layer returns the tokens of the chosen pools, and then also those that fill no pool yet.
    as_tokens: bool = False
    with_tail: bool = False


class Inputs(NamedTuple):
    q: Tensor  # [batch, tokens, heads, channels]
    keys: Tensor  # [batch, new keys, channels], with no padding between them
    weights: Tensor  # float32 [batch, tokens, heads], with every scale
    counts: Tensor  # Transformers' mask: how many real tokens come before each position
    cache: Any
    pools: Pools | None = None


def half_split(
    layer: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: Angles,
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Inputs:
    q, k = layer.wq_b(q_resid), layer.k_norm(layer.wk(hidden_states))
    q, k = _rotated(layer, _by_head(layer, q), k, position_embeddings, "apply_rotary_pos_emb")
    return _unpooled(layer, q, k, hidden_states, attention_mask, cache, kwargs)


def interleaved(
    layer: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: Angles,
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Inputs:
    q, k = layer.wq_b(q_resid), layer.k_norm(layer.wk(hidden_states))
    q, k = _rotated(layer, _by_head(layer, q), k, position_embeddings)
    return _unpooled(layer, q, k, hidden_states, attention_mask, cache, kwargs)


def rotated_last(
    layer: Any,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: Angles,
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Inputs:
    k = layer.k_norm(layer.wk(hidden_states).to(layer.k_norm.weight.dtype)).to(hidden_states.dtype)
    q, first = _by_head(layer, layer.wq_b(q_resid)), layer.head_dim - layer.qk_rope_head_dim
    q, k = _rotated(layer, q, k, position_embeddings, first=first)
    return _unpooled(layer, q, k, hidden_states, attention_mask, cache, kwargs)


def scaled_by_position(
    layer: Any,
    hidden_states: Tensor,
    position_embeddings: Angles,
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Inputs:
    q = _by_head(layer, layer.wq_b(layer.q_input_norm(hidden_states)))
    q, k = layer.softmax_scaling(q, position_ids, head_dim_first=False), layer.k_norm(layer.wk(hidden_states))
    if layer.use_rope:
        q, k = _rotated(layer, q, k, position_embeddings)
    return _unpooled(layer, q, k, hidden_states, attention_mask, cache, kwargs)


def pooled(
    layer: Any, hidden_states: Tensor, q_resid: Tensor, attention_mask: Tensor, cache: Any = None, **kwargs: Any
) -> Inputs:
    gates = torch.nn.functional.linear(hidden_states, layer.index_kpool_compress_gate)
    states = torch.cat((layer.k_norm(layer.wk(hidden_states)), gates), dim=-1)
    members, tail = _module_of(layer).prepare_compression_groups(
        states, attention_mask, group_size=layer.index_kpool, tail=_tail(layer, cache), **kwargs
    )
    keys, gates = members.split(layer.head_dim, dim=-1)
    shares = (gates.float() + layer.index_kpool_compress_ape.float()).softmax(dim=2)
    keys = (shares.to(keys.dtype) * keys).sum(dim=2)
    pools = Pools(layer.index_kpool, tail, members, True, layer.index_kpool_always_select_tail)
    q = _by_head(layer, layer.wq_b(q_resid))
    return Inputs(q, keys, _weights(layer, hidden_states), attention_mask, cache, pools)


def compressed(
    layer: Any,
    hidden_states: Tensor,
    q_residual: Tensor,
    position_ids: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    **kwargs: Any,
) -> Inputs:
    module, scorer = _module_of(layer), layer.scorer
    projected = (layer.kv_proj(hidden_states), layer.gate_proj(hidden_states))
    keys, positions, tail, members = module.compress_kv(
        *projected, layer.position_bias, attention_mask, tail=_tail(layer, cache), overlap_groups=1, **kwargs
    )
    keys = layer.kv_norm(keys)
    angles = layer.rotary_emb(keys, position_ids=positions, layer_type="compress")
    keys = module.apply_rotary_pos_emb(keys.unsqueeze(1), *angles).squeeze(1)
    angles = layer.rotary_emb(hidden_states, position_ids=position_ids, layer_type="compress")
    q = module.apply_rotary_pos_emb(_by_head(layer, layer.q_b_proj(q_residual)), *angles, unsqueeze_dim=2)
    weights = scorer.weights_proj(hidden_states).float() * (scorer.weights_scaling * scorer.softmax_scale)
    return Inputs(q, keys, weights, attention_mask, cache, Pools(layer.compress_rate, tail, members))


def _module_of(layer: Any) -> Any:
    return sys.modules[type(layer).__module__]


def _by_head(layer: Any, q: Tensor) -> Tensor:
    return q.unflatten(2, (-1, layer.head_dim))


def _tail(layer: Any, cache: Any) -> Tensor | None:
    return None if cache is None else cache.get_compression_tail(layer.layer_idx)


def _rotated(
    layer: Any, q: Tensor, k: Tensor, angles: Angles, rope: str = "apply_rotary_pos_emb_interleave", first: int = 0
) -> tuple[Tensor, Tensor]:
    k, stop = k.unsqueeze(2), first + layer.qk_rope_head_dim
    turned = getattr(_module_of(layer), rope)(q[..., first:stop], k[..., first:stop], *angles, unsqueeze_dim=2)
    q, k = (
        torch.cat([whole[..., :first], part] if first else [part, whole[..., stop:]], dim=-1)
        for whole, part in zip((q, k), turned, strict=True)
    )
    return q, k.squeeze(2)


def _weights(layer: Any, hidden_states: Tensor) -> Tensor:
    weights = layer.weights_proj(hidden_states.to(layer.weights_proj.weight.dtype))
    return weights.float() * (layer.n_heads**-0.5 * layer.softmax_scale)


def _unpooled(
    layer: Any, q: Tensor, k: Tensor, hidden_states: Tensor, mask: Tensor, cache: Any, kwargs: dict[str, Any]
) -> Inputs:
    keys = _module_of(layer).prepare_indexer_keys(k, mask, **kwargs)
    return Inputs(q, keys, _weights(layer, hidden_states), mask, cache)
