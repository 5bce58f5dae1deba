"""Which calls the Hopper kernels take, and their launches."""

import math

from ..._runtime import Descriptor, Device, Operand, Options, Plan
from ...rows import Rows
from ..plans import TILE
from ..steps import Backward, Forward
from .aligning import aligned
from .backward import key_gradients, query_gradient
from .fetch import PAIR_LAYOUT, Described, tile_layout, width_of
from .forward import attend_tile

_TILE_LAYOUT = tile_layout(4)


def declines(call: Forward | Backward, device: Device) -> str | None:
    slots = math.prod(call.q.shape[:3])
    if not slots or not call.k.numel():  # a descriptor cannot be empty
        return f"{'k' if slots else 'q'} is empty"
    if slots >= 2**30:  # its coordinates have 32 bits
        return f"q has {slots} slots in all, not under 2**30"
    return None


def build(plan: Plan, call: Forward | Backward) -> None:
    dim, reads = call.q.shape[3], call.tiles_met * call.q.shape[2] // call.k.shape[2]
    k, v = (_described(plan, x, 0 if call.keys is None else reads) for x in (call.k, call.v))
    if isinstance(call, Forward):
        # Three programs to a multiprocessor, or four at the smaller head size.
        options = Options(warps=4, registers=168 if dim > 64 else 128)
        call.keys.launch(plan, attend_tile, options, q=Rows.of(call.q), k=k, v=v, outputs=call.outputs, DIM=dim)
        return
    q, grad = (_described(plan, x, 0 if call.queries is None else call.tiles_met) for x in (call.q, call.grad))
    statistics, used_rows = call.prepared
    if call.queries is not None:
        call.queries.launch(
            plan,
            key_gradients,
            Options(warps=4),
            k=k.rows,
            v=v.rows,
            q=q,
            grad=grad,
            statistics_descriptor=Descriptor(statistics, [2 * TILE.value], PAIR_LAYOUT.value),
            statistics=statistics,
            query_slots=call.q.shape[2],
            sizes=call.sizes,
            dk=call.dk,
            dv=call.dv,
            DIM=dim,
        )
    if call.keys is not None:
        call.keys.launch(
            plan,
            query_gradient,
            Options(warps=4),
            q=q.rows,
            grad=grad.rows,
            k=k,
            v=v,
            statistics=statistics,
            used_rows=used_rows,
            dq=call.dq,
            DIM=dim,
        )


def _described(plan: Plan, x: Operand, reads: int) -> Described:
    channels, x = x.shape[3], aligned(plan, x, reads)
    dim = x.shape[3]
    strides = [stride if size > 1 else dim for size, stride in zip(x.shape[:3], x.strides, strict=False)]
    descriptor = Descriptor(x.as_strided(x.shape, (*strides, 1)), [1, 1, TILE.value, width_of(dim)], _TILE_LAYOUT)
    return Described(descriptor, Rows.of(x[..., :channels]))
