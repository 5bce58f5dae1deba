"""Attention of one tile of heads to a run of one request's tokens, by online softmax."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ..arguments import Inputs
from ..fp8 import by_bits
from ..schedule import TILE_HEADS, heads_of
from ..scores import LOG2E, apply_mask, finite_shift, heat_of, read_factor, read_mask, scores_of


class Form(NamedTuple):
    """What the loop is compiled for. Keys are read as two powers of two, so that 576 does not pad to 1024."""

    dim: int
    value_dim: int
    lead_channels: int
    rest_channels: int  # 0 if the lead covers `dim`
    value_channels: int
    tokens: int  # in one step
    kv_format: str
    converts_fp8: bool  # whether the GPU has an instruction that widens e4m3
    packs_fp8: bool  # if not, whether it runs `by_bits`
    lead_is_value: bool
    has_cap: bool
    alignment: int  # of rows, in bytes. Triton sees only whether a stride is a multiple of 16 elements


@triton.jit
def _widen(codes: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """FP8 bytes to float16, which holds every value."""
    if FORM.kv_format == "e4m3" and FORM.converts_fp8:
        values = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    elif FORM.kv_format == "e5m2":
        values = (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True)
    else:
        # With its fields moved to float16's places, a code is off by the difference in exponent bias.
        bits = codes.to(tl.int32)
        is_nan = (bits & 0x7F) == 0x7F if FORM.kv_format == "e4m3" else bits == 0x80
        moved = tl.where(is_nan, 0x7E00, (bits & 0x7F) << 7 | (bits & 0x80) << 8)
        values = moved.to(tl.uint16).to(tl.float16, bitcast=True) * (256.0 if FORM.kv_format == "e4m3" else 128.0)
    return values


@triton.jit
def _read(
    rows: tl.tensor, valid: tl.tensor, START: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr, FORM: tl.constexpr
) -> tl.tensor:
    channel = START + tl.arange(0, WIDTH)[None, :]
    ALIGNMENT: tl.constexpr = FORM.alignment
    pointers = tl.multiple_of(rows + channel, (ALIGNMENT, ALIGNMENT))
    return tl.load(pointers, valid if START + WIDTH <= DIM else valid & (channel < DIM), 0)


@triton.jit
def _as_query_type(x: tl.tensor, q: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    if FORM.kv_format == "e4m3" and FORM.packs_fp8:
        TO_BFLOAT16: tl.constexpr = q.dtype == tl.bfloat16
        PTX: tl.constexpr = by_bits("e4m3", TO_BFLOAT16, True)
        x = tl.inline_asm_elementwise(PTX, "=r,=r,r", [x], tl.bfloat16 if TO_BFLOAT16 else tl.float16, True, 4)
    elif FORM.kv_format != "":
        x = _widen(x, FORM)
    return x.to(q.dtype)


@triton.jit
def attend(
    inputs: Inputs,
    aux: Strided,
    aux_length: tl.tensor,
    tile: tl.tensor,
    request: tl.tensor,
    begin: tl.tensor,
    length: tl.tensor,
    first: tl.tensor,
    last: tl.tensor,
    SCORE_MOD: tl.constexpr,
    FORM: tl.constexpr,
) -> Any:
    """The normalised output [16, channels] and log-sum-exp [16, 1] over tokens `first` to `last`."""
    LEAD: tl.constexpr = FORM.lead_channels
    REST: tl.constexpr = FORM.rest_channels
    CHANNELS: tl.constexpr = FORM.value_channels
    kv_head, first_head, heads = heads_of(tile, inputs.group, TILE_HEADS)
    row = tl.arange(0, TILE_HEADS)[:, None]
    head, real = first_head + row, row < heads
    q = _read(address(inputs.q, (request, head)), real, 0, LEAD, FORM.dim, FORM)
    if REST > 0:
        q_rest = _read(address(inputs.q, (request, head)), real, LEAD, REST, FORM.dim, FORM)
    k_factor, heat = read_factor(inputs.k_factor), heat_of(inputs, length)

    top = tl.full((TILE_HEADS, 1), float("-inf"), tl.float32)
    total = tl.zeros((TILE_HEADS, 1), tl.float32)
    out = tl.zeros((TILE_HEADS, CHANNELS), tl.float32)
    for start in range(first, last, FORM.tokens):
        token = start + tl.arange(0, FORM.tokens)
        valid = token < last
        if inputs.indices is None:
            place = (token[:, None], kv_head, request // inputs.queries)
        else:
            place = (tl.load(inputs.indices + begin + token, valid, 0)[:, None], kv_head)
        keys = address(inputs.k, place)
        k = _as_query_type(_read(keys, valid[:, None], 0, LEAD, FORM.dim, FORM), q, FORM)
        products = tl.dot(q, tl.trans(k), input_precision="ieee")
        if REST > 0:
            k_rest = _as_query_type(_read(keys, valid[:, None], LEAD, REST, FORM.dim, FORM), q, FORM)
            products = tl.dot(q_rest, tl.trans(k_rest), products, input_precision="ieee")
        scores = scores_of(inputs, products, k_factor, heat, FORM.has_cap)
        if SCORE_MOD is not None:
            kv_pos, q_idx, mask = token[None, :], request.to(tl.int64), real & valid[None, :]
            scores = SCORE_MOD(
                scores, length - 1, kv_pos, q_idx, head, mask, aux.data, aux.strides[0], aux.strides[1], aux_length
            )
        if inputs.mask is not None:
            entries = read_mask(inputs, request, token[None, :], valid[None, :], tl.where(real, head, first_head))
            scores = apply_mask(scores, entries, 1.0)
        scores = tl.where(valid[None, :], scores, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 1, keep_dims=True))
        shift = finite_shift(new_top)
        decay, weights = tl.exp2((top - shift) * LOG2E), tl.exp2((scores - shift) * LOG2E)
        top = new_top
        total = total * decay + tl.sum(weights, 1, keep_dims=True)
        if FORM.lead_is_value:
            v = k
        else:
            v = _read(address(inputs.v, place), valid[:, None], 0, CHANNELS, FORM.value_dim, FORM)
            v = _as_query_type(v, q, FORM)
        out = tl.dot(weights.to(q.dtype), v, out * decay, input_precision="ieee")
    total = tl.where(total == 0.0, 1.0, total)
    return out * (1.0 / total), top + tl.log(total)
