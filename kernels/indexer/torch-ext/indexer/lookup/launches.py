"""The logits and then the top-k, for one chunk of queries after another."""

from collections.abc import Iterator
from typing import Any

from .._runtime import Operand, Plan
from ..logits.op import add_flat_logits, add_paged_logits
from ..selection.calls import MOST_COLUMNS, Selection
from ..selection.op import select_top
from .calls import Flat, Paged
from .chunks import cut, most_rows, new_logits
from .spans import Limits, add_spans


def add_flat(plan: Plan, call: Flat, out: Operand) -> None:
    """Fill `out` [queries, k]."""
    rows, keys = call.q.shape[0], min(call.keys.shape[0], MOST_COLUMNS)
    columns = keys if call.max_seqlen_k is None else min(call.max_seqlen_k, keys)
    offsets = None if call.offsets is None else call.offsets[None]
    limits = Limits(keys, columns, call.k)
    spans = add_spans(plan, (1, rows), call.starts[None], call.ends[None], limits, offsets=offsets)
    chunks = cut(rows, most_rows(columns))
    scratch = new_logits(plan, chunks[0].stop, columns)
    for chunk in chunks:
        logits = scratch[: chunk.stop - chunk.start]
        if columns > call.k:
            inputs = call.q[chunk], call.keys, call.scales, call.weights[chunk]
            add_flat_logits(plan, *inputs, spans.starts[chunk], spans.scored_ends[chunk], logits, shifts=True)
        select_top(plan, Selection(logits, spans.lengths[chunk], out[chunk], offsets=spans.offsets[chunk]))


def add_paged(plan: Plan, call: Paged, out: Operand) -> None:
    """Fill `out` [requests * queries, k]."""
    (batch, queries, *_), page_size = call.q.shape, call.kv_cache.shape[1]
    columns = min(page_size if call.block_table is None else call.block_table.shape[1] * page_size, MOST_COLUMNS)
    columns = columns if call.max_context_len is None else min(call.max_context_len, columns)
    table, most, spans = call.table_of_slots, most_rows(columns), None
    numbers_pages = table is None and not call.as_positions
    # Plain decode is spared this launch: both of its kernels read the lengths as they are given.
    if numbers_pages or queries > most:
        limits, step = Limits(columns, columns, call.k), page_size if numbers_pages else 0
        spans = add_spans(plan, (batch, queries), None, call.context_lens, limits, request_step=step)

    scratch = None
    for requests, own, rows in _paged_chunks(batch, queries, most):
        q, count = call.q[requests, own], rows.stop - rows.start
        scratch = new_logits(plan, count, columns) if scratch is None else scratch
        logits, starts = scratch[:count], None if call.first_keys is None else call.first_keys[requests, own]
        if spans is None:
            ends = scored_ends = call.context_lens[requests]
        else:
            ends, scored_ends = (part[rows].view(*q.shape[:2]) for part in (spans.lengths, spans.scored_ends))
        if columns > call.k:
            cache, pages = _pages_of(call, requests)
            add_paged_logits(plan, q, cache, call.weights[rows], scored_ends, pages, logits, starts=starts)
        selection = Selection(logits, ends, out[rows], group=q.shape[1])
        if starts is not None:
            selection = selection._replace(starts=starts, are_ends=True, is_absolute=True)
        if table is not None:
            selection = selection._replace(table=table[requests], page_size=call.slot_page_size or page_size)
        elif spans is not None:
            selection = selection._replace(offsets=spans.offsets[rows])
        select_top(plan, selection)


def _paged_chunks(batch: Any, queries: Any, most: Any) -> Iterator[tuple[slice, slice, slice]]:
    """Each chunk's requests, its queries of each, and its rows. The longest comes first."""
    if queries <= most:
        for requests in cut(batch, most // queries, unit=1):
            yield requests, slice(None), slice(requests.start * queries, requests.stop * queries)
        return
    for request in range(batch):
        for own in cut(queries, most):
            yield slice(request, request + 1), own, slice(request * queries + own.start, request * queries + own.stop)


def _pages_of(call: Paged, requests: slice) -> tuple[Operand, Operand | None]:
    if call.block_table is None:
        return call.kv_cache[requests], None
    return call.kv_cache, call.block_table[requests]
