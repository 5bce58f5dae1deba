"""How tokens are cut into rounds, and what a path is given; see `rounds`."""

import math
from typing import NamedTuple

from .._runtime import Operand, Options, Plan, cdiv
from .coefficients import Lines
from .ordering import order_indices
from .rounds import KEY_BLOCK, Round

SCRATCH_PER_MULTIPROCESSOR = 4 << 20


class Backward(NamedTuple):
    """What a path is given to plan. It has tokens, heads and indices, and at least one gradient to compute."""

    q: Operand
    kv: Operand  # [s_kv, d]
    indices: Operand  # [s_q, topk]
    lengths: Operand | None
    scale: float
    lines: Lines  # whose terms the path must fill
    dq: Operand  # empty unless wanted
    dkv: Operand  # likewise; float32 zeros, to add to


def cut_rounds(plan: Plan, call: Backward, head_padding: int) -> list[tuple[Round, int]]:
    """Each with its count of tokens. They reuse one scratch, and only their number is fixed in the plan."""
    (s_q, topk), heads = call.indices.shape, int(call.q.shape[1])
    ordered, counts = _order(plan, call)
    blocks, padded_heads = cdiv(topk, KEY_BLOCK.value), cdiv(heads, head_padding) * head_padding
    token_shape = (blocks, 2, padded_heads, KEY_BLOCK.value)
    budget = SCRATCH_PER_MULTIPROCESSOR * plan.device.multiprocessors
    most_tokens = max(budget // (math.prod(token_shape) * call.q.element_size()), 1)
    scratch, count = call.q.new_empty((min(most_tokens, s_q), *token_shape)), int(cdiv(s_q, most_tokens))
    rounds = []
    for number in range(count):
        first = number * most_tokens
        current = Round(first, heads, padded_heads, blocks, ordered, counts, scratch)
        rounds.append((current, most_tokens if number < count - 1 else s_q - first))
    return rounds


def _order(plan: Plan, call: Backward) -> tuple[Operand, Operand]:
    indices, (tokens, topk) = call.indices, call.indices.shape
    ordered, counts = (
        indices.new_empty((tokens, cdiv(topk, KEY_BLOCK.value), KEY_BLOCK.value)),
        indices.new_empty(tokens),
    )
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
        ordered=ordered,
        counts=counts,
        BLOCK=2048,
    )
    return ordered, counts
