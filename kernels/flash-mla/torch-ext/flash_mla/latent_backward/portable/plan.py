"""The launches that fill a round's scratch, and that add it to kv's gradient."""

from ..._runtime import Options, Plan, Strided, next_power_of_2, varying
from ..gradients import SLABS
from ..launches import Backward, count_passes, most_heads, parts_to_fit_l2, plan_rounds, query_gradient_alone
from ..rounds import Round
from .keys import add_key_gradients
from .weights import weigh_block


def build(plan: Plan, call: Backward) -> None:
    wanted = [
        step for step, gradient in ((query_gradient_alone, call.dq), (_add_round, call.dkv)) if gradient.numel() > 0
    ]
    heads = min(max(next_power_of_2(call.q.shape[1]), 16), most_heads(plan.device))
    plan_rounds(plan, call, heads, count_passes(call, parts_to_fit_l2(call)), [_fill_round, *wanted])


def _fill_round(plan: Plan, call: Backward, current: Round, tokens: int) -> None:
    heads, blocks = min(current.padded_heads, 64), current.scratch.shape[1]
    plan.launch(
        weigh_block,
        (tokens * (current.padded_heads // heads) * blocks,),
        Options(warps=4, stages=2 if plan.device.backend == "hip" else 3),
        current=varying(current),
        scale=call.scale,
        q=Strided.of_rows(call.q),
        kv=Strided.of_rows(call.kv),
        grad=call.grad,
        coefficients=call.coefficients,
        HEAD_DIM=call.q.shape[2],
        BLOCK_HEADS=heads,
    )


def _add_round(plan: Plan, call: Backward, current: Round, tokens: int) -> None:
    heads = min(current.padded_heads, most_heads(plan.device))
    plan.launch(
        add_key_gradients,
        (tokens * (current.padded_heads // heads * SLABS.value), 1, count_passes(call, parts_to_fit_l2(call))),
        Options(warps=4, stages=1),
        current=varying(current),
        scale=call.scale,
        q=Strided.of_rows(call.q),
        grad=call.grad,
        dkv=call.dkv,
        HEAD_DIM=call.q.shape[2],
        BLOCK_HEADS=heads,
    )
