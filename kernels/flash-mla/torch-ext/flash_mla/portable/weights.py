"""The weights and slopes of a round of sparse prefill's gradients; see `shared.rounds`."""

import triton
import triton.language as tl
from torch import Tensor

from .._runtime import Device
from ..shared.rounds import (
    KEY_BLOCK,
    ROUND_VARIABLES,
    Round,
    find_task,
    read_coefficients,
    read_slots,
    weigh_pairs,
    weights_at,
)


def fill_round(
    current: Round, tokens: int, scale: float, q: Tensor, kv: Tensor, grad: Tensor, coefficients: Tensor, device: Device
) -> None:
    heads = min(current.padded_heads, 64)
    weigh_block[(tokens * (current.padded_heads // heads) * current.scratch.shape[1],)](
        *current, scale, q, *q.stride()[:2], kv, kv.stride(0), grad, coefficients, q.shape[2], heads,
        num_warps=4, num_stages=2 if device.backend == "hip" else 3, enable_fp_fusion=True,
    )  # fmt: skip


@triton.jit(do_not_specialize=ROUND_VARIABLES)
def weigh_block(
    first: tl.tensor, heads: tl.tensor, padded_heads: tl.tensor, topk: tl.tensor, ordered: tl.tensor,
    counts: tl.tensor, scratch: tl.tensor, scale: tl.tensor,
    q: tl.tensor, q_token_stride: tl.tensor, q_head_stride: tl.tensor, kv: tl.tensor, kv_stride: tl.tensor,
    grad: tl.tensor, coefficients: tl.tensor, HEAD_DIM: tl.constexpr, BLOCK_HEADS: tl.constexpr,
) -> None:  # fmt: skip
    current = Round(first, heads, padded_heads, topk, ordered, counts, scratch)
    blocks = tl.cdiv(topk, KEY_BLOCK)
    task, block = find_task(current, tl.program_id(0) // blocks, BLOCK_HEADS), tl.program_id(0) % blocks
    if block * KEY_BLOCK >= task.count:
        return
    slots = read_slots(task, block * KEY_BLOCK + tl.arange(0, KEY_BLOCK))[:, None]
    rows, panel = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, 64)[None, :]
    head_ids = (task.first_head + rows).to(tl.int64)
    lines, live, valid = task.token * heads + head_ids, head_ids < heads, slots >= 0
    queries = q + task.token * q_token_stride + head_ids * q_head_stride + panel
    grads, keys = grad + lines * 512 + panel, kv + slots.to(tl.int64) * kv_stride + panel

    dots = tl.zeros((BLOCK_HEADS, KEY_BLOCK), tl.float32)
    products = tl.zeros((BLOCK_HEADS, KEY_BLOCK), tl.float32)
    for channel in range(0, 512, 64):
        values = tl.trans(tl.load(keys + channel, valid, 0.0))
        dots = tl.dot(tl.load(queries + channel, live, 0.0), values, dots)
        products = tl.dot(tl.load(grads + channel, live, 0.0), values, products)
    if HEAD_DIM == 576:
        dots = tl.dot(tl.load(queries + 512, live, 0.0), tl.trans(tl.load(keys + 512, valid, 0.0)), dots)

    weights, slopes = weigh_pairs(dots, products, scale, read_coefficients(coefficients, lines, live))
    targets = weights_at(task, block) + rows * KEY_BLOCK + tl.arange(0, KEY_BLOCK)[None, :]
    tl.store(targets, weights.to(scratch.dtype.element_ty))
    tl.store(targets + task.plane, slopes.to(scratch.dtype.element_ty))
