"""The launches that come before the attention."""

import torch

from ..._runtime import Operand, Options, Plan, Strided, unaligned
from ..call import Paged, slot_layout
from .kernels import Table, Window, append_tokens, list_slots

# A request's slots are listed by up to this many programs, a block at a time.
_LISTING_PROGRAMS = 16
_LISTING_BLOCK = 1024


def _table(call: Paged) -> Table:
    rows = Strided(unaligned(call.block_table), call.block_table.strides[:1])
    new = 0 if call.k is None else call.k.shape[1]
    return Table(rows, unaligned(call.cache_seqlens), new, call.capacity, call.k_cache.shape[0])


def add_append(plan: Plan, call: Paged) -> None:
    table, (_, page_size, kv_heads, head_size) = _table(call), call.k_cache.shape
    if table.new:
        plan.launch(
            append_tokens,
            (call.q.shape[0] * table.new, kv_heads),
            Options(warps=1),
            table=table,
            **{name: Strided.of_rows(getattr(call, name)) for name in ("k", "v", "k_cache", "v_cache")},
            PAGE_SIZE=page_size,
            DIM=head_size,
            VALUE_DIM=call.v_cache.shape[3],
        )


def add_listing(plan: Plan, call: Paged, slots: int) -> tuple[Operand, Operand]:
    """`kv_indptr` and `kv_indices`, with a request for each query token."""
    batch, queries = call.q.shape[:2]
    requests, everything = batch * queries, call.capacity + queries
    sides = call.left, 0 if call.causal else call.right
    left, right = (everything if side < 0 else min(side, everything) for side in sides)
    most_seen = call.capacity if min(sides) < 0 else min(call.capacity, left + right + 1)
    indptr = plan.empty((requests + 1,), torch.int32)
    indices = plan.empty((requests * most_seen + 1,), torch.int32 if slots < 2**31 else torch.int64)
    plan.launch(
        list_slots,
        (requests, _LISTING_PROGRAMS),
        Options(warps=4),
        table=_table(call),
        window=Window(queries, left, right),
        page_step=slot_layout(call.k_cache)[1],
        indptr=indptr,
        indices=indices,
        PAGE_SIZE=call.k_cache.shape[1],
        BLOCK=_LISTING_BLOCK,
    )
    return indptr, indices
