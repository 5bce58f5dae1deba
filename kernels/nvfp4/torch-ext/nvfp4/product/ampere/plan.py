"""Which products the Ampere kernels take, and their launches."""

import torch

from ..._runtime import Device, Options, Plan, cdiv
from ..few_rows.plan import FewRows, launch_few_rows
from ..op import Product
from ..results import Output, in_splits
from ..schedule import count_row_tiles
from ..words import alignment_of_codes, fault_of_weights, in_words, is_direct
from .choice import MOST_ROWS_BESIDE_TCGEN05, Layer, Tile, choose, fewest_rows_for_cublas, has_tcgen05
from .cublas import multiply_decoded
from .kernel import multiply_warp_tile
from .layouts import COLUMNS


def declines(call: Product, device: Device) -> str | None:
    if fault := fault_of_weights(call.weights):
        return fault
    if has_tcgen05(device) and call.x.rows > MOST_ROWS_BESIDE_TCGEN05 and not _is_for_cublas(call, device):
        return f"the portable path has this GPU's faster instructions for over {MOST_ROWS_BESIDE_TCGEN05} rows"
    return None


def build(plan: Plan, call: Product) -> None:
    if _is_for_cublas(call, plan.device):
        multiply_decoded(plan, call)
        return
    for chunk in call.chunks():
        x, weights = chunk.x, chunk.weights
        choice = choose(Layer(weights.rows, weights.depth, x.scales is not None, is_direct(x)), x.rows, plan.device)
        if isinstance(choice, FewRows):
            launch_few_rows(plan, chunk, choice)
        else:
            _launch_tiles(plan, chunk, *choice)


def _is_for_cublas(call: Product, device: Device) -> bool:
    """Never float16, whose float32 sums torch refuses once a program has set `allow_fp16_accumulation`."""
    fewest = fewest_rows_for_cublas(call.weights.depth, device)
    return call.x.data.dtype != torch.float16 and fewest is not None and call.weights.rows > 0 and call.x.rows >= fewest


def _launch_tiles(plan: Plan, call: Product, tile: Tile, splits: int) -> None:
    x, weights = call.x, call.weights
    if x.scales is not None or not is_direct(x):
        # Decoded values fit either 16-bit type, and the weights decode to float16 in fewer instructions.
        x = call.scratch.decoded("activations", x, x.data.dtype if x.scales is None else torch.float16)
    with in_splits(plan, call.scratch, call.results, splits) as target:
        plan.launch(
            multiply_warp_tile,
            (count_row_tiles(x.rows, tile.rows) * cdiv(weights.rows, COLUMNS.value), splits),
            Options(warps=tile.warps),
            x=in_words(x).data,
            weights=in_words(weights),
            output=Output.of(call.results)._replace(target=target),
            depth=weights.depth,
            TILE=tile,
            ALIGNMENT=alignment_of_codes(weights),
        )
