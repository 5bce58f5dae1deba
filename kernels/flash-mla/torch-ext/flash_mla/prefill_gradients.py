"""The launches of sparse prefill's gradients; `shared.rounds` has the method."""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from . import _runtime, portable
from ._runtime import cdiv
from .programs import rows_per_program
from .scope import KeyScope
from .shared.rounds import KEY_BLOCK, Round
from .shared.sparse_gradients import SLABS, add_key_gradients, fill_coefficients, order_indices, store_query_gradient

SCRATCH_PER_MULTIPROCESSOR = 4 << 20
BYTES_PER_PASS = 20 << 20  # of kv's gradient: what stays in L2 while the weights stream through
MIN_BLOCKS_PER_PASS = 6  # each pass loads the queries again


class Kernels(NamedTuple):
    block_heads: int
    head_padding: int
    fill_round: Callable[..., None]
    add_round: Callable[..., None]


def count_passes(gradient_bytes: int, blocks: int) -> int:
    return max(min(round(gradient_bytes / BYTES_PER_PASS), blocks // MIN_BLOCKS_PER_PASS, 16), 1)


def _add_round(
    heads: int, current: Round, tokens: int, passes: int, scale: float, q: Tensor, grad: Tensor, dkv: Tensor
) -> None:
    add_key_gradients[(tokens * (current.padded_heads // heads) * SLABS.value, passes)](
        *current, scale, q, *q.stride()[:2], grad, dkv, q.shape[2], heads,
        num_warps=4, num_stages=1, enable_fp_fusion=True,
    )  # fmt: skip


def _choose_kernels(q: Tensor, scope: KeyScope, device: _runtime.Device) -> Kernels:
    heads = min(max(next_power_of_2(q.shape[1]), 16), 128 if device.arch == "sm_90" else 64)
    add_round = partial(_add_round, heads)
    if _runtime.hopper_allowed(device):
        from . import hopper

        if hopper.can_attend(q.unsqueeze(1), (scope,)):
            return Kernels(heads, max(heads, 64), hopper.fill_round, hopper.add_round if heads == 128 else add_round)
    return Kernels(heads, heads, portable.fill_round, add_round)


def _order(scope: KeyScope, parts: int) -> tuple[Tensor, Tensor]:
    kv, indices, lengths = scope
    tokens, _, topk = indices.shape
    ordered, counts = indices.new_empty((tokens, topk)), indices.new_empty(tokens)
    order_indices[(tokens,)](
        indices, indices.stride(0), topk, indices if lengths is None else lengths, int(lengths is not None),
        len(kv), parts, ordered, counts, BLOCK=512, enable_fp_fusion=True,
    )  # fmt: skip
    return ordered, counts


def differentiate(
    q: Tensor,
    scope: KeyScope,
    scale: float,
    sink: Tensor | None,
    out: Tensor,
    lse: Tensor,
    grad: Tensor,
    lse_grad: Tensor,
    dq: Tensor,
    dkv: Tensor,
) -> Tensor:
    """Fill `dq` and add to the float32 `dkv`, unless they are empty; return the sink's gradient."""
    device = _runtime.describe_device(q.device)
    (s_q, heads, head_dim), kv, topk = q.shape, scope.cache, scope.indices.shape[2]
    if q.numel() == 0:
        return lse.new_zeros(heads)
    coefficients, sink_terms = lse.new_empty((s_q, heads, 3)), torch.empty_like(lse)
    lines = rows_per_program(4, device)
    fill_coefficients[(cdiv(lse.numel(), lines),)](
        grad, out, lse, lse_grad.contiguous(), lse if sink is None else sink, int(sink is not None),
        lse.numel(), heads, coefficients, sink_terms, BLOCK_LINES=lines, enable_fp_fusion=True,
    )  # fmt: skip
    if topk == 0 or dq.numel() + dkv.numel() == 0:
        dq.zero_()
        return sink_terms.sum(0)

    kernels, blocks = _choose_kernels(q, scope, device), cdiv(topk, KEY_BLOCK.value)
    passes = count_passes(4 * kv.numel(), blocks)
    ordered, counts = _order(scope, passes)
    padded_heads = cdiv(heads, kernels.head_padding) * kernels.head_padding
    token_shape = (blocks, 2, padded_heads, KEY_BLOCK.value)
    most_tokens = SCRATCH_PER_MULTIPROCESSOR * device.multiprocessors // (math.prod(token_shape) * q.element_size())
    scratch = q.new_empty((min(max(most_tokens, 1), s_q), *token_shape))
    # Gathering keys by index takes two stages for each of their buffers.
    stages = 5 if device.arch == "sm_90" else 2 if device.backend == "hip" else 3
    for first in range(0, s_q, len(scratch)):
        current = Round(first, heads, padded_heads, topk, ordered, counts, scratch)
        tokens = min(len(scratch), s_q - first)
        kernels.fill_round(current, tokens, scale, q, kv, grad, coefficients, device)
        if dq.numel() > 0:
            store_query_gradient[(tokens * (padded_heads // kernels.block_heads) * SLABS.value,)](
                *current, scale, kv, kv.stride(0), dq, head_dim, kernels.block_heads,
                num_warps=max(kernels.block_heads // 16, 4), num_stages=stages, enable_fp_fusion=True,
            )  # fmt: skip
        if dkv.numel() > 0:
            kernels.add_round(current, tokens, passes, scale, q, grad, dkv)
    return sink_terms.sum(0)
