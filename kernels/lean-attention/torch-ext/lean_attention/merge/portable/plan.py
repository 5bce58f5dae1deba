"""The merge's one launch."""

from ..._runtime import Options, Plan, Strided, next_power_of_2, varying
from ..op import Call
from .kernels import merge_shards


def build(plan: Plan, call: Call) -> None:
    shards, batch, heads, _ = call.outputs.shape
    value_size = int(call.outputs.shape[3])
    plan.launch(
        merge_shards,
        (batch * heads,),
        Options(warps=1),
        outputs=Strided.of_rows(call.outputs),
        lses=varying(Strided(call.lses, call.lses.strides[:2])),
        out=call.out,
        lse=call.lse,
        shards=shards,
        heads=heads,
        VALUE_SIZE=value_size,
        CHANNELS=next_power_of_2(value_size),
    )
