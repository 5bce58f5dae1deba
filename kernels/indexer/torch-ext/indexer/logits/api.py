"""DeepGEMM's names for the indexer's logits, in both generations.

`logit[i, t] = scale[t] * sum(weights[i, h] * relu(dot(q[i, h], key[t])) for h in heads)`, in float32.
"""

import torch
from torch import Tensor

from .._runtime import INTERPRETED, check_integer
from .._runtime import device as devices
from ..integers import as_int
from .checks import check_lengths, fp8_queries, keys_and_scales
from .op import FLAT, PAGED, Flat, Paged


def fp8_mqa_logits(
    q: Tensor,
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> Tensor:
    """Score each query against its own range of the keys.

    Args:
        q: e4m3 [M, heads, 32, 64 or 128].
        kv: e4m3 keys [N, channels], and their float32 scales [N].
        weights: float32 [M, heads].
        cu_seq_len_k_start, cu_seq_len_k_end: int32 [M]. Row i has the keys from start[i] up to end[i], within [0, N].
        clean_logits: whether a row's other columns hold -inf. If not, they may hold anything.
        max_seqlen_k: if positive, the result has that many columns, and key t is in column t - start[i].

    Returns:
        float32 [M, N or max_seqlen_k], its rows a multiple of 1024 bytes apart.
    """
    (keys, scales), columns = keys_and_scales(kv), as_int(max_seqlen_k)
    return FLAT(Flat(q, keys, scales, weights, cu_seq_len_k_start, cu_seq_len_k_end, clean_logits, columns))


def fp8_fp4_mqa_logits(
    q: tuple[Tensor, None],
    kv: tuple[Tensor, Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    max_seqlen_k: int,
) -> Tensor:
    """`fp8_mqa_logits` with `q` as `(q, None)`. Columns always shift, and nothing is cleaned."""
    if isinstance(max_seqlen_k, bool):  # an earlier release had `clean_logits` in this place
        raise TypeError(f"max_seqlen_k must be an integer, got {max_seqlen_k}")
    check_integer("max_seqlen_k", max_seqlen_k, least=1)
    (keys, scales), columns = keys_and_scales(kv), as_int(max_seqlen_k)
    return FLAT(Flat(fp8_queries(q), keys, scales, weights, cu_seq_len_k_start, cu_seq_len_k_end, False, columns))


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
) -> Tensor:
    """Score each request's queries against its keys in a paged cache.

    Args:
        q: e4m3 [B, n, heads, 32, 64 or 128].
        kv_cache: uint8 [pages, page_size, 1, channels + 4]. A page holds all its keys, and then their scales.
        weights: float32 [B * n, heads].
        context_lens: int32 [B, n], each query's number of keys; or [B], that of a request's last query.
        block_table: int32 [B, pages of a request]. A page outside the cache reads as zeros.
        schedule_meta: from `get_paged_mqa_logits_metadata`, or None. It is never read, so it cannot be stale.
        max_context_len: the result's columns. Lengths are clipped to it, and to the table.
        clean_logits: whether the columns past a query's keys hold -inf. If not, they may hold anything.
        indices: int32 [B], a hint for DeepGEMM's schedule. It is never read.

    Returns:
        float32 [B * n, max_context_len], its rows a multiple of 1024 bytes apart.
    """
    options = as_int(max_context_len), clean_logits, schedule_meta, indices
    return PAGED(Paged(q, kv_cache, weights, context_lens, block_table, *options))


def fp8_fp4_paged_mqa_logits(
    q: tuple[Tensor, None],
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor,
    schedule_meta: Tensor | None,
    max_context_len: int,
    indices: Tensor | None = None,
) -> Tensor:
    """`fp8_paged_mqa_logits` with `q` as `(q, None)`. Nothing is cleaned."""
    options = as_int(max_context_len), False, schedule_meta, indices
    return PAGED(Paged(fp8_queries(q), kv_cache, weights, context_lens, block_table, *options))


def get_paged_mqa_logits_metadata(
    context_lens: Tensor, block_kv: int, num_sms: int, indices: Tensor | None = None
) -> Tensor:
    """Return int32 zeros [num_sms + 1, 2]: the kernels divide their work by the lengths that each call is given."""
    check_lengths("context_lens", context_lens, "batch", "tokens", None)
    check_integer("block_kv", block_kv, least=1)
    check_integer("num_sms", num_sms, least=1)
    return context_lens.new_zeros((num_sms + 1, 2))


@torch.compiler.assume_constant_result
def get_num_sms() -> int:
    """The current GPU's multiprocessors."""
    has_gpu = not INTERPRETED and torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")
    return devices.describe_device(device).multiprocessors
