"""From queries to the indices that flash-mla's sparse kernels take.

Each query gets its `k` keys with the largest logits, exactly and repeatably, in rising order of position. Ties go to
the earlier key and NaN ranks lowest. A query with fewer keys gets them all, and then -1. The logits exist only for as
many queries at a time as fit a bounded scratch.
"""

from collections.abc import Sequence

from torch import Tensor

from ..integers import as_int
from ..logits.checks import keys_and_scales
from .calls import Flat, Paged
from .op import FLAT, PAGED


def select_keys(
    q: Tensor,
    kv: Tensor | Sequence[Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    k: int = 2048,
    *,
    max_seqlen_k: int | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    """Choose keys from a flat list, for `flash_mla_sparse_fwd`.

    Args:
        q: [M, heads, 128], in FP8, bfloat16 or float16.
        kv: for FP8 queries, a pair of FP8 keys [N, 128] and their float32 scales [N]. Otherwise keys [N, 128] of `q`'s
            dtype.
        weights: float32 [M, heads].
        cu_seq_len_k_start, cu_seq_len_k_end: int32 [M]. Query i sees keys `start[i] <= t < end[i]`, clipped to [0, N).
        max_seqlen_k: no query sees more keys than this, from its start on. With many requests in `kv` it saves scratch.
        offsets: int32 [M], the index to report for each query's first key. By default that is its start.

    Returns:
        int32 [M, 1, k].
    """
    keys, scales = (kv, None) if isinstance(kv, Tensor) else keys_and_scales(kv)
    options = as_int(k), as_int(max_seqlen_k), offsets
    return FLAT(Flat(q, keys, scales, weights, cu_seq_len_k_start, cu_seq_len_k_end, *options))


def select_paged_keys(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor | None,
    k: int = 2048,
    *,
    max_context_len: int | None = None,
    first_keys: Tensor | None = None,
    slot_table: Tensor | None = None,
    slot_page_size: int | None = None,
    as_positions: bool = False,
) -> Tensor:
    """Choose keys from a paged cache, for `flash_mla_with_kvcache`.

    Args:
        q: [B, n, heads, 128], in FP8, bfloat16 or float16.
        kv_cache: for FP8 queries, uint8 [pages, P, 1, 132]. Otherwise [pages, P, 128] of `q`'s dtype.
        weights: float32 [B * n, heads] or [B, n, heads].
        context_lens: int32 [B, n], each query's count of keys; or [B], the count of each request's last query.
        block_table: int32 [B, any width]. None gives request b page b, as in a dense cache [B, length, 128], which may
            grow with no new plan.
        max_context_len: no query sees keys past this many. With a table much wider than that it saves scratch.
        first_keys: int32 [B, n]. Each query skips the keys before this position.
        slot_table, slot_page_size: the attention cache's own table and page size, where they differ.
        as_positions: return each key's position in its request, not its slot.

    Returns:
        int32 [B, n, k]: for position t, `slot_table[b, t // slot_page_size] * slot_page_size + t % slot_page_size`.
    """
    options = as_int(k), as_int(max_context_len), first_keys, slot_table, as_int(slot_page_size), as_positions
    return PAGED(Paged(q, kv_cache, weights, context_lens, block_table, *options))
