"""Launches of the tiling kernels."""

from ..._runtime import Options, Plan, Strided, cdiv, next_power_of_2
from ..op import Count, Move
from .kernels import SLOTS, count_tokens, move_tokens


def build(plan: Plan, call: Count | Move) -> None:
    tiling = call.tiling
    if isinstance(call, Count):
        programs = cdiv(tiling.tiles, SLOTS.value)
        plan.launch(count_tokens, (programs,), Options(warps=1), tiling=tiling, sizes=call.sizes, tiles=tiling.tiles)
        return
    _, heads, slots, dim = call.tiled.shape
    plan.launch(
        move_tokens,
        (heads * slots // SLOTS.value,),
        Options(warps=4),
        tiling=tiling,
        raster=Strided(call.raster, (*Strided.of_rows(call.raster).strides, call.raster.stride(3))),
        tiled=call.tiled,
        first=call.first,
        heads=call.raster.shape[1],
        tiles=tiling.tiles,
        TO_TILES=call.to_tiles,
        BLOCK=tiling.block,
        DIM=dim,
        CHANNELS=next_power_of_2(dim),
    )
