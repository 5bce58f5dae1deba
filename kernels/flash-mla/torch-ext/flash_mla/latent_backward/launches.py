"""How tokens are cut into rounds, and the launches that both paths make in each; see `rounds`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._runtime import Device, Operand, Options, Plan, Strided, cdiv, varying
from .gradients import SLABS, order_indices, store_query_gradient
from .rounds import KEY_BLOCK, Round

SCRATCH_PER_MULTIPROCESSOR = 4 << 20
RESIDENT_BYTES = 20 << 20  # of kv's gradient: what stays in L2 while the weights stream through
MIN_BLOCKS_PER_PASS = 6  # each pass loads the queries again


class Backward(NamedTuple):
    """What a path is given to plan. It has tokens, heads and indices, and at least one gradient to compute."""

    q: Operand
    kv: Operand  # [s_kv, d]
    indices: Operand  # [s_q, topk]
    lengths: Operand | None
    scale: float
    grad: Operand  # of `out`; contiguous and aligned
    coefficients: Operand
    dq: Operand  # empty unless wanted
    dkv: Operand  # likewise; float32 zeros, to add to


# Adds one launch for a round of so many tokens.
Step = Callable[[Plan, Backward, Round, int], None]


def most_heads(device: Device) -> int:
    """How many a program of the two gradients may take."""
    return 128 if device.arch == "sm_90" else 64


def parts_to_fit_l2(call: Backward) -> int:
    """Into how many kv's gradient must be cut."""
    return max((4 * call.kv.numel() + RESIDENT_BYTES // 2) // RESIDENT_BYTES, 1)


def count_passes(call: Backward, parts: int) -> int:
    return max(min(parts, cdiv(call.indices.shape[1], KEY_BLOCK.value) // MIN_BLOCKS_PER_PASS, 16), 1)


def plan_rounds(plan: Plan, call: Backward, head_padding: int, passes: int, steps: Sequence[Step]) -> None:
    """Every round reuses one scratch. Only their number is fixed in the plan."""
    (s_q, topk), heads = call.indices.shape, int(call.q.shape[1])
    ordered, counts = _order(plan, call, passes)
    padded_heads = cdiv(heads, head_padding) * head_padding
    token_shape = (cdiv(topk, KEY_BLOCK.value), 2, padded_heads, KEY_BLOCK.value)
    budget = SCRATCH_PER_MULTIPROCESSOR * plan.device.multiprocessors
    most_tokens = max(budget // (math.prod(token_shape) * call.q.element_size()), 1)
    scratch, rounds = call.q.new_empty((min(most_tokens, s_q), *token_shape)), int(cdiv(s_q, most_tokens))
    for number in range(rounds):
        first = number * most_tokens
        current = Round(first, heads, padded_heads, topk, ordered, counts, scratch)
        tokens = most_tokens if number < rounds - 1 else s_q - first
        for step in steps:
            step(plan, call, current, tokens)


def _order(plan: Plan, call: Backward, parts: int) -> tuple[Operand, Operand]:
    indices, (tokens, topk) = call.indices, call.indices.shape
    ordered, counts = indices.new_empty((tokens, topk)), indices.new_empty(tokens)
    plan.launch(
        order_indices,
        (tokens,),
        Options(),
        indices=indices,
        index_stride=indices.stride(0),
        topk=topk,
        lengths=indices if call.lengths is None else call.lengths,
        has_lengths=int(call.lengths is not None),
        s_kv=call.kv.shape[0],
        parts=parts,
        ordered=ordered,
        counts=counts,
        BLOCK=512,
    )
    return ordered, counts


def query_gradient_alone(plan: Plan, call: Backward, current: Round, tokens: int) -> None:
    device, heads = plan.device, min(current.padded_heads, most_heads(plan.device))
    # Gathering keys by index takes two stages for each of their buffers.
    stages = 5 if device.arch == "sm_90" else 2 if device.backend == "hip" else 3
    plan.launch(
        store_query_gradient,
        (tokens * (current.padded_heads // heads * SLABS.value),),
        Options(warps=max(heads // 16, 4), stages=stages),
        current=varying(current),
        scale=call.scale,
        kv=Strided.of_rows(call.kv),
        dq=call.dq,
        HEAD_DIM=call.q.shape[2],
        BLOCK_HEADS=heads,
    )
