"""Checked attention, and its gradients, as steps of a plan. Tensors are [batch, heads, length, d]."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._runtime import AnyTensor, Operand, Options, Paths, Plan, next_power_of_2
from ..rows import Rows, with_contiguous_rows
from ..scratch import overlaid
from ..selection.op import Lists, Selection, mark_listed
from .plans import TILE, plan_keys, plan_queries
from .prepare import Mixing, Prepared, prepare_tiles
from .slabs import Walk, extent_of, plans_layout
from .tiles import Gradient, Outputs

_PATHS = Paths(__package__, "hopper", "portable")


class Inputs(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    selection: Selection
    sizes: Operand
    block: int

    @property
    def tiles_met(self) -> int:
        """By a tile of queries, at most."""
        return self.selection.indices.shape[3] * self.block // TILE.value


class Mix(NamedTuple):
    """`coarse * gate`, which is added to the sparse branch."""

    coarse: Operand  # contiguous, with a row for each query block
    gate: Operand | None
    factor: float = 1.0  # in place of a gate


class Room(NamedTuple):
    """The backward pass's scratch. The keys' plans share their memory with the other two."""

    key_plans: Operand
    marks: Operand
    query_plans: Operand


class Forward(NamedTuple):
    """For a path. Here and below, rows are contiguous."""

    q: Operand
    k: Operand
    v: Operand
    keys: Walk
    outputs: Outputs
    tiles_met: int


class Backward(NamedTuple):
    """A path computes dk and dv, and then dq, but skips those whose walk is None."""

    q: Operand
    k: Operand
    v: Operand
    grad: Operand
    prepared: Prepared
    sizes: Operand
    queries: Walk | None
    keys: Walk | None
    dq: Gradient
    dk: Gradient
    dv: Gradient
    tiles_met: int


def attend(
    plan: Plan,
    inputs: Inputs,
    lse: Operand,
    sparse: Operand | None,
    mixed: Operand | None = None,
    mix: Mix | None = None,
) -> None:
    """Fill `lse`, and whichever are given of `sparse` and `mixed`, which is the sum of that and `mix`.

    A program writes only the tile that it has read, so `mixed` may be q or the gate.
    """
    q, k, v = map(with_contiguous_rows, inputs[:3])
    coarse, gate, factor = mix or Mix(q, None)
    outputs = Outputs(
        lse=lse,
        sparse=_rows_or(sparse, q),
        mixed=_rows_or(mixed, q),
        coarse=coarse,
        gate=_rows_or(with_contiguous_rows(gate), q),
        keeps_sparse=float(sparse is not None),
        mixes=float(mixed is not None),
        is_gated=float(gate is not None),
        factor=factor,
    )
    batch, heads, blocks, width = inputs.selection.indices.shape
    plans = plan.empty(*plans_layout(batch * heads * blocks, inputs.block, width))
    _PATHS.build(plan, Forward(q, k, v, _walk_keys(inputs, plans), outputs, inputs.tiles_met))


def new_prepared(lse: AnyTensor) -> Prepared:
    return Prepared(lse.new_empty(2 * lse.numel()), lse.new_empty(lse.numel() // TILE.value, dtype=torch.int32))


def prepare(
    plan: Plan,
    grad: Operand,
    sparse: Operand,
    lse: Operand,
    block: int,
    prepared: Prepared,
    mix: Mix | None = None,
    mix_gradient: Mix | None = None,
    lse_gradient: Operand | None = None,
) -> None:
    """Fill `prepared`, and what is given of `mix_gradient`."""
    batch, heads, slots, dim = grad.shape
    coarse, gate, factor = mix or Mix(sparse, None)
    coarse_gradient, gate_gradient, _ = mix_gradient or Mix(sparse, None)
    mixing = Mixing(
        coarse=coarse,
        coarse_gradient=coarse_gradient,
        gate=_rows_or(with_contiguous_rows(gate), sparse),
        gate_gradient=_rows_or(gate_gradient, sparse),
        mixes=float(mix is not None),
        is_gated=float(gate is not None),
        wants_gate_gradient=float(gate_gradient is not None),
        factor=factor,
    )
    plan.launch(
        prepare_tiles,
        (batch * heads * slots // block,),
        Options(stages=1, registers=168 if dim > 64 else 128),  # left to choose, ptxas spills
        grad=Rows.of(with_contiguous_rows(grad)),
        sparse=Rows.of(sparse),
        lse=lse,
        lse_gradient=None if lse_gradient is None else lse_gradient.contiguous(),
        prepared=prepared,
        mixing=mixing,
        extent=extent_of(grad, block),
        DIM=dim,
        CHANNELS=next_power_of_2(dim),
    )


def new_room(plan: Plan, inputs: Inputs, most_plan_bytes: int | None = None) -> Room:
    (batch, heads, queries, width), (keys,) = inputs.selection.indices.shape, inputs.sizes.shape
    key_plans = plans_layout(batch * heads * queries, inputs.block, width, most_plan_bytes)
    query_plans = plans_layout(batch * heads * keys, inputs.block, queries, most_plan_bytes)
    for_keys, for_queries = overlaid(
        plan, torch.uint8, [key_plans], [((batch, heads, keys, queries), torch.uint8), query_plans]
    )
    return Room(*for_keys, *for_queries)


def attend_backward(
    plan: Plan,
    inputs: Inputs,
    grad: Operand,
    prepared: Prepared,
    room: Room,
    results: Sequence[Operand | None],
    pooled: Sequence[Operand | None] = (None, None, None),
) -> None:
    """Fill those that are given of dq, and of dk and dv. Each row of `pooled` is added to all slots of its block.

    Where only one of those two parts is asked for, its results may be its own inputs.
    """
    q, k, v, grad = map(with_contiguous_rows, (*inputs[:3], grad.to(dtype=inputs.q.dtype)))
    keys = None if results[0] is None else _walk_keys(inputs, room.key_plans)
    queries = None if results[1] is None else _walk_queries(plan, inputs, prepared, room)
    dq, dk, dv = (_gradient(result, rows) for result, rows in zip(results, pooled, strict=True))
    _PATHS.build(plan, Backward(q, k, v, grad, prepared, inputs.sizes, queries, keys, dq, dk, dv, inputs.tiles_met))


def _rows_or(x: Operand | None, stand_in: Operand) -> Rows:
    """A stand-in is never touched, and saves compiling a variant without the tensor."""
    return Rows.of(stand_in if x is None else x)


def _gradient(result: Operand | None, pooled: Operand | None) -> AnyTensor:
    if result is None:
        return None
    return Gradient(Rows.of(result), result if pooled is None else pooled, float(pooled is not None))


def _walk_keys(inputs: Inputs, plans: Operand) -> Walk:
    indices, counts = inputs.selection
    arguments = {"indices": indices, "counts": counts, "sizes": inputs.sizes, "width": indices.shape[3]}
    return Walk(inputs.q, inputs.block, plans, plan_keys, arguments)


def _walk_queries(plan: Plan, inputs: Inputs, prepared: Prepared, room: Room) -> Walk:
    marks = room.marks[:, : inputs.q.shape[1]]
    _, _, keys, queries = marks.shape
    mark_listed(plan, Lists(*inputs.selection, keys), marks, transposed=True)
    arguments = {"marks": marks, "used_rows": prepared.used_rows, "query_blocks": queries, "key_blocks": keys}
    return Walk(inputs.k, inputs.block, room.query_plans, plan_queries, arguments)
