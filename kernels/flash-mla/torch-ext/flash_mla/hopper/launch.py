"""Turn checked tensors into launches of the Hopper kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor
from triton import cdiv

from .._runtime import Device
from ..scope import KeyScope
from .kernel import sparse_attention
from .merge import RUN_CHANNELS, merge_partials
from .pipeline import MODEL1, PLAIN, V32, Variant
from .results import PARTIAL_SIZE
from .schedule import make_plan
from .sources import Scope

_NO_SCOPE = (None,) * len(Scope._fields)


def _is_aligned(tensor: Tensor, dims: int) -> bool:
    """Whether every step along the first `dims` dimensions lands on a multiple of 16 bytes."""
    bits = tensor.data_ptr()
    for size, stride in zip(tensor.shape[:dims], tensor.stride(), strict=False):
        bits |= stride * tensor.element_size() * (size > 1)
    return bits % 16 == 0


def _span(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] * tensor.stride(dim) * tensor.element_size()


def can_attend(q: Tensor, scopes: Sequence[KeyScope]) -> bool:
    """Rows are copied 16 bytes at a time, from 32-bit offsets in that unit."""
    if not _is_aligned(q, 3) or _span(q, 2) >= 2**35:
        return False
    # MODEL1's scales lie up to a page beyond their row, counted in 8 bytes.
    return all(_is_aligned(cache, 1) and _span(cache, 0) < 2**36 and cache.shape[1] < 2**25 for cache, *_ in scopes)


def _scope_arguments(scope: KeyScope) -> tuple[Tensor | int, ...]:
    cache, indices, lengths = scope
    pages, page_size = cache.shape[:2]
    return (
        cache, cache.stride(0) * cache.element_size() // 16, page_size, min(pages * page_size, 2**31 - 1),
        indices, *indices.stride()[:2], indices.shape[2], *((indices, 0) if lengths is None else (lengths, 1)),
    )  # fmt: skip


def attend(
    q: Tensor,
    scopes: Sequence[KeyScope],
    scale: float,
    sink: Tensor | None,
    out: Tensor,
    max_logits: Tensor | None,
    lse: Tensor,
    device: Device,
) -> None:
    batch, tokens, heads, dim = q.shape
    queries, head_tiles = batch * tokens, cdiv(heads, 64)
    plan = make_plan(
        queries,
        blocks=sum(cdiv(scope.indices.shape[2], 64) for scope in scopes),
        has_lengths=any(scope.lengths is not None for scope in scopes),
        workers=max(device.multiprocessors // head_tiles, 1),
    )
    key_format = PLAIN if max_logits is not None else V32 if dim == 576 else MODEL1

    # Another tensor stands in for each pointer that a call does not use, and is never accessed through it.
    partials = merges = lse
    if plan.splits:
        partials = lse.new_empty(2 * head_tiles * plan.workers, PARTIAL_SIZE.value)
        merges = lse.new_empty(min(queries, plan.workers), 3, dtype=torch.int32)
    sink_arguments = (lse, 0) if sink is None else (sink, 1)
    outputs = (out, lse, lse if max_logits is None else max_logits)

    sparse_attention[(head_tiles, plan.workers)](
        q, *(stride // 8 for stride in q.stride()[:3]), tokens, heads,
        *_scope_arguments(scopes[0]), *(_scope_arguments(scopes[1]) if len(scopes) == 2 else _NO_SCOPE),
        scale, *sink_arguments, *outputs, partials,
        queries, plan.share, plan.overhead, merges,
        Variant(key_format.value, dim == 576, plan.splits),
        num_warps=4, maxnreg=128, enable_fp_fusion=True,
    )  # fmt: skip
    if plan.splits:
        # Either way a thread has 16 loads in flight.
        parts, runs = (16, 1) if plan.workers > 4 * queries else (4, 4)
        merge_partials[(512 // (runs * RUN_CHANNELS.value), cdiv(heads, 16), len(merges))](
            merges, partials, *sink_arguments, *outputs, heads, plan.workers, max_logits is not None, parts, runs,
            num_warps=4, launch_pdl=True, enable_fp_fusion=True,
        )  # fmt: skip
