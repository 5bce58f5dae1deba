"""The sort, the two products and the sum."""

from ..._runtime import Device, Options, Plan, Strided, cdiv
from ...product.ampere.choice import Tile, tiles_for
from ...product.ampere.layouts import COLUMNS
from ...product.words import alignment_of_codes, in_words
from ..alignment import aligned_tokens, fault_of_experts
from ..few_routes.plan import are_few, launch_few_routes
from ..layer import Layer, Weights
from ..sorting import add_sort_and_tiles, count_tiles
from ..summing import add_sum
from .kernel import multiply_warp_group

# Half as deep as the dense product's, since an expert's depth may be only a few steps.
_SHORTEST = Tile(16, steps=2, stages=3, parts=2, across=2)


def declines(call: Layer, device: Device) -> str | None:
    return fault_of_experts(call)


def _choose(call: Layer, device: Device) -> Tile:
    """The shortest that holds most experts' rows, whose counts scatter around their mean."""
    _, *taller, tallest = tiles_for(device)
    shorter = [_SHORTEST, *taller]
    return next((tile for tile in shorter if call.is_within(3 * tile.rows // 4)), tallest)


def build(plan: Plan, whole: Layer) -> None:
    if are_few(whole):
        launch_few_routes(plan, whole)
        return
    for call in whole.chunks():
        tile, tokens = _choose(call, plan.device), aligned_tokens(plan, call)
        order = add_sort_and_tiles(plan, call, tile.rows)
        inner, results = call.take("inner", call.down.depth), call.take("results", call.up.depth)
        for x, projection, out in ((tokens, call.up, inner), (inner, call.down, results)):
            plan.launch(
                multiply_warp_group,
                (count_tiles(call, tile.rows) * cdiv(projection.columns, COLUMNS.value),),
                Options(warps=tile.warps),
                x=Strided(x, x.strides[:1]),
                order=order,
                weights=Weights.of(projection, in_words(projection.stacked)),
                out=out,
                ENDING=projection.ending,
                TILE=tile,
                ALIGNMENT=alignment_of_codes(projection.stacked),
            )
        add_sum(plan, call, order.rows, results)
