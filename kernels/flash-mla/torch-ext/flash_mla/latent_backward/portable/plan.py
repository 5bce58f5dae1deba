"""The launch that fills a round's scratch."""

from ..._runtime import Options, Plan, Strided, varying
from ..launches import Backward, add_by_atomics, block_heads, plan_rounds
from ..rounds import Round
from .weights import weigh_block


def build(plan: Plan, call: Backward) -> None:
    plan_rounds(plan, call, block_heads(call, plan.device), _fill_round, add_by_atomics)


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
