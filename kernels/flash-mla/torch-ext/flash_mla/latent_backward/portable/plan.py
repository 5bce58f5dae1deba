"""The launches that fill a round's scratch, and that add it to kv's gradient."""

from ..._runtime import Device, Operand, Options, Plan, Strided, cdiv, next_power_of_2, unaligned, varying
from ..coefficients import plan_coefficients
from ..launches import Backward, cut_rounds
from ..rounds import KEY_BLOCK, Round
from .gradients import add_key_gradients, store_query_gradient
from .weights import weigh_block

RESIDENT_BYTES = 20 << 20  # of kv's gradient: what stays in L2 while the weights stream through
MIN_BLOCKS_PER_PASS = 6  # each pass loads the queries again
_SLAB = 128


def build(plan: Plan, call: Backward) -> None:
    coefficients = plan_coefficients(plan, call.lines)
    heads = min(max(next_power_of_2(call.q.shape[1]), 16), most_heads(plan.device))
    for current, tokens in cut_rounds(plan, call, heads):
        _fill_round(plan, call, coefficients, current, tokens)
        if call.dq.numel() > 0:
            _query_gradient(plan, call, current, tokens)
        if call.dkv.numel() > 0:
            _add_round(plan, call, current, tokens)


def most_heads(device: Device) -> int:
    """How many a program of the two gradients may take."""
    return 128 if device.arch == "sm_90" else 64


def parts_to_fit_l2(call: Backward) -> int:
    """Into how many kv's gradient must be cut."""
    return max((4 * call.kv.numel() + RESIDENT_BYTES // 2) // RESIDENT_BYTES, 1)


def count_passes(call: Backward, parts: int) -> int:
    return max(min(parts, cdiv(call.indices.shape[1], KEY_BLOCK.value) // MIN_BLOCKS_PER_PASS, 16), 1)


def _query_gradient(plan: Plan, call: Backward, current: Round, tokens: int) -> None:
    device, heads = plan.device, min(current.padded_heads, most_heads(plan.device))
    # Gathering keys by index takes two stages for each of their buffers.
    stages = 5 if device.arch == "sm_90" else 2 if device.backend == "hip" else 3
    plan.launch(
        store_query_gradient,
        (tokens * (current.padded_heads // heads * 512 // _SLAB),),
        Options(warps=max(heads // 16, 4), stages=stages),
        current=varying(current),
        scale=call.scale,
        kv=Strided.of_rows(call.kv),
        dq=call.dq,
        HEAD_DIM=call.q.shape[2],
        BLOCK_HEADS=heads,
        SLAB=_SLAB,
    )


def _fill_round(plan: Plan, call: Backward, coefficients: Operand, current: Round, tokens: int) -> None:
    heads, blocks = min(current.padded_heads, 64), current.scratch.shape[1]
    plan.launch(
        weigh_block,
        (tokens * (current.padded_heads // heads) * blocks,),
        Options(warps=4, stages=2 if plan.device.backend == "hip" else 3),
        current=varying(current),
        scale=call.scale,
        q=Strided.of_rows(call.q),
        kv=Strided.of_rows(call.kv),
        grad=call.lines.grad,
        coefficients=coefficients,
        HEAD_DIM=call.q.shape[2],
        BLOCK_HEADS=heads,
    )


def _add_round(plan: Plan, call: Backward, current: Round, tokens: int) -> None:
    device, heads = plan.device, min(current.padded_heads, most_heads(plan.device))
    # Triton gives a thread four aligned neighbours even where it must add them singly, a quarter of a sector at a time.
    adds_singly = device.backend == "cuda" and device.capability < 90
    plan.launch(
        add_key_gradients,
        (tokens * (current.padded_heads // heads * 512 // _SLAB), 1, count_passes(call, parts_to_fit_l2(call))),
        Options(warps=4 if device.backend == "hip" or device.arch == "sm_90" else 8, stages=1),
        current=varying(current),
        scale=call.scale,
        q=Strided.of_rows(call.q),
        grad=call.lines.grad,
        dkv=unaligned(call.dkv) if adds_singly else call.dkv,
        SLAB=_SLAB,
        HEAD_DIM=call.q.shape[2],
        BLOCK_HEADS=heads,
    )
