# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""The coarse branch's gradients, in one launch: as calls of torch's, they would be most of the backward's host time."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._runtime import Operand, Options, Plan, cdiv, next_power_of_2, unaligned, varying
from .coarse import Coarse

_BLOCKS = tl.constexpr(32)


class Side(NamedTuple):
    """The query blocks or the key blocks."""

    count: Any
    sizes: Any


def slot_gradients(
    plan: Plan, coarse: Coarse, grad: Operand, q_sizes: Operand, sizes: Operand, results: Sequence[Operand]
) -> None:
    """Given the gradient of `coarse.out`, fill the rows that each block adds to its slots of dq, dk and dv."""
    (heads, queries, keys), dim = coarse.weights.shape, coarse.q.shape[2]
    tiles = cdiv(queries, _BLOCKS.value) + cdiv(keys, _BLOCKS.value)
    if heads * tiles == 0:
        return
    plan.launch(
        differentiate_means,
        (heads * tiles,),
        Options(warps=4, stages=1),
        coarse=coarse._replace(weights=unaligned(coarse.weights)),
        grad=grad,
        queries=Side(varying(queries), unaligned(q_sizes)),
        keys=Side(varying(keys), unaligned(sizes)),
        results=tuple(results),
        DIM=dim,
        CHANNELS=max(next_power_of_2(dim), 16),
    )


@triton.jit
def _rows(x: tl.tensor, side: Side, head: tl.tensor, block: tl.tensor, SHAPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Pointers and their mask."""
    channel = tl.arange(0, SHAPE[1])[None, :]
    pointers = x + (head * side.count + block[:, None]) * SHAPE[0] + channel
    return pointers, (block < side.count)[:, None] & (channel < SHAPE[0])


@triton.jit
def _load(x: tl.tensor, side: Side, head: tl.tensor, block: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    pointers, inside = _rows(x, side, head, block, SHAPE)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _store(x: tl.tensor, side: Side, head: tl.tensor, block: tl.tensor, sums: tl.tensor, SHAPE: tl.constexpr) -> None:
    """A mean's gradient is shared among its block's slots."""
    pointers, inside = _rows(x, side, head, block, SHAPE)
    tl.store(pointers, sums / tl.load(side.sizes + block, block < side.count, 1).to(tl.float32)[:, None], inside)


@triton.jit
def _weights(coarse: Coarse, queries: Side, keys: Side, head: tl.tensor, query: tl.tensor, key: tl.tensor) -> tl.tensor:
    pointers = coarse.weights + (head * queries.count + query) * keys.count + key
    return tl.load(pointers, (query < queries.count) & (key < keys.count), 0.0)


@triton.jit
def differentiate_means(
    coarse: Coarse, grad: tl.tensor, queries: Side, keys: Side, results: tl.tuple,
    DIM: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one tile of a head's query blocks, or else of its key blocks."""
    SHAPE: tl.constexpr = (DIM, CHANNELS)
    SCALE: tl.constexpr = DIM**-0.5
    query_tiles = tl.cdiv(queries.count, _BLOCKS)
    tiles = query_tiles + tl.cdiv(keys.count, _BLOCKS)
    head, tile = (tl.program_id(0) // tiles).to(tl.int64), tl.program_id(0) % tiles
    sums = tl.zeros((_BLOCKS, CHANNELS), tl.float32)
    if tile < query_tiles:
        own = tile * _BLOCKS + tl.arange(0, _BLOCKS)
        own_grad = _load(grad, queries, head, own, SHAPE)
        own_mean = tl.sum(own_grad.to(tl.float32) * _load(coarse.out, queries, head, own, SHAPE).to(tl.float32), 1)
        for first in range(0, keys.count, _BLOCKS):
            key = first + tl.arange(0, _BLOCKS)
            weights = _weights(coarse, queries, keys, head, own[:, None], key[None, :])
            slopes = tl.dot(own_grad, tl.trans(_load(coarse.v, keys, head, key, SHAPE))) - own_mean[:, None]
            sums = tl.dot((weights * slopes).to(weights.dtype), _load(coarse.k, keys, head, key, SHAPE), sums)
        _store(results[0], queries, head, own, sums * SCALE, SHAPE)
    else:
        own = (tile - query_tiles) * _BLOCKS + tl.arange(0, _BLOCKS)
        values, value_sums = _load(coarse.v, keys, head, own, SHAPE), sums
        for first in range(0, queries.count, _BLOCKS):
            query = first + tl.arange(0, _BLOCKS)
            weights = _weights(coarse, queries, keys, head, query[None, :], own[:, None])
            grads = _load(grad, queries, head, query, SHAPE)
            mean = tl.sum(grads.to(tl.float32) * _load(coarse.out, queries, head, query, SHAPE).to(tl.float32), 1)
            slopes = tl.dot(values, tl.trans(grads)) - mean[None, :]
            sums = tl.dot((weights * slopes).to(weights.dtype), _load(coarse.q, queries, head, query, SHAPE), sums)
            value_sums = tl.dot(weights, grads, value_sums)
        _store(results[1], keys, head, own, sums * SCALE, SHAPE)
        _store(results[2], keys, head, own, value_sums, SHAPE)
