"""Turn checked tensors into launches of the Hopper kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._runtime import Device, cdiv
from ..scope import KeyScope, PagedKeys
from .kernel import latent_attention
from .merge import RUN_CHANNELS, merge_partials
from .pipeline import BY_ROW, BY_SLOT, BY_TABLE, MODEL1, PLAIN, V32, Variant
from .results import PARTIAL_SIZE
from .schedule import Plan, make_dense_plan, make_plan
from .sources import Scope

_NO_SCOPE = (None,) * len(Scope._fields)


def is_aligned(tensor: Tensor, dims: int) -> bool:
    """Whether every step along the first `dims` dimensions lands on a multiple of 16 bytes."""
    steps = 0
    for size, stride in zip(tensor.shape, tensor.stride()[:dims], strict=False):
        steps |= stride * (size > 1)
    return (tensor.data_ptr() | steps * tensor.element_size()) % 16 == 0


def _span(tensor: Tensor, dim: int) -> int:
    return tensor.shape[dim] * tensor.stride(dim) * tensor.element_size()


def _can_gather(cache: Tensor) -> bool:
    if cache.dtype == torch.uint8:
        # MODEL1's scales lie up to a page beyond their row, counted in 8 bytes.
        return is_aligned(cache, 1) and _span(cache, 0) < 2**36 and cache.shape[1] < 2**25
    last_row = sum((size - 1) * stride for size, stride in zip(cache.shape[:-1], cache.stride(), strict=False))
    return is_aligned(cache, cache.ndim - 1) and 2 * last_row < 2**36 - 16


def can_attend(q: Tensor, scopes: Sequence[KeyScope | PagedKeys]) -> bool:
    """Rows are copied 16 bytes at a time, from 32-bit offsets in that unit."""
    return is_aligned(q, 3) and _span(q, 2) < 2**35 and all(_can_gather(cache) for cache, *_ in scopes)


def _steps(cache: Tensor, dim: int) -> int:
    """A stride in 16 bytes."""
    return cache.stride(dim) * cache.element_size() // 16


def _scope_arguments(scope: KeyScope) -> tuple[Tensor | int, ...]:
    cache, indices, lengths = scope
    pages, page_size = cache.shape[:2]
    return (
        cache, _steps(cache, 0), _steps(cache, 1), page_size, min(pages * page_size, 2**31 - 1),
        indices, *indices.stride()[:2], indices.shape[2], *((indices, 0) if lengths is None else (lengths, 1)),
    )  # fmt: skip


def _workers(q: Tensor, device: Device) -> int:
    return max(device.multiprocessors // cdiv(q.shape[2], 64), 1)


def attend(
    q: Tensor,
    scopes: Sequence[KeyScope],
    scale: float,
    sink: Tensor | None,
    out: Tensor,
    max_logits: Tensor | None,
    lse: Tensor,
    may_split: bool,
    device: Device,
) -> None:
    batch, tokens, _heads, dim = q.shape
    queries, workers = batch * tokens, _workers(q, device)
    plan = Plan(min(workers, queries), splits=False)
    if may_split:
        blocks = sum(cdiv(scope.indices.shape[2], 64) for scope in scopes)
        plan = make_plan(queries, blocks, any(scope.lengths is not None for scope in scopes), workers)
    key_format = PLAIN if scopes[0].cache.dtype != torch.uint8 else V32 if dim == 576 else MODEL1
    variant = Variant(key_format.value, (BY_SLOT if max_logits is None else BY_ROW).value, dim == 576, plan.splits)
    keys = (*_scope_arguments(scopes[0]), *(_scope_arguments(scopes[1]) if len(scopes) == 2 else _NO_SCOPE))
    _launch(q, 1, keys, scale, sink, out, max_logits, lse, plan, variant)


def attend_dense(
    q: Tensor,
    keys: PagedKeys,
    scale: float,
    causal_tokens: int,
    out: Tensor,
    lse: Tensor,
    may_split: bool,
    device: Device,
) -> None:
    batch, kv_heads, _rows, dim = q.shape
    cache, table, lengths = keys
    plan = make_dense_plan(batch * kv_heads, cdiv(keys.longest, 64), _workers(q, device), may_split)
    scope = (
        cache, _steps(cache, 0), _steps(cache, 1), cache.shape[1], cache.shape[0],
        table, table.stride(0), _steps(cache, 2), keys.longest, lengths, 1,
    )  # fmt: skip
    variant = Variant(PLAIN.value, BY_TABLE.value, dim == 576, plan.splits)
    _launch(q, causal_tokens, scope + _NO_SCOPE, scale, None, out, None, lse, plan, variant)


def _launch(
    q: Tensor,
    causal_tokens: int,
    keys: tuple[Tensor | int | None, ...],
    scale: float,
    sink: Tensor | None,
    out: Tensor,
    max_logits: Tensor | None,
    lse: Tensor,
    plan: Plan,
    variant: Variant,
) -> None:
    batch, tokens, heads, _dim = q.shape
    queries, head_tiles = batch * tokens, cdiv(heads, 64)

    # Another tensor stands in for each pointer that a call does not use, and is never accessed through it.
    partials = merges = lse
    if plan.splits:
        partials = lse.new_empty(2 * head_tiles * plan.workers, PARTIAL_SIZE.value)
        merges = lse.new_empty(min(queries, plan.workers), 3, dtype=torch.int32)
    sink_arguments = (lse, 0) if sink is None else (sink, 1)
    outputs = (out, lse, lse if max_logits is None else max_logits)

    latent_attention[(head_tiles, plan.workers)](
        q, *(stride // 8 for stride in q.stride()[:3]), tokens, heads, causal_tokens, heads // causal_tokens, *keys,
        scale, *sink_arguments, *outputs, partials, queries, plan.share, plan.overhead, merges, variant,
        num_warps=4, maxnreg=128, enable_fp_fusion=True,
    )  # fmt: skip
    if plan.splits:
        # Either way a thread has 16 loads in flight.
        parts, runs = (16, 1) if plan.workers > 4 * queries else (4, 4)
        merge_partials[(512 // (runs * RUN_CHANNELS.value), cdiv(heads, 16), merges.shape[0])](
            merges, partials, *sink_arguments, *outputs, heads, plan.workers, max_logits is not None, parts, runs,
            num_warps=4, launch_pdl=True, enable_fp_fusion=True,
        )  # fmt: skip
