# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""A large product as cuBLAS's of decoded bfloat16, which holds every value exactly.

cuBLAS applies a single alpha itself. With a bias, or an alpha for each column, it writes float32 sums, and one more
launch finishes them before the one rounding.
"""

import torch
import triton
import triton.language as tl

from ..._runtime import Options, Plan, address, is_tensor
from ...layouts import round_up
from ...quantization.scales import grid_of_tiles, tile_of_program
from ..op import Product
from ..results import Output, Results, finish
from ..scratch import chunks_within
from ..words import has_aligned_rows, is_direct
from . import gemm

# These leave room in 1 GiB for the pieces of float32 activations.
WEIGHT_BYTES = 192 << 20
SUM_BYTES = 256 << 20  # with their rows' decoded activations

_ROWS, _COLUMNS = tl.constexpr(4), tl.constexpr(512)


@triton.jit
def finish_sums(sums: tl.tensor, stride: tl.tensor, output: Output) -> None:
    row, first = tile_of_program(output.columns, _ROWS, _COLUMNS)
    row, column = row[:, None], first + tl.arange(0, _COLUMNS)[None, :]
    values = tl.load(sums + row * stride + column, (row < output.rows) & (column < stride))
    values = finish(values, output.target, column, output.columns)
    tl.store(address(output.target.out, (row,)) + column, values, (row < output.rows) & (column < output.columns))


def _is_finished_by_cublas(results: Results) -> bool:
    out, alpha, bias = results
    if bias is not None or (is_tensor(alpha) and alpha.numel() > 1) or out.dtype != torch.bfloat16:
        return False
    return has_aligned_rows(out) and out.stride(0) < 2**31 and gemm.library() is not None


def multiply_decoded(plan: Plan, call: Product) -> None:
    is_finished = _is_finished_by_cublas(call.results)
    for columns in chunks_within(call.weights.rows, 2 * call.weights.depth, WEIGHT_BYTES):
        part = call.of_columns(columns)
        weights = call.scratch.decoded("weights", part.weights, torch.bfloat16).data
        count = weights.shape[0]
        stride = round_up(count, 16)
        for rows in chunks_within(call.x.rows, (0 if is_finished else 4 * stride) + 2 * call.x.depth, SUM_BYTES):
            x, results = call.x.part(rows), part.results.part(rows, slice(None))
            if x.scales is not None or not is_direct(x) or x.data.stride(0) >= 2**31:
                x = call.scratch.decoded("activations", x, torch.bfloat16)
            if is_finished:
                plan.call(gemm.multiply_scaled, results.out, x.data, weights, results.alpha)
                continue
            sums = call.scratch.take("products", (x.rows, stride), torch.float32)
            plan.call(torch.mm, x.data, weights.mT, out_dtype=torch.float32, out=sums[:, :count])
            grid = grid_of_tiles(sums.shape, _ROWS.value, _COLUMNS.value)
            plan.launch(finish_sums, grid, Options(), sums=sums, stride=stride, output=Output.of(results))
