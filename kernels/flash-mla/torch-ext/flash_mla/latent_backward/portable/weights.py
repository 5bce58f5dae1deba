"""The weights and slopes of a round of sparse prefill's gradients; see `rounds`."""

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ..coefficients import read_coefficients
from ..rounds import (
    KEY_BLOCK,
    Round,
    find_task,
    read_slots,
    weigh_pairs,
    weights_at,
)


@triton.jit
def weigh_block(
    current: Round,
    scale: tl.tensor,
    q: Strided,
    kv: Strided,
    grad: tl.tensor,
    coefficients: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    blocks = current.blocks
    task, block = find_task(current, tl.program_id(0) // blocks, BLOCK_HEADS), tl.program_id(0) % blocks
    if block * KEY_BLOCK >= task.count:
        return
    slots = read_slots(task, block * KEY_BLOCK + tl.arange(0, KEY_BLOCK))[:, None]
    rows, panel = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, 64)[None, :]
    head_ids = (task.first_head + rows).to(tl.int64)
    lines, live, valid = task.token * current.heads + head_ids, head_ids < current.heads, slots >= 0
    queries = address(q, (task.token, head_ids)) + panel
    grads, keys = grad + lines * 512 + panel, address(kv, (slots,)) + panel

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
    tl.store(targets, weights.to(current.scratch.dtype.element_ty))
    tl.store(targets + task.plane, slopes.to(current.scratch.dtype.element_ty))
