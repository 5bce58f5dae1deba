"""The product of 16-bit activations and weights that are decoded in the loop or, for many rows, beforehand."""

import torch
import triton
import triton.language as tl

from .._runtime import Device
from ..layouts import Matrix, row_chunks
from ..shared.decoder import decode, load_values
from ..shared.results import Results, finish, in_splits
from ..shared.scales import LAYOUT_128X4
from ..shared.schedule import count_splits, steps_of_split, tile_in_bands

# With a second tile of rows, decoding the weights once costs less than decoding them in the loop.
_MOST_ROWS_FOR_PACKED_WEIGHTS = 64
DECODED_WEIGHT_BYTES = 256 << 20


@triton.jit(do_not_specialize=["alpha_stride", "rows"])
def multiply_tile(
    x: tl.tensor, x_stride: tl.tensor, weights: tl.tensor, weight_stride: tl.tensor, scales: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor, alpha: tl.tensor, alpha_stride: tl.tensor, bias: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, depth: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    row_tile, column_tile = tile_in_bands(tl.program_id(0), tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS))
    row = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = column_tile.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    first_step, last_step = steps_of_split(tl.program_id(1), tl.num_programs(1), tl.cdiv(depth, DEPTH))
    # Transposed, since on Hopper only the left side of a product can stay in the registers that decode it.
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for step in range(first_step, last_step):
        left = load_values(weights, weight_stride, scales, column, columns, step * DEPTH, depth, DEPTH, LAYOUT_128X4)
        right = load_values(x, x_stride, None, row, rows, step * DEPTH, depth, DEPTH, LAYOUT_128X4)
        sums = tl.dot(left.to(right.dtype), right.T, sums)
    values = finish(sums, alpha, alpha_stride, bias, column[:, None], columns)
    starts = out + (tl.program_id(1) * rows + row) * out_stride
    tl.store(starts[None, :] + column[:, None], values, (row < rows)[None, :] & (column < columns)[:, None])


def _launch(x: Matrix, weights: Matrix, results: Results, device: Device) -> None:
    if weights.scales is None:
        tile_rows, tile_columns, tile_depth, warps = 128, 128, 64, 8
    else:
        tile_rows, tile_columns, tile_depth, warps = 16 if x.rows <= 16 else 64, 64, 128, 4
        if device.arch.startswith(("sm_10", "sm_11")):
            # With 64, Triton 3.6 chooses tcgen05, and fails to put the decoded weights in shared memory for it.
            tile_columns = 32
    tiles = -(-x.rows // tile_rows) * -(-weights.rows // tile_columns)
    splits = count_splits(tiles, x.depth, device.multiprocessors * 16 // warps)
    with in_splits(results, splits) as written:
        multiply_tile[tiles, splits](
            x.data, x.data.stride(0), weights.data, weights.data.stride(0), weights.scales, *written.arguments(),
            x.rows, weights.rows, x.depth, tile_rows, tile_columns, tile_depth,
            num_warps=warps, num_stages=3 if device.backend == "cuda" else 2, enable_fp_fusion=True,
        )  # fmt: skip


def multiply(x: Matrix, weights: Matrix, results: Results, device: Device) -> None:
    if x.scales is not None:
        x = Matrix(decode(x, torch.float16))
    if x.rows <= _MOST_ROWS_FOR_PACKED_WEIGHTS:
        _launch(x, weights, results, device)
        return
    for columns in row_chunks(weights.rows, 1 + 2 * weights.rows * weights.depth // DECODED_WEIGHT_BYTES):
        _launch(x, Matrix(decode(weights.part(columns), x.data.dtype)), results.part(slice(None), columns), device)
