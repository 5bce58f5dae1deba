"""Which products the Hopper kernels take, and their launches."""

import torch
from triton.experimental.gluon import language as gl

from ..._runtime import (
    Descriptor,
    Device,
    Operand,
    Options,
    Plan,
    Strided,
    cdiv,
    is_aligned,
    is_tensor,
    unaligned,
    varying,
)
from ...layouts import BLOCK, TILE_ROWS, Matrix, SfLayout, round_up
from ...quantization.decoder import Source
from ...quantization.scales import grid_of_tiles
from ..op import Product
from ..results import Target
from ..schedule import count_row_tiles
from . import activations, few_rows
from .choice import USUAL_TILE, FewRows, Layer, Tiles, choose, pays_to_exchange
from .epilogue import Output
from .fragments import LINES, Form
from .jobs import Tile, Work
from .kernel import multiply_tiles
from .odd_rows import OddRows
from .products import BAND_ROWS
from .protocol import MULTIPLYING_WARPS
from .splits import add_partials
from .widen import SPAN, STEP

_MOST_ROWS_READING_AHEAD = 256


def declines(call: Product, device: Device) -> str | None:
    codes, scales, depth = call.weights.data, call.weights.scales, call.weights.depth
    if depth == 0:
        return "K is 0"
    if not is_aligned(codes, 0):
        return "the weights' codes do not start on a multiple of 16 bytes"
    if not is_aligned(scales, 0):
        return "the weights' scales do not start on a multiple of 16 bytes"
    if codes.stride(0) % 8 or not depth // 2 <= codes.stride(0) < 2**34:
        return f"the weights' rows are {codes.stride(0)} bytes apart, not a multiple of 8 from {depth // 2} to 2^34"
    return None


def build(plan: Plan, call: Product) -> None:
    if exchanged := _exchanged(call, plan.device):
        for chunk in exchanged.chunks():
            _launch_tiles(plan, chunk, Tiles(USUAL_TILE, True, 1), is_transposed=True)
        return
    for chunk in call.chunks():
        x, weights = chunk.x, chunk.weights
        layer = Layer(weights.rows, weights.depth, x.scales is not None, _is_direct(x), plan.device.multiprocessors)
        choice = choose(layer, x.rows)
        if isinstance(choice, FewRows):
            _launch_few_rows(plan, chunk, choice)
        else:
            _launch_tiles(plan, chunk, choice)


def _exchanged(call: Product, device: Device) -> Product | None:
    """The transposed product, if that is faster. Its kernel has no term that varies along the other axis."""
    x, weights, (out, alpha, bias) = call.x, call.weights, call.results
    if x.scales is None or x.layout != SfLayout.layout_128x4 or bias is not None:
        return None
    if out.numel() == 0 or not pays_to_exchange(weights.rows, x.rows, device.multiprocessors):
        return None
    if (is_tensor(alpha) and alpha.numel() > 1) or not (_suits_tma(out) and _suits_tma(x.data) and _is_direct(x)):
        return None
    if out.shape[1] * out.element_size() % 16:  # TMA stores 16 bytes at a time, even past a row's end
        return None
    return call._replace(x=weights, weights=x, results=call.results._replace(out=out.mT))


def _suits_tma(matrix: Operand) -> bool:
    stride = matrix.stride(0)
    return is_aligned(matrix, 0) and stride * matrix.element_size() % 16 == 0 and stride >= matrix.shape[1]


def _is_direct(x: Matrix) -> bool:
    """Whether the products themselves can read it."""
    if x.scales is None:
        return _suits_tma(x.data)
    return is_aligned(x.data, 0) and is_aligned(x.scales, 0) and x.data.stride(0) % 8 == 0


def _in_words(matrix: Matrix) -> Source:
    if matrix.scales is None:
        return Source(Strided(matrix.data, matrix.data.strides[:1]), None)
    codes = matrix.data.view(torch.int32)
    return Source(Strided(codes, codes.strides[:1]), matrix.scales.view(torch.int32))


def _output(call: Product) -> Output:
    return Output(Target.of(call.results), varying(call.x.rows), call.weights.rows)


def _launch_few_rows(plan: Plan, call: Product, choice: FewRows) -> None:
    x, weights = call.x, call.weights
    sizes = [weights.depth // 2, *(each.data.stride(0) for each in (x, weights) if each.scales is not None)]
    alignment = 8 if any(size % 16 for size in sizes) else 16
    plan.launch(
        few_rows.multiply_few_rows,
        (round_up(weights.rows, TILE_ROWS) // few_rows.COLUMNS.value, count_row_tiles(x.rows, choice.rows)),
        Options(warps=choice.warps, registers=2048 // choice.resident_warps // 8 * 8),
        x=_in_words(x),
        weights=_in_words(weights),
        output=_output(call),
        blocks=weights.depth // BLOCK,
        LOADS=few_rows.Loads(choice.rows, choice.runs, alignment, x.layout),
    )


def _arranged(plan: Plan, call: Product) -> Operand:
    x, depth = call.x, call.weights.depth
    # Decoded values fit either 16-bit type, and the weights decode to float16 in fewer instructions.
    dtype = x.data.dtype if x.scales is None else torch.float16
    out = call.scratch.take("activations", (x.rows, round_up(depth, SPAN.value)), dtype)
    plan.launch(
        activations.arrange_span,
        grid_of_tiles(out.shape, activations.ROWS.value, SPAN.value),
        Options(warps=4),
        x=Source.of(x),
        out=out,
        rows=x.rows,
        depth=depth,
        LAYOUT=x.layout,
    )
    return out


def _work(call: Product, choice: Tiles) -> Work:
    tile, depth, splits = choice.tile, call.weights.depth, choice.splits
    row_tiles, column_tiles = count_row_tiles(call.x.rows, tile.rows), cdiv(call.weights.rows, tile.columns)
    tiles = row_tiles * column_tiles
    if splits == 1 or tiles <= choice.whole_tiles:
        return Work(row_tiles, column_tiles, depth, tiles, 1, depth, tiles)
    jobs = choice.whole_tiles + (tiles - choice.whole_tiles) * splits
    depth_of_a_split = round_up(cdiv(depth, splits), tile.depth)
    return Work(row_tiles, column_tiles, depth, choice.whole_tiles, splits, depth_of_a_split, jobs)


def _swizzled(matrix: Operand, block_shape: list[int]) -> Descriptor:
    return Descriptor(matrix, block_shape, gl.NVMMASharedLayout(128, 8 * matrix.element_size(), 2))


def _parted(codes: Operand) -> tuple[Operand, OddRows | None]:
    """The words that TMA can load, and the rest. Where K is an odd number of blocks, every other row is aligned."""
    (rows, width), stride = codes.shape, codes.stride(0)
    if _suits_tma(codes):
        return codes.view(torch.int32), None
    even = codes.as_strided((cdiv(rows, 2), width), (2 * stride, 1))
    return even.view(torch.int32), OddRows(unaligned(codes[1:].view(torch.int64)), stride // 4, rows // 2)


def _scale_tiles(weights: Matrix, tile: Tile) -> Descriptor:
    across = cdiv(weights.depth, STEP.value)
    tiles = weights.scales.as_strided((cdiv(weights.rows, TILE_ROWS), across, 512), (across * 512, 512, 1))
    return Descriptor(tiles.view(torch.int32), [1, tile.depth // STEP.value, 128], gl.NVMMASharedLayout(0, 32, 3))


def _launch_tiles(plan: Plan, call: Product, choice: Tiles, is_transposed: bool = False) -> None:
    tile, work, out = choice.tile, _work(call, choice), call.results.out
    x = _arranged(plan, call) if choice.is_arranged else call.x.data
    # Without splits any pointer will do, and the binary is the same.
    partials = call.weights.scales.view(torch.float32)
    if work.splits > 1:
        partials = call.scratch.take("partials", (work.jobs - work.whole_tiles, tile.rows * LINES.value), torch.float32)
    by_tma, odd_rows = _parted(call.weights.data)
    plan.launch(
        multiply_tiles,
        (min(work.jobs, plan.device.multiprocessors * choice.programs),),
        # Three warpgroups share a program's registers, and the one that loads gives up most of its part.
        Options(MULTIPLYING_WARPS.value, registers=512 // choice.programs // 3 // 8 * 8, overlaps=choice.is_arranged),
        codes=_swizzled(by_tma, [tile.columns if odd_rows is None else tile.columns // 2, SPAN.value // 8]),
        scales=_scale_tiles(call.weights, tile),
        x=_swizzled(x, [min(tile.rows & -tile.rows, tile.columns // 2), STEP.value]),
        transposed=_swizzled(out.mT, [tile.columns, 128 // out.element_size()]) if is_transposed else None,
        odd_rows=odd_rows,
        output=_output(call),
        partials=partials,
        work=work,
        TILE=tile,
        FORM=Form(choice.is_arranged, odd_rows is not None, tile.rows <= _MOST_ROWS_READING_AHEAD),
    )
    if work.splits > 1:
        plan.launch(
            add_partials,
            (tile.rows // BAND_ROWS.value, work.row_tiles * work.column_tiles - work.whole_tiles),
            Options(warps=8, overlaps=True),
            partials=partials,
            output=_output(call),
            work=work,
            tile_rows=tile.rows,
        )
