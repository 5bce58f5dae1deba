"""What `attn_implementation="<namespace>/lean-attention"` finds."""

import functools
import logging
from typing import Any

import torch
from torch import Tensor

from ..dense.api import decode_attention_dense, dense_decode_declines
from ..paged.api import flash_attn_with_kvcache
from . import masks, prefill
from .misuse import check_module
from .packed import decode_packed, packed_mask

# Transformers takes `flash_attn_forward` only from a kernel that has this name too.
supports_flash_attn = True

# Each query token reads the cache for itself, so many are a prefill.
_MOST_DECODED_QUERIES = 16


def flash_attn_forward(
    module: torch.nn.Module | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    is_causal: bool | None = None,
    sliding_window: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    position_ids: Tensor | None = None,
    output_attentions: bool | None = False,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    max_length_q: int | Tensor | None = None,
    block_table: Tensor | None = None,
    k_cache: Tensor | None = None,
    v_cache: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    **passed_along: Any,
) -> tuple[Tensor, Tensor | None]:
    """An attention function for Transformers. It decodes on these kernels, and prefills in torch.

    Args:
        query, key, value: [batch, heads, queries, d], [batch, kv_heads, tokens, d] and [batch, kv_heads, tokens, d_v].
        attention_mask: as for SDPA. Where there is one, it holds the causal pattern and the window.
        is_causal: `module.is_causal` by default. As for SDPA, several queries are then the first tokens.
        s_aux, sinks: the sinks, as [heads], or for each query as [batch, heads, queries, 1].
        position_bias: added to the scores, as a mask is.
        position_ids: read only for its length, in a layer that shares another's keys and may have dropped queries.
        cu_seq_lens_q, cu_seq_lens_k, max_length_q: the sequences that are packed into a batch of one.
        block_table, k_cache, v_cache: a paged cache, to which `key` and `value` add one token for each sequence.
        indices, block_indices: refused, since each sparse model means its own thing by them.
        passed_along: a model hands down every keyword of its own call, such as `use_cache`.

    Returns:
        The output [batch, queries, heads, d_v], and the weights if `output_attentions` asks for them.
    """
    if indices is not None or block_indices is not None:
        _refuse("it has no sparse attention", indices=indices, block_indices=block_indices)
    check_module(module)
    if query.ndim != 4 or key.ndim != 4 or value.ndim != 4:
        got = f"shapes {list(query.shape)}, {list(key.shape)} and {list(value.shape)}"
        raise ValueError(f"query, key and value must have four dimensions, got {got}")
    if s_aux is not None and sinks is not None:
        _refuse("s_aux gives the sinks already", sinks=sinks)
    mask, cap, queries, tokens = attention_mask, softcap or 0.0, query.shape[2], key.shape[2]
    # From here on, these two say what remains for a mask to hold.
    causal = mask is None and bool(getattr(module, "is_causal", True) if is_causal is None else is_causal)
    window = masks.window_of(sliding_window if mask is None else None, causal)
    needs_torch = bool(dropout or output_attentions) or sinks is not None

    if block_table is not None:
        extras = {"attention_mask": mask, "position_bias": position_bias, "sinks": sinks}
        _refuse("block_table is given", **extras, dropout=dropout or None, output_attentions=output_attentions or None)
        # The two caches are views of one buffer, which a compiled graph would copy in order to write to them.
        attend = torch.compiler.disable(_paged) if torch.compiler.is_compiling() else _paged
        options = {"softmax_scale": scaling, "window_size": window, "softcap": cap, "s_aux": s_aux}
        return attend(query, key, value, k_cache, v_cache, cu_seq_lens_k, block_table, **options), None

    if cu_seq_lens_q is not None or cu_seq_lens_k is not None:
        offsets = _checked_offsets(query, cu_seq_lens_q, cu_seq_lens_k)
        is_decode = isinstance(max_length_q, int) and max_length_q == 1 and mask is None and position_bias is None
        if is_decode and _can_decode(query, key, value, None, s_aux, needs_torch):
            return decode_packed(query, key, value, *offsets, window, scale=scaling, cap=cap, sinks=s_aux), None
        mask, causal = masks.both(mask, packed_mask(queries, tokens, *offsets, window)), False
    elif mask is None:
        given = _tokens_given(module, queries, position_ids)
        if causal and 1 < given < tokens:  # the rest of a static cache is empty
            key, value, tokens = key[:, :, :given], value[:, :, :given], given
            position_bias = None if position_bias is None else position_bias[..., :given]
        if queries == 1:
            causal = False
        is_narrowed = 0 <= window[0] < tokens - 1 or (not causal and 0 <= window[1] < queries - 1)
        has_extras = needs_torch or cap > 0 or s_aux is not None or position_bias is not None
        if is_narrowed or (causal and (has_extras or given > queries)):
            mask, causal = masks.window_mask(queries, tokens, window, query.device), False
    if position_bias is not None:
        mask = masks.both(mask, position_bias)

    is_decode = not causal and (queries == 1 or (queries <= _MOST_DECODED_QUERIES and queries < tokens))
    if is_decode and _can_decode(query, key, value, mask, s_aux, needs_torch):
        return decode_attention_dense(query, key, value, mask, sm_scale=scaling, logit_cap=cap, sinks=s_aux), None
    if s_aux is not None:
        sinks = s_aux[:, None, None]
    if cap > 0 or sinks is not None or output_attentions:
        return prefill.explicit(query, key, value, mask, scaling, dropout, cap, sinks, bool(output_attentions))
    return prefill.fused(query, key, value, mask, causal, scaling, dropout), None


def _tokens_given(module: Any, queries: int, position_ids: Tensor | None) -> int:
    """To the model, in this call. Gemma 4's layers that share keys keep only the last queries of a prefill."""
    if position_ids is not None and getattr(module, "is_kv_shared_layer", False):
        return position_ids.shape[-1]
    return queries


def _can_decode(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, sinks: Tensor | None, needs_torch: bool
) -> bool:
    if needs_torch:
        reason: str | None = "it has dropout, output_attentions or a sink for each token"
    else:
        reason = dense_decode_declines(query, key, value, mask, sinks)
    # Logging would break a compiled graph.
    if reason is not None and not torch.compiler.is_compiling():
        _warn_once(reason)
    return reason is None


@functools.cache
def _warn_once(reason: str) -> None:
    logging.getLogger("lean_attention").warning("lean-attention: a decode step runs in torch, because %s", reason)


def _refuse(because: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None:
            got = f"a tensor of shape {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"lean-attention cannot honour {name}, since {because}, got {got}")


def _checked_offsets(query: Tensor, cu_seq_lens_q: Any, cu_seq_lens_k: Any) -> tuple[Tensor, Tensor]:
    shapes = [list(x.shape) if isinstance(x, Tensor) else x for x in (cu_seq_lens_q, cu_seq_lens_k)]
    if not isinstance(cu_seq_lens_q, Tensor) or cu_seq_lens_q.ndim != 1 or shapes[0] != shapes[1]:
        raise ValueError(f"cu_seq_lens_q and cu_seq_lens_k must be vectors of one length, got {shapes}")
    if query.shape[0] != 1:
        raise ValueError(f"cu_seq_lens_q needs a batch of one row, got query of shape {list(query.shape)}")
    return cu_seq_lens_q.to(query.device), cu_seq_lens_k.to(query.device)


def _paged(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    k_cache: Any,
    v_cache: Any,
    cu_seq_lens_k: Tensor | None,
    block_table: Tensor,
    **options: Any,
) -> Tensor:
    """The batch's one row has a token for each sequence, which `cu_seq_lens_k` already counts."""
    sequences = query.shape[2]
    if query.shape[0] != 1 or cu_seq_lens_k is None or cu_seq_lens_k.shape[0] != sequences + 1:
        got = f"{list(query.shape)} and {None if cu_seq_lens_k is None else list(cu_seq_lens_k.shape)}"
        raise ValueError(f"block_table needs query [1, heads, n, d] and cu_seq_lens_k [n + 1], got {got}")
    q, k, v = (x.permute(2, 0, 1, 3) for x in (query, key, value))
    lengths = cu_seq_lens_k.diff() - 1
    out: Any = flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, cache_seqlens=lengths, block_table=block_table, **options
    )
    return out.transpose(0, 1)
