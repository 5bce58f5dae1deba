"""Which products the Hopper kernels take, and their launches."""

import torch
from triton.experimental.gluon import language as gl

from ..._runtime import (
    Descriptor,
    Device,
    Operand,
    Options,
    Plan,
    cdiv,
    is_tensor,
    unaligned,
)
from ...layouts import TILE_ROWS, Matrix, SfLayout, round_up
from ...quantization.decoder import Source
from ...quantization.scales import grid_of_tiles
from ..few_rows.plan import FewRows, launch_few_rows
from ..op import Product
from ..results import Output
from ..schedule import count_row_tiles
from ..widen import SPAN, STEP
from ..words import fault_of_weights, has_aligned_rows, is_direct
from . import activations
from .choice import USUAL_TILE, Layer, Tiles, choose, pays_to_exchange
from .fragments import LINES, Form
from .jobs import Tile, Work
from .kernel import MOST_ROWS_READING_AHEAD, multiply_tiles
from .odd_rows import OddRows
from .products import BAND_ROWS
from .protocol import MULTIPLYING_WARPS
from .splits import add_partials


def declines(call: Product, device: Device) -> str | None:
    return fault_of_weights(call.weights)


def build(plan: Plan, call: Product) -> None:
    if exchanged := _exchanged(call, plan.device):
        for chunk in exchanged.chunks():
            _launch_tiles(plan, chunk, Tiles(USUAL_TILE, True, 1), is_transposed=True)
        return
    for chunk in call.chunks():
        x, weights = chunk.x, chunk.weights
        layer = Layer(weights.rows, weights.depth, x.scales is not None, is_direct(x), plan.device.multiprocessors)
        choice = choose(layer, x.rows)
        if isinstance(choice, FewRows):
            launch_few_rows(plan, chunk, choice)
        else:
            _launch_tiles(plan, chunk, choice)


def _exchanged(call: Product, device: Device) -> Product | None:
    """The transposed product, if that is faster. Its kernel has no term that varies along the other axis."""
    x, weights, (out, alpha, bias) = call.x, call.weights, call.results
    if x.scales is None or x.layout != SfLayout.layout_128x4 or bias is not None:
        return None
    if out.numel() == 0 or not pays_to_exchange(weights.rows, x.rows, device.multiprocessors):
        return None
    if (is_tensor(alpha) and alpha.numel() > 1) or not (
        has_aligned_rows(out) and has_aligned_rows(x.data) and is_direct(x)
    ):
        return None
    if out.shape[1] * out.element_size() % 16:  # TMA stores 16 bytes at a time, even past a row's end
        return None
    return call._replace(x=weights, weights=x, results=call.results._replace(out=out.mT))


def _box_rows(tile: Tile) -> int:
    """Where these do not divide the tile, two boxes overlap. The loader has no registers for more small ones."""
    rows = min(tile.rows & -tile.rows, tile.columns // 2)
    return max(rows, 32) if tile.rows > 160 else rows


def _arranged(plan: Plan, call: Product, tile: Tile) -> Operand:
    """In whole boxes, since TMA is slow to fill rows past the end with zeros. Nothing writes the further rows."""
    x, depth = call.x, call.weights.depth
    # Decoded values fit either 16-bit type, and the weights decode to float16 in fewer instructions.
    dtype = x.data.dtype if x.scales is None else torch.float16
    out = call.scratch.take("activations", (round_up(x.rows, _box_rows(tile)), round_up(depth, SPAN.value)), dtype)
    plan.launch(
        activations.arrange_span,
        grid_of_tiles((x.rows, depth), activations.ROWS.value, SPAN.value),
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


def swizzled(matrix: Operand, block_shape: list[int]) -> Descriptor:
    return Descriptor(matrix, block_shape, gl.NVMMASharedLayout(128, 8 * matrix.element_size(), 2))


def parted(codes: Operand) -> tuple[Operand, OddRows | None]:
    """The words that TMA can load, and the rest. Where K is an odd number of blocks, every other row is aligned."""
    (rows, width), stride = codes.shape, codes.stride(0)
    if has_aligned_rows(codes):
        return codes.view(torch.int32), None
    even = codes.as_strided((cdiv(rows, 2), width), (2 * stride, 1))
    return even.view(torch.int32), OddRows(unaligned(codes[1:].view(torch.int64)), stride // 4, rows // 2)


def options_for(programs: int, overlaps: bool) -> Options:
    """Three warpgroups share a program's registers, and the one that loads gives up most of its part."""
    return Options(MULTIPLYING_WARPS.value, registers=512 // programs // 3 // 8 * 8, overlaps=overlaps)


def scale_tiles(weights: Matrix, down: int, tile: Tile) -> Descriptor:
    across = cdiv(weights.depth, STEP.value)
    tiles = weights.scales.as_strided((down, across, 512), (across * 512, 512, 1))
    return Descriptor(tiles.view(torch.int32), [1, tile.depth // STEP.value, 128], gl.NVMMASharedLayout(0, 32, 3))


def _launch_tiles(plan: Plan, call: Product, choice: Tiles, is_transposed: bool = False) -> None:
    tile, work, out = choice.tile, _work(call, choice), call.results.out
    x = _arranged(plan, call, tile) if choice.is_arranged else call.x.data
    # Without splits any pointer will do, and the binary is the same.
    partials = call.weights.scales.view(torch.float32)
    if work.splits > 1:
        partials = call.scratch.take("partials", (work.jobs - work.whole_tiles, tile.rows * LINES.value), torch.float32)
    reads_ahead = tile.rows <= MOST_ROWS_READING_AHEAD and choice.programs == 1
    by_tma, odd_rows = parted(call.weights.data)
    plan.launch(
        multiply_tiles,
        (min(work.jobs, plan.device.multiprocessors * choice.programs),),
        options_for(choice.programs, overlaps=choice.is_arranged),
        codes=swizzled(by_tma, [tile.columns if odd_rows is None else tile.columns // 2, SPAN.value // 8]),
        scales=scale_tiles(call.weights, cdiv(call.weights.rows, TILE_ROWS), tile),
        x=swizzled(x, [_box_rows(tile), STEP.value]),
        transposed=swizzled(out.mT, [tile.columns, 128 // out.element_size()]) if is_transposed else None,
        odd_rows=odd_rows,
        output=Output.of(call.results),
        partials=partials,
        work=work,
        TILE=tile,
        FORM=Form(choice.is_arranged, odd_rows is not None, reads_ahead),
    )
    if work.splits > 1:
        plan.launch(
            add_partials,
            (tile.rows // BAND_ROWS.value, work.row_tiles * work.column_tiles - work.whole_tiles),
            Options(warps=8, overlaps=True),
            partials=partials,
            output=Output.of(call.results),
            work=work,
            tile_rows=tile.rows,
        )
