"""Turn a checked attention call into launches, on the best path for it."""

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from . import _runtime
from .portable import launch as portable
from .selection import Selection, transposed_mask
from .shared.plan import TILE, plan_keys, plan_queries
from .shared.prepare import prepare_tiles
from .shared.slabs import Bound, run_in_slabs
from .shared.strided import strided
from .shared.tiles import Gradient, Outputs


class Prepared(NamedTuple):
    grad: Tensor  # in the inputs' precision
    statistics: Tensor  # for each query slot: its log-sum-exp, and the dot product of its output and `grad`
    used_rows: Tensor  # for each tile: one past its last row with a gradient
    coarse_gradient: Tensor | None


def _choose_path(q: Tensor, k: Tensor) -> ModuleType:
    if _runtime.hopper_allowed(_runtime.describe_device(q.device)):
        from .hopper import launch as hopper

        if hopper.can_attend(q, k):
            return hopper
    return portable


def _given(tensor: Tensor | None, stand_in: Tensor) -> Tensor:
    """A stand-in is never touched, and saves compiling a variant without the tensor."""
    return stand_in if tensor is None else tensor


def _key_planner(selection: Selection, sizes: Tensor) -> Bound:
    return Bound(plan_keys, (*selection, sizes, selection.indices.shape[3]), {"num_warps": 1})


def attend(
    q: Tensor, k: Tensor, v: Tensor, selection: Selection, sizes: Tensor, block: int, lse: Tensor,
    sparse: Tensor | None, mixed: Tensor | None = None, coarse: Tensor | None = None, gate: Tensor | None = None,
) -> None:  # fmt: skip
    """Fill `lse`, and whichever are given of `sparse` and `mixed`, which is `sparse + coarse * gate`."""
    path = _choose_path(q, k)
    if not q.numel():
        return
    outputs = Outputs(
        lse, strided(_given(sparse, q)), strided(_given(mixed, q)), _given(coarse, q), strided(_given(gate, q)),
        float(sparse is not None), float(mixed is not None), float(gate is not None),
    )  # fmt: skip
    with torch.cuda.device_of(q):
        attention = path.attention(q, k, v, outputs)
        run_in_slabs(_key_planner(selection, sizes), attention, q, block, selection.indices.shape[3])


def prepare_backward(
    grad: Tensor, sparse: Tensor, lse: Tensor, block: int,
    coarse: Tensor | None = None, gate: Tensor | None = None, gate_gradient: Tensor | None = None,
) -> Prepared:  # fmt: skip
    """Also fills `gate_gradient`, if it is given."""
    batch, heads, slots, dim = grad.shape
    tiles = slots // TILE.value
    statistics = lse.new_empty(2 * lse.numel())
    used_rows = lse.new_empty(batch * heads * tiles, dtype=torch.int32)
    coarse_gradient = None if coarse is None else lse.new_empty(coarse.shape)
    rows = strided(grad)
    if grad.numel():
        with torch.cuda.device_of(grad):
            prepare_tiles[(batch * heads * slots // block,)](
                rows, strided(sparse), lse, statistics, used_rows, _given(coarse, sparse), _given(coarse_gradient, lse),
                strided(_given(gate, sparse)), strided(_given(gate_gradient, sparse)),
                float(coarse is not None), float(gate is not None), float(gate_gradient is not None),
                heads, tiles, block // TILE.value, dim, next_power_of_2(dim), num_stages=1, enable_fp_fusion=True,
            )  # fmt: skip
    return Prepared(rows.data.to(sparse.dtype), statistics, used_rows, coarse_gradient)


def attend_backward(
    q: Tensor, k: Tensor, v: Tensor, selection: Selection, sizes: Tensor, block: int, prepared: Prepared,
    dq: Tensor, dk: Tensor, dv: Tensor, pooled: Sequence[Tensor] | None = None,
) -> None:  # fmt: skip
    """Fill the gradients. Each row of the three `pooled` tensors is added to all slots of its block."""
    path = _choose_path(q, k)
    results = [
        Gradient(strided(result), _given(rows, result), float(rows is not None))
        for result, rows in zip((dq, dk, dv), pooled or (None, None, None), strict=True)
    ]
    query_blocks, key_blocks = q.shape[2] // block, len(sizes)
    with torch.cuda.device_of(q):
        for_queries, for_keys = path.gradients(
            q, k, v, prepared.grad, prepared.statistics, prepared.used_rows, sizes, *results
        )
        if q.numel():
            run_in_slabs(_key_planner(selection, sizes), for_queries, q, block, selection.indices.shape[3])
        if k.numel():
            arguments = (transposed_mask(selection, key_blocks), prepared.used_rows, query_blocks, key_blocks)
            run_in_slabs(Bound(plan_queries, arguments, {"num_warps": 1}), for_keys, k, block, query_blocks)
