# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""Routes in the order of their experts, as *rows*, and the tiles that cover each expert's rows.

The sort is stable and has no atomics: a program for each expert reads all ids. Routes of no expert here get no row.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._runtime import Options, Plan, varying
from .layer import Layer, Routes
from .overlap import follow

_EXPERTS_AT_ONCE = tl.constexpr(256)


class Order(NamedTuple):
    tokens: Any  # of each row, if wanted
    rows: Any  # of each route that has one
    spans: Any  # [experts, 2]: each one's first row, and how many it has
    tiles: Any  # [most tiles, 4]: the fields of a `Group`
    count: Any  # of tiles


class Group(NamedTuple):
    """A tile's rows."""

    expert: Any
    row: Any
    rows: Any
    is_alone: Any  # no other tile has this expert


@triton.jit
def _ids_from(routes: Routes, first: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    route = first + tl.arange(0, BLOCK)
    return route, tl.load(routes.ids + route, route < routes.count, -1)


@triton.jit
def sort_routes(routes: Routes, order: Order, BLOCK: tl.constexpr, OVERLAPS: tl.constexpr) -> None:
    follow(OVERLAPS)
    own, earlier = routes.first_expert + tl.program_id(0), tl.zeros([BLOCK], tl.int32)
    for first in range(0, routes.count, BLOCK):
        _, ids = _ids_from(routes, first, BLOCK)
        earlier += ((ids >= routes.first_expert) & (ids < own)).to(tl.int32)
    start = tl.sum(earlier)
    end = start
    for first in range(0, routes.count, BLOCK):
        route, ids = _ids_from(routes, first, BLOCK)
        marks = (ids == own).to(tl.int32)
        row = end + tl.cumsum(marks) - 1
        if order.tokens is not None:
            tl.store(order.tokens + row, route // routes.k, ids == own)
        tl.store(order.rows + route, row, ids == own)
        end += tl.sum(marks)
    tl.store(order.spans + 2 * tl.program_id(0), start)
    tl.store(order.spans + 2 * tl.program_id(0) + 1, end - start)


@triton.jit
def fill_tiles(order: Order, experts: tl.tensor, height: tl.tensor) -> None:
    """An expert's rows are shared evenly among as few tiles as hold them."""
    count = 0
    for first in range(0, experts, _EXPERTS_AT_ONCE):
        expert = first + tl.arange(0, _EXPERTS_AT_ONCE)
        start = tl.load(order.spans + 2 * expert, expert < experts, 0)
        rows = tl.load(order.spans + 2 * expert + 1, expert < experts, 0)
        tiles = tl.cdiv(rows, height)
        each, fields = tl.cdiv(rows, tl.maximum(tiles, 1)), order.tiles + 4 * (count + tl.cumsum(tiles) - tiles)
        for tile in range(tl.max(tiles)):
            group = expert, start + tile * each, tl.minimum(rows - tile * each, each), (tiles == 1).to(tl.int32)
            for field in tl.static_range(4):
                tl.store(fields + 4 * tile + field, group[field], tile < tiles)
        count += tl.sum(tiles)
    tl.store(order.count, count)


@triton.jit
def list_tiles(order: Order, experts: tl.tensor, height: tl.tensor) -> None:
    fill_tiles(order, experts, height)


@triton.jit
def group_at(tiles: tl.tensor, tile: tl.tensor) -> Group:
    """Gluon may call it too."""
    fields = tiles + 4 * tile
    return Group(tl.load(fields), tl.load(fields + 1), tl.load(fields + 2), tl.load(fields + 3))


def count_tiles(call: Layer, height: int) -> Any:
    """The most that any routing needs."""
    return min(call.routes // height + call.experts, call.routes)


def _block_and_warps(routes: Any) -> tuple[int, int]:
    """Each block costs two waits for memory, so there should be few."""
    return (1024, 4) if routes <= 1024 else (4096, 16) if routes <= 4096 else (16384, 16)


def add_sort(plan: Plan, call: Layer, height: int, lists_tokens: bool = True) -> Order:
    """The tiles are still to be filled."""
    sizes = call.routes, call.routes, 2 * call.experts, 4 * count_tiles(call, height), 1
    named = zip(Order._fields, sizes, strict=True)
    order = Order(*(call.scratch.take(name, (1, size), torch.int32) for name, size in named))
    order = order if lists_tokens else order._replace(tokens=None)
    (block, warps), overlaps = _block_and_warps(call.routes), plan.device.overlaps
    options = Options(warps=warps, overlaps=overlaps)
    plan.launch(
        sort_routes, (call.experts,), options, routes=Routes.of(call), order=order, BLOCK=block, OVERLAPS=overlaps
    )
    return order


def add_sort_and_tiles(plan: Plan, call: Layer, height: int) -> Order:
    order = add_sort(plan, call, height)
    plan.launch(list_tiles, (1,), Options(), order=order, experts=varying(call.experts), height=varying(height))
    return order
