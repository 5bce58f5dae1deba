"""The logits in plain torch. Every column outside a row's keys is -inf, whether or not it is to be cleaned.

`precision` is that of the arithmetic. `torch.float8_e4m3fn` stands for float32 but for the dot products, which are
then summed as FP8 tensor cores sum them.
"""

import torch
from torch import Tensor

_ELEMENTS_AT_ONCE = 1 << 26
_TENSOR_CORE_CHANNELS, _TENSOR_CORE_BITS = 32, 14


def _truncated(x: Tensor, largest: Tensor) -> Tensor:
    unit = torch.exp2(largest.frexp().exponent - float(_TENSOR_CORE_BITS))
    return (x / unit).trunc() * unit


def _tensor_core_dots(q: Tensor, keys: Tensor) -> Tensor:
    """Each step adds 32 products to the sum, keeping 14 bits of the largest term, and then of the result."""
    dots = q.new_zeros(*q.shape[:2], len(keys), 1)
    for q_part, key_part in zip(q.split(_TENSOR_CORE_CHANNELS, -1), keys.split(_TENSOR_CORE_CHANNELS, -1), strict=True):
        terms = torch.cat([dots, q_part[:, :, None] * key_part], -1)
        dots = _truncated(terms, terms.abs().amax(-1, keepdim=True)).sum(-1, keepdim=True)
        dots = _truncated(dots, dots)
    return dots[..., 0]


def flat_logits(
    q: Tensor,
    keys: Tensor,
    scales: Tensor | None,
    weights: Tensor,
    starts: Tensor,
    ends: Tensor,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    """[rows, keys], from queries and keys of any dtype."""
    is_rough = precision == torch.float8_e4m3fn
    dtype = torch.float32 if is_rough else precision
    q, keys, weights = q.to(dtype), keys.to(dtype), weights.to(dtype)
    logits = q.new_empty(len(q), len(keys))
    step = max(_ELEMENTS_AT_ONCE // max(q.shape[1] * len(keys) * (_TENSOR_CORE_CHANNELS if is_rough else 1), 1), 1)
    for first in range(0, len(q), step):
        rows = slice(first, first + step)
        dots = _tensor_core_dots(q[rows], keys) if is_rough else q[rows] @ keys.T
        logits[rows] = (dots.relu() * weights[rows, :, None]).sum(1)
    if scales is not None:
        logits *= scales.to(dtype)
    key = torch.arange(len(keys), device=q.device)
    return logits.masked_fill_((key < starts[:, None]) | (key >= ends[:, None]), -torch.inf)


def query_lengths(context_lens: Tensor, tokens: int) -> Tensor:
    """int64 [batch, tokens], from either form."""
    if context_lens.ndim == 2:
        return context_lens.long()
    return context_lens.long()[:, None] + torch.arange(1 - tokens, 1, device=context_lens.device)


def _gathered(kv_cache: Tensor, pages: Tensor) -> tuple[Tensor, Tensor | None]:
    """The keys and scales of these pages."""
    exists = (pages >= 0) & (pages < len(kv_cache))
    found = kv_cache.new_zeros(len(pages), *kv_cache.shape[1:])
    found[exists] = kv_cache[pages[exists].long()]
    if kv_cache.dtype != torch.uint8:
        return found.flatten(0, 1), None
    page_size, channels = kv_cache.shape[1], kv_cache.shape[3] - 4
    codes, scales = found.flatten(1).split([page_size * channels, page_size * 4], 1)
    return codes.reshape(-1, channels).view(torch.float8_e4m3fn), scales.flatten().clone().view(torch.float32)


def paged_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    columns: int,
    starts: Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    """[batch * tokens, columns], from the FP8 cache or a 16-bit one."""
    batch, tokens, heads, _ = q.shape
    ends = query_lengths(context_lens, tokens).clamp(0, columns)
    starts = torch.zeros_like(ends) if starts is None else starts
    dtype = torch.float32 if precision == torch.float8_e4m3fn else precision
    logits = torch.full((batch, tokens, columns), -torch.inf, dtype=dtype, device=q.device)
    for request, weight in enumerate(weights.reshape(batch, tokens, heads) if tokens else ()):
        pages = block_table[request, : -(-int(ends[request].max()) // kv_cache.shape[1])]
        found = flat_logits(q[request], *_gathered(kv_cache, pages), weight, starts[request], ends[request], precision)
        logits[request, :, : found.shape[1]] = found[:, :columns]
    return logits.flatten(0, 1)


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    logits = flat_logits(q, *kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, precision)
    if max_seqlen_k == 0:
        return logits
    key = cu_seq_len_k_start.long().clamp(min=0)[:, None] + torch.arange(max_seqlen_k, device=q.device)
    return torch.nn.functional.pad(logits, (0, 1), value=-torch.inf).gather(1, key.clamp(max=logits.shape[1]))


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    max_seqlen_k: int,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    return fp8_mqa_logits(q[0], kv, weights, cu_seq_len_k_start, cu_seq_len_k_end, False, max_seqlen_k, precision)


def fp8_paged_mqa_logits(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    clean_logits: bool = False,
    indices: Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    return paged_logits(q, kv_cache, weights, context_lens, block_table, max_context_len, None, precision)


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    indices: Tensor | None = None,
    precision: torch.dtype = torch.float32,
) -> Tensor:
    return paged_logits(q[0], kv_cache, weights, context_lens, block_table, max_context_len, None, precision)
