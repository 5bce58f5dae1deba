"""The portable product's tiles. Weights are decoded in the loop or, for many rows, beforehand."""

import torch

from ..._runtime import Device, Options, Plan, cdiv
from ...quantization.decoder import Source
from ..op import Product
from ..results import in_splits
from ..schedule import count_row_tiles, count_splits
from ..scratch import chunks_within
from .kernel import multiply_tile

# With a second tile of rows, decoding the weights once costs less than decoding them in the loop.
_MOST_ROWS_FOR_PACKED_WEIGHTS = 64
DECODED_WEIGHT_BYTES = 256 << 20
PACKED_DEPTH = 128  # of a tile that decodes its weights


def packed_columns(device: Device) -> int:
    """With 64, Triton 3.6 chooses tcgen05 if it can, and fails to put the decoded weights in shared memory for it."""
    return 32 if device.arch.startswith(("sm_10", "sm_11")) else 64


def count_stages(device: Device) -> int:
    return 3 if device.backend == "cuda" else 2


def build(plan: Plan, call: Product) -> None:
    for chunk in call.chunks():
        if chunk.x.scales is not None:
            chunk = chunk._replace(x=call.scratch.decoded("activations", chunk.x, torch.float16))
        if call.is_invariant or chunk.x.rows <= _MOST_ROWS_FOR_PACKED_WEIGHTS:
            _launch(plan, chunk)
            continue
        for columns in chunks_within(call.weights.rows, 2 * call.weights.depth, DECODED_WEIGHT_BYTES):
            part = chunk.of_columns(columns)
            _launch(plan, part._replace(weights=call.scratch.decoded("weights", part.weights, chunk.x.data.dtype)))


def _launch(plan: Plan, call: Product) -> None:
    x, weights, device = call.x, call.weights, plan.device
    if weights.scales is None:
        tile_rows, tile_columns, tile_depth, warps = 128, 128, 64, 8
    else:
        tile_rows = 16 if not call.is_invariant and x.rows <= 16 else 64
        tile_columns, tile_depth, warps = packed_columns(device), PACKED_DEPTH, 4
    tiles = count_row_tiles(x.rows, tile_rows) * cdiv(weights.rows, tile_columns)
    splits = 1 if call.is_invariant else count_splits(tiles, weights.depth, device.multiprocessors * 16 // warps)
    with in_splits(plan, call.scratch, call.results, splits) as target:
        plan.launch(
            multiply_tile,
            (tiles, splits),
            Options(warps=warps, stages=count_stages(device)),
            x=Source.of(x),
            weights=Source.of(weights),
            target=target,
            rows=x.rows,
            columns=weights.rows,
            depth=weights.depth,
            ROWS=tile_rows,
            COLUMNS=tile_columns,
            DEPTH=tile_depth,
        )
