"""FlashInfer's two top-k transforms, and the servers' forms of them.

All follow the same rules. Row i picks its k largest scores among `lengths[i]` columns from `row_starts[i]`, and a
*position* counts from that start. Results are int32 [rows, k], in order of position; a short row ends in -1. NaN ranks
lowest, and equal scores prefer low positions. Starts and lengths are clipped to the row, and to its table.
"""

from torch import Tensor

from ..integers import as_int
from .calls import Decode, Grouped, Paged, Plain, Prefill, Ragged, Shifted
from .op import DECODE, GROUPED, PAGED, PLAIN, PREFILL, RAGGED, SHIFTED


def top_k_page_table_transform(
    input: Tensor,
    src_page_table: Tensor,
    lengths: Tensor,
    k: int,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
    tie_break: int = 0,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
    page_table_row_starts: Tensor | None = None,
    *,
    page_size: int = 1,
    out: Tensor | None = None,
    out_raw_indices: Tensor | None = None,
) -> Tensor:
    """Each chosen position p as a cache slot, `src_page_table[b, s + p // page_size] * page_size + p % page_size`.

    Args:
        input: float32, float16 or bfloat16 [rows, columns].
        row_to_batch: each row's b, by default its own number.
        deterministic, dsa_graph_safe: have no effect, since every call is both.
        tie_break: 2 prefers high positions; 0 and 1 prefer low ones.
        page_table_row_starts: each row's s. It defaults to `row_starts`, but only for a page size of 1.
        out_raw_indices: receives the positions.
    """
    options = row_to_batch, tie_break, row_starts, page_table_row_starts, as_int(page_size), out, out_raw_indices
    return PAGED(Paged(input, src_page_table, lengths, as_int(k), *options))


def top_k_ragged_transform(
    input: Tensor,
    offsets: Tensor | None,
    lengths: Tensor,
    k: int,
    deterministic: bool = False,
    tie_break: int = 0,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Each chosen position plus its row's offset, if any. The other arguments are `top_k_page_table_transform`'s."""
    return RAGGED(Ragged(input, offsets, lengths, as_int(k), tie_break, row_starts, out))


def fast_topk_v2(score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None) -> Tensor:
    """The chosen positions."""
    return PLAIN(Plain(score, lengths, as_int(topk), row_starts))


def fast_topk_transform_fused(
    score: Tensor,
    lengths: Tensor,
    page_table_size_1: Tensor,
    cu_seqlens_q: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
) -> Tensor:
    """`page_table_size_1[b, p]`, where request b has the rows from `cu_seqlens_q[b]` to `cu_seqlens_q[b + 1]`."""
    return GROUPED(Grouped(score, lengths, page_table_size_1, cu_seqlens_q, as_int(topk), row_starts))


def fast_topk_transform_ragged_fused(
    score: Tensor, lengths: Tensor, topk_indices_offset: Tensor, topk: int, row_starts: Tensor | None = None
) -> Tensor:
    """Each chosen position plus its row's offset."""
    return SHIFTED(Shifted(score, lengths, topk_indices_offset, as_int(topk), row_starts))


def top_k_per_row_prefill(
    logits: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    raw_topk_indices: Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    """Write the positions of the first `num_rows` rows, each of which has the columns from its `ks` to its `ke`.

    The strides must be those of `logits`.
    """
    sizes = as_int(num_rows), stride0, stride1, as_int(topk_tokens)
    PREFILL(Prefill(logits, cu_seqlen_ks, cu_seqlen_ke, raw_topk_indices, *sizes))


def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seq_lens: Tensor,
    raw_topk_indices: Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    """Write the positions of the first `num_rows` rows, of which each request has `next_n`.

    Args:
        seq_lens: [B, next_n], each row's length; or [B], that of a request's last row, each before it having one less.
    """
    sizes = as_int(num_rows), stride0, stride1, as_int(topk_tokens)
    DECODE(Decode(logits, as_int(next_n), seq_lens, raw_topk_indices, *sizes))
