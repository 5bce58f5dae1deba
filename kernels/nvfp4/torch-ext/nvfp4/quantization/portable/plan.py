"""The launches of each kind of work."""

import torch

from ..._runtime import Options, Plan, Strided, varying
from ...layouts import BLOCK, SfLayout, scale_shape
from ..dequantizer import decode
from ..factors import Factors
from ..records import Decoding, Rounding, Tiling
from ..scales import grid_of_tiles
from . import interleaver, quantizer


def build(plan: Plan, call: Rounding | Decoding | Tiling) -> None:
    if isinstance(call, Rounding):
        _round(plan, call)
    elif isinstance(call, Decoding):
        decode(plan, call)
    else:
        _interleave(plan, call)


def _round(plan: Plan, call: Rounding) -> None:
    (rows, depth), (padded_rows, padded_blocks) = call.x.shape, call.scales.shape
    x, global_scale = Strided.of_rows(call.x), call.global_scale
    if call.row_scales is not None:
        global_scale = call.row_scales.new_empty((rows,))
        plan.launch(
            quantizer.scale_of_row,
            (rows,),
            Options(),
            x=x,
            depth=depth,
            factor=Factors.of(call.global_scale),
            out_scale=Factors.of(call.out_scale),
            global_scales=global_scale,
            reciprocals=call.row_scales,
        )
    plan.launch(
        quantizer.quantize_tile,
        grid_of_tiles(call.scales.shape, quantizer.TILE_ROWS.value, quantizer.TILE_BLOCKS.value),
        # One warp needs no shared memory. A choice between two near errors must not depend on what is fused.
        Options(warps=1, fuses=not call.measure),
        x=x,
        global_scales=Factors.of(global_scale),
        inverted=int(call.inverted),
        codes=call.codes,
        scales=call.scales,
        size=quantizer.Extent(varying(rows), depth // BLOCK),
        padded=quantizer.Extent(varying(padded_rows), padded_blocks),
        LAYOUT=call.layout,
        # FlashInfer takes e4m3 values to be in units of 6 / global_scale. A row's own scale cannot define them.
        RESCALES=call.x.dtype == torch.uint8 and call.row_scales is None,
        MEASURE=call.measure,
    )


def _interleave(plan: Plan, call: Tiling) -> None:
    matrices, rows, blocks = call.linear.shape
    padded_rows, _ = scale_shape(rows, blocks, SfLayout.layout_128x4)
    plan.launch(
        interleaver.interleave_scales,
        grid_of_tiles((matrices * padded_rows, blocks), interleaver.TILE_ROWS.value, interleaver.TILE_BLOCKS.value),
        Options(),
        linear=call.linear,
        tiled=call.tiled,
        rows=rows,
        padded_rows=padded_rows,
        blocks=blocks,
    )
