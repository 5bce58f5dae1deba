"""A call as the kernels receive it."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..call import Call


class Strided(NamedTuple):
    """A tensor of three dimensions, the last contiguous."""

    data: Any
    row_stride: Any
    head_stride: Any


class Inputs(NamedTuple):
    q: Strided
    k: Strided
    v: Strided
    indptr: Any
    indices: Any
    group: Any  # query heads for each KV head
    scale: Any
    cap: Any
    temperature: Any  # 1 / log2(xai_temperature_len), or 0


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


def strided(tensor: Tensor) -> Strided:
    return Strided(tensor, tensor.stride(0), tensor.stride(1))


def inputs_of(call: Call) -> Inputs:
    length = call.temperature_len
    temperature = 1 / math.log2(length) if length > 0 else 0.0
    return Inputs(
        strided(call.q), strided(call.k), strided(call.k if call.values_from_keys else call.v),
        call.kv_indptr, call.kv_indices, call.q.shape[1] // call.k.shape[1], call.scale, call.logit_cap, temperature,
    )  # fmt: skip


def outputs_of(call: Call, attn_logits: Tensor, attn_lse: Tensor, lse_counts_sink: bool) -> Outputs:
    row_stride, head_stride, split_stride = (stride // call.out.shape[2] for stride in attn_logits.stride()[:3])
    # Without sinks another tensor stands in and is never read, so that no new variant is compiled.
    sinks = attn_lse if call.sinks is None else call.sinks
    return Outputs(
        strided(call.out), strided(attn_logits), Strided(attn_lse, row_stride, head_stride), split_stride,
        attn_logits.shape[2], sinks, float(call.sinks is not None), float(lse_counts_sink), call.v_scale,
    )  # fmt: skip


class Partials(NamedTuple):
    """Lean's scratch. A program's first record is a request, its second a tile, its third a number of followers."""

    logs: Any
    records: Any
    outputs: Any


def partials_of(logs: Tensor, records: Tensor, outputs: Tensor) -> Partials:
    return Partials(logs, records.view(torch.int32), outputs)
