"""The merge's one launch."""

from ..._runtime import Options, Plan, Strided, next_power_of_2, varying
from ..op import Call
from .kernels import merge_shards


def build(plan: Plan, call: Call) -> None:
    shards, batch, tokens, heads, _ = call.outputs.shape
    value_size = int(call.outputs.shape[4])
    plan.launch(
        merge_shards,
        (batch * tokens * heads,),
        Options(warps=1),
        outputs=Strided.of_rows(call.outputs),
        lses=varying(Strided.of(call.lses)),
        out=call.out,
        lse=call.lse,
        shards=shards,
        tokens=tokens,
        heads=heads,
        VALUE_SIZE=value_size,
        CHANNELS=next_power_of_2(value_size),
    )
