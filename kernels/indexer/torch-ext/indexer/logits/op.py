"""The logits' calls: their checks, outputs, launches and registered ops."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import (
    AnyTensor,
    Operand,
    Operation,
    Options,
    Paths,
    Plan,
    Strided,
    cdiv,
    check_integer,
    check_strided,
    checked_flag,
)
from .checks import FP8, check_flat, check_paged
from .ranges import clean_rows
from .scoring import Form, Ranges, Scoring

_PATHS = Paths(__package__, "hopper", "ampere", "portable")
_ROW_ALIGNMENT = 256  # columns
_CLEANED_AT_ONCE = 1024


class Flat(NamedTuple):
    q: AnyTensor
    keys: AnyTensor
    scales: AnyTensor
    weights: AnyTensor
    starts: AnyTensor
    ends: AnyTensor
    cleans: bool
    max_seqlen_k: int


class Paged(NamedTuple):
    q: AnyTensor
    kv_cache: AnyTensor
    weights: AnyTensor
    context_lens: AnyTensor
    block_table: AnyTensor
    max_context_len: int
    cleans: bool
    schedule_meta: AnyTensor | None = None
    indices: AnyTensor | None = None


def add_flat_logits(
    plan: Plan,
    q: Operand,
    keys: Operand,
    scales: Operand | None,
    weights: Operand,
    starts: Operand,
    ends: Operand,
    out: Operand,
    *,
    shifts: bool = False,
    cleans: bool = False,
) -> None:
    """Fill float32 `out` [rows, columns] from inputs that passed `check_flat`, or from slices of their rows.

    A row's keys are those from `max(start, 0)` up to `min(end, keys)` that have a column. If it `shifts`, the first is
    in column 0. Unless it `cleans`, nothing else is written. It allocates nothing.
    """
    scales = None if scales is None else scales[None]
    call = Scoring(q[None], weights[None], keys[None], scales, None, starts[None], ends[None], out[None], shifts)
    _add_launches(plan, call, cleans)


def add_paged_logits(
    plan: Plan,
    q: Operand,
    kv_cache: Operand,
    weights: Operand,
    context_lens: Operand,
    block_table: Operand | None,
    out: Operand,
    *,
    starts: Operand | None = None,
    shifts: bool = False,
    cleans: bool = False,
) -> None:
    """Likewise for `check_paged`, into `out` [batch * tokens, columns]. `starts` is int32 [batch, tokens].

    Without a table, each request has the page of its own number.
    """
    batch, tokens, _, channels = q.shape
    keys, scales = _split_pages(kv_cache, channels) if q.dtype in FP8 else (kv_cache, None)
    weights, out = (
        x.as_strided((batch, tokens, x.shape[1]), (tokens * x.stride(0), *x.strides)) for x in (weights, out)
    )
    _add_launches(plan, Scoring(q, weights, keys, scales, block_table, starts, context_lens, out, shifts), cleans)


def _split_pages(cache: Operand, channels: int) -> tuple[Operand, Operand]:
    pages, page_size, _, key_bytes = cache.shape
    page_bytes = page_size * key_bytes
    flat = cache.as_strided((pages, page_bytes), (cache.stride(0) if pages > 1 else page_bytes, 1))
    keys = flat.as_strided((pages, page_size, channels), (flat.stride(0), channels, 1))
    return keys.view(*FP8), flat[:, page_size * channels :].view(torch.float32)


def _add_launches(plan: Plan, call: Scoring, cleans: bool) -> None:
    rows, columns = call.q.shape[0] * call.q.shape[1], call.out.shape[2]
    if rows == 0 or columns == 0:
        return
    if call.key_count > 0:
        _PATHS.build(plan, call)
    if cleans:
        parts = 1 + 16 * plan.device.multiprocessors // rows
        plan.launch(
            clean_rows,
            (rows, parts),
            Options(),
            ranges=Ranges.of(call),
            out=Strided.of_rows(call.out),
            FORM=Form.of(call)._replace(heads=0, channels=0, has_table=False, page_size=0),
            COLUMNS=_CLEANED_AT_ONCE,
        )


def _new_logits(q: AnyTensor, rows: Any, columns: Any) -> AnyTensor:
    padded = cdiv(columns, _ROW_ALIGNMENT) * _ROW_ALIGNMENT
    return q.new_empty((rows, padded), dtype=torch.float32).as_strided((rows, columns), (padded, 1))


def _check_flat_call(call: Flat) -> bool:
    """Return whether it cleans."""
    check_flat(*call[:6])
    check_integer("max_seqlen_k", call.max_seqlen_k, least=0)
    return checked_flag("clean_logits", call.cleans)


def _new_flat_logits(call: Flat) -> AnyTensor:
    return _new_logits(call.q, call.q.shape[0], call.max_seqlen_k if call.max_seqlen_k > 0 else call.keys.shape[0])


def _plan_flat(plan: Plan, call: Flat) -> Operand:
    cleans = _check_flat_call(call)
    out = _new_flat_logits(call)
    add_flat_logits(plan, *call[:6], out, shifts=bool(call.max_seqlen_k > 0), cleans=cleans)
    return out


def _trace_flat(call: Flat) -> Tensor:
    cleans = _check_flat_call(call)
    codes = call.q.view(torch.uint8), call.keys.view(torch.uint8)
    floats = call.scales.detach(), call.weights.detach()
    return ops.mqa_logits.default(*codes, *floats, call.starts, call.ends, cleans, call.max_seqlen_k)


def _check_paged_call(call: Paged) -> bool:
    if call.block_table is None:
        raise TypeError("block_table must be a tensor, got None")
    check_paged(*call[:5])
    check_integer("max_context_len", call.max_context_len, least=0)
    if call.schedule_meta is not None:
        check_strided("schedule_meta", call.schedule_meta, ("num_sms + 1", 2), (torch.int32,), call.q.device)
    if call.indices is not None:
        check_strided("indices", call.indices, (call.q.shape[0],), (torch.int32,), call.q.device)
    return checked_flag("clean_logits", call.cleans)


def _plan_paged(plan: Plan, call: Paged) -> Operand:
    cleans = _check_paged_call(call)
    out = _new_logits(call.q, call.weights.shape[0], call.max_context_len)
    add_paged_logits(plan, *call[:5], out, cleans=cleans)
    return out


def _trace_paged(call: Paged) -> Tensor:
    cleans = _check_paged_call(call)
    codes = call.q.view(torch.uint8)
    return ops.paged_mqa_logits.default(codes, call.kv_cache, call.weights.detach(), *call[3:6], cleans)


FLAT = Operation(Flat, _plan_flat, _trace_flat, growing=Flat._fields)
PAGED = Operation(Paged, _plan_paged, _trace_paged, growing=("kv_cache", "block_table", "max_context_len"))

torch.library.define(
    add_op_namespace_prefix("mqa_logits"),
    "(Tensor q, Tensor keys, Tensor scales, Tensor weights, Tensor starts, Tensor ends, bool cleans,"
    " SymInt max_seqlen_k) -> Tensor",
)
torch.library.define(
    add_op_namespace_prefix("paged_mqa_logits"),
    "(Tensor q, Tensor kv_cache, Tensor weights, Tensor context_lens, Tensor block_table, SymInt max_context_len,"
    " bool cleans) -> Tensor",
)


@torch.library.impl(add_op_namespace_prefix("mqa_logits"), "default")
def _flat(q: Tensor, keys: Tensor, *others: Any) -> Tensor:
    return FLAT.run(Flat(q.view(*FP8), keys.view(*FP8), *others))


@torch.library.register_fake(add_op_namespace_prefix("mqa_logits"))
def _fake_flat(*arguments: Any) -> Tensor:
    return _new_flat_logits(Flat(*arguments))


@torch.library.impl(add_op_namespace_prefix("paged_mqa_logits"), "default")
def _paged(q: Tensor, *others: Any) -> Tensor:
    return PAGED.run(Paged(q.view(*FP8), *others))


@torch.library.register_fake(add_op_namespace_prefix("paged_mqa_logits"))
def _fake_paged(*arguments: Any) -> Tensor:
    call = Paged(*arguments)
    return _new_logits(call.q, call.weights.shape[0], call.max_context_len)
