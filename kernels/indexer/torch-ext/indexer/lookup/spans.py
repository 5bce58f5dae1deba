# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""Each query's span of keys, clipped once, in the forms that the logits and the top-k take."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._runtime import Operand, Options, Plan, Strided, address, cdiv, unaligned, varying

_BLOCK = 256


class Spans(NamedTuple):
    """Each is int32, with an entry for each query."""

    starts: Any
    # Equal to the start for a query with at most k keys: it takes them all, and so needs no logits.
    scored_ends: Any
    lengths: Any
    offsets: Any  # the index to report for the first key


class Limits(NamedTuple):
    keys: Any  # of a request
    columns: Any  # the most keys for one query
    k: Any


def add_spans(
    plan: Plan,
    shape: tuple[Any, Any],
    starts: Operand | None,
    ends: Operand,
    limits: Limits,
    *,
    offsets: Operand | None = None,
    request_step: Any = 0,
) -> Spans:
    """For `shape` [requests, queries]. `ends` may also be [requests], for each one's last query.

    Without `offsets`, a key's index is its position plus `request_step` for each earlier request.
    """
    count = shape[0] * shape[1]
    spans = Spans(*(plan.empty((count,), torch.int32) for _ in Spans._fields))
    given = [None if x is None else Strided(unaligned(x), varying(x.strides)) for x in (starts, ends, offsets)]
    plan.launch(
        clip_spans,
        (cdiv(count, _BLOCK),),
        Options(),
        **dict(zip(("starts", "ends", "offsets"), given, strict=True)),
        spans=spans,
        limits=varying(limits),
        queries=varying(shape[1]),
        count=varying(count),
        request_step=varying(request_step),
        BLOCK=_BLOCK,
    )
    return spans


@triton.jit
def clip_spans(
    starts: Strided | None,
    ends: Strided,
    offsets: Strided | None,
    spans: Spans,
    limits: Limits,
    queries: tl.tensor,
    count: tl.tensor,
    request_step: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    exists, request, query = rows < count, rows // queries, rows % queries
    if len(ends.strides) == 1:
        end = tl.maximum(tl.load(address(ends, (request,)), exists), 0) - (queries - 1 - query)
    else:
        end = tl.load(address(ends, (request, query)), exists)
    start = tl.zeros_like(rows) if starts is None else tl.maximum(tl.load(address(starts, (request, query)), exists), 0)
    length = tl.minimum(tl.maximum(tl.minimum(end, limits.keys), start) - start, limits.columns)
    offset = start + request * request_step if offsets is None else tl.load(address(offsets, (request, query)), exists)
    tl.store(spans.starts + rows, start, exists)
    tl.store(spans.scored_ends + rows, tl.where(length > limits.k, start + length, start), exists)
    tl.store(spans.lengths + rows, length, exists)
    tl.store(spans.offsets + rows, offset, exists)
