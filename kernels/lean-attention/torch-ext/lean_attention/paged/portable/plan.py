"""The launches that come before the attention."""

from typing import NamedTuple

import torch

from ..._runtime import Operand, Options, Plan, Strided, unaligned
from ..call import Paged, pool_of, slot_layout
from .kernels import Table, Window, append_tokens, list_slots

# A request's slots are listed a block at a time, by this many programs or by its share of the multiprocessors.
_LISTING_PROGRAMS = 16
_LISTING_BLOCK = 1024


class Listing(NamedTuple):
    """Which tokens of which pages each query sees."""

    k_cache: Operand  # [pages, page_size, kv_heads, d]
    block_table: Operand
    lengths: Operand  # before the new tokens
    batch: int
    left: int  # the tokens before itself that a query sees, or -1 for all
    right: int
    queries: int = 1  # for each sequence
    new: int = 0

    @classmethod
    def of(cls, call: Paged) -> "Listing":
        (batch, queries, *_), new = call.q.shape, 0 if call.k is None else call.k.shape[1]
        right = 0 if call.causal else call.right
        return cls(call.k_cache, call.block_table, call.cache_seqlens, batch, call.left, right, queries, new)


def _table(listing: Listing) -> Table:
    block_table, (pages, page_size, *_) = listing.block_table, listing.k_cache.shape
    rows = Strided(unaligned(block_table), block_table.strides[:1])
    return Table(rows, unaligned(listing.lengths), listing.new, block_table.shape[1] * page_size, pages)


def add_append(plan: Plan, call: Paged) -> None:
    table, (_, page_size, kv_heads, head_size) = _table(Listing.of(call)), call.k_cache.shape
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


def add_listing(plan: Plan, listing: Listing) -> tuple[Operand, Operand]:
    """`kv_indptr` and `kv_indices`, with a request for each query token."""
    table, queries, k_cache = _table(listing), listing.queries, listing.k_cache
    requests, everything = listing.batch * queries, table.capacity + queries
    sides = listing.left, listing.right
    left, right = (everything if side < 0 else min(side, everything) for side in sides)
    most_seen = table.capacity if min(sides) < 0 else min(table.capacity, left + right + 1)
    slots = pool_of(k_cache).shape[0]
    indptr = plan.empty((requests + 1,), torch.int32)
    indices = plan.empty((requests * most_seen + 1,), torch.int32 if slots < 2**31 else torch.int64)
    plan.launch(
        list_slots,
        (requests, max(_LISTING_PROGRAMS, plan.device.multiprocessors // max(requests, 1))),
        Options(warps=4),
        table=table,
        window=Window(queries, left, right),
        page_step=slot_layout(k_cache)[1],
        indptr=indptr,
        indices=indices,
        PAGE_SIZE=k_cache.shape[1],
        BLOCK=_LISTING_BLOCK,
        OVERLAPS=plan.device.overlaps,
    )
    return indptr, indices
