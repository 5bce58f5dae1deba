"""Which calls the Hopper kernels take, and their launches."""

import math

from ..._runtime import Descriptor, Device, Operand, Options, Plan, Strided, is_aligned
from ..plans import TILE
from ..steps import Backward, Forward
from .backward import key_gradients, query_gradient
from .fetch import PAIR_LAYOUT, Described, tile_layout
from .forward import attend_tile

_TILE_LAYOUT = tile_layout(4)


def declines(call: Forward | Backward, device: Device) -> str | None:
    dim, slots = call.q.shape[3], math.prod(call.q.shape[:3])
    if dim not in (64, 128):
        return f"the head size is {dim}, not 64 or 128"
    if not slots or not call.k.numel():  # a descriptor cannot be empty
        return f"{'k' if slots else 'q'} is empty"
    if slots >= 2**30:  # its coordinates have 32 bits
        return f"q has {slots} slots in all, not under 2**30"
    return None


def build(plan: Plan, call: Forward | Backward) -> None:
    q, k, v = map(_described, (call.q, call.k, call.v))
    dim = call.q.shape[3]
    if isinstance(call, Forward):
        # Three programs to a multiprocessor, or four at the smaller head size.
        options = Options(warps=4, registers=168 if dim == 128 else 128)
        call.keys.launch(plan, attend_tile, options, q=q.rows, k=k, v=v, outputs=call.outputs, DIM=dim)
        return
    grad, (statistics, used_rows) = _described(call.grad), call.prepared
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


def _described(x: Operand) -> Described:
    """Copying costs far less than attending without TMA. Triton knows only of strides that are multiples of 16."""
    steps = [stride for size, stride in zip(x.shape[:3], x.strides, strict=False) if size > 1]
    if not is_aligned(x, 0) or any(step == 0 or step % 16 for step in steps) or x.stride(2) >= 2**30:
        x = x.clone()
    dim = x.shape[3]
    strides = [stride if size > 1 else dim for size, stride in zip(x.shape[:3], x.strides, strict=False)]
    descriptor = Descriptor(x.as_strided(x.shape, (*strides, 1)), [1, 1, TILE.value, dim], _TILE_LAYOUT)
    return Described(descriptor, Strided.of_rows(x))
