"""A call as the kernels receive it."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from .._runtime import Operand, Strided, cdiv, is_aligned, next_power_of_2, unaligned, varying
from .call import Call
from .schedule import Tiling


class Inputs(NamedTuple):
    q: Strided
    k: Strided  # a dense cache has a third stride, between sequences
    v: Strided
    indptr: Any  # or, for a dense cache, the length of every request
    indices: Any  # None for a dense cache
    group: Any  # query heads for each KV head
    scale: Any
    k_factor: Any  # a pointer to one more factor of the scale, or None
    cap: Any
    temperature: Any  # 1 / log2(xai_temperature_len), or 0
    queries: Any = None  # the requests that share each sequence of a dense cache
    mask: Any = None  # strided by sequence, query, token and, if they differ in it, head


class Outputs(NamedTuple):
    out: Strided
    logits: Strided  # attn_logits at split 0
    lse: Strided  # attn_lse, likewise
    split_stride: Any  # of attn_lse; attn_logits' is Dv times it
    splits: Any
    sinks: Any
    has_sinks: Any  # flags are floats, on which Triton never specialises
    lse_counts_sink: Any
    v_scale: Any
    v_factor: Any  # like `Inputs.k_factor`
    lse_out: Any  # this and the next two are strided by request, or None
    gate: Any
    gate_sinks: Any


class Partials(NamedTuple):
    """Lean's scratch. It has a row for each program."""

    logs: Any
    records: Any  # of requests that are left unfinished; see `results`
    outputs: Any


def channels_for(dim: int) -> int:
    return next_power_of_2(max(dim, 16))


def caches_of(call: Call) -> tuple[Operand, ...]:
    return (call.operands.k,) if call.values_from_keys else (call.operands.k, call.operands.v)


def alignment_of(call: Call, tensors: Sequence[Operand] = ()) -> int:
    """The most bytes, up to 16, on a multiple of which every row starts: by default, of queries, keys and values."""
    tensors = tensors or (call.operands.q, *caches_of(call))
    between = call.dense[1:3] if call.dense else ()
    alignment = 16
    for x in tensors:
        while not is_aligned(x, 0, alignment):
            alignment //= 2
        steps = [stride for size, stride in zip(x.shape[:2], x.strides, strict=False) if stride % 16 and size > 1]
        # A plan already watches whether a stride is a multiple of 16, so only the others add to its guards.
        for stride in steps + [stride for stride in between if stride % 16]:
            while stride * x.element_size() % alignment:
                alignment //= 2
    return alignment


def count_tiles(call: Call, tiling: Tiling) -> int:
    return call.operands.k.shape[1] // tiling.kv_heads * cdiv(call.group * tiling.kv_heads, tiling.heads)


def inputs_of(call: Call) -> Inputs:
    given = call.operands
    inputs = Inputs(
        q=Strided.of_rows(given.q),
        k=Strided.of_rows(given.k),
        v=Strided.of_rows(given.k if call.values_from_keys else given.v),
        indptr=given.kv_indptr,
        indices=given.kv_indices,
        group=call.group,
        scale=given.scale,
        k_factor=unaligned(given.k_factor),
        cap=given.logit_cap,
        temperature=1 / math.log2(given.temperature_len) if given.temperature_len > 0 else 0.0,
    )
    if call.dense is None:
        return inputs
    queries, k_stride, v_stride, mask = call.dense
    return inputs._replace(
        k=Strided(given.k, (*inputs.k.strides, k_stride)),
        v=Strided(given.v, (*inputs.v.strides, v_stride)),
        indptr=varying(given.k.shape[0]),
        queries=queries,
        mask=None if mask is None else _broadcast_mask(mask),
    )


def _broadcast_mask(mask: Operand) -> Strided:
    """Its rows are as long as the cache, so they keep no alignment from one step to the next."""
    sequence, head, query = (varying(mask.strides[dim] if mask.shape[dim] > 1 else 0) for dim in range(3))
    strides = (sequence, query, mask.strides[3], head)
    entries = mask.view(torch.uint8) if mask.dtype == torch.bool else mask
    return Strided(unaligned(entries), strides if mask.shape[1] > 1 else strides[:3])


def outputs_of(call: Call) -> Outputs:
    logits, sinks, gate = call.attn_logits, call.operands.sinks, call.gate
    row_stride, head_stride, split_stride = (stride // call.out.shape[2] for stride in logits.strides[:3])
    return Outputs(
        out=Strided.of_rows(call.out),
        logits=Strided(logits, logits.strides[:2]),
        lse=Strided(call.attn_lse, (row_stride, head_stride)),
        split_stride=split_stride,
        splits=logits.shape[2],
        # Without sinks another tensor stands in and is never read, so that no new variant is compiled.
        sinks=call.attn_lse if sinks is None else sinks,
        has_sinks=float(sinks is not None),
        lse_counts_sink=float(call.lse_counts_sink),
        v_scale=call.operands.v_scale,
        v_factor=unaligned(call.operands.v_factor),
        lse_out=None if call.lse_out is None else _by_head(call.lse_out),
        gate=None if gate is None else Strided.of_rows(gate.logits),
        gate_sinks=None if gate is None else _by_head(gate.sinks),
    )


def _by_head(x: Operand) -> Strided:
    """A thread touches one element of it, so its alignment is worth no variant."""
    return Strided(unaligned(x), (varying(x.strides[0]),))
