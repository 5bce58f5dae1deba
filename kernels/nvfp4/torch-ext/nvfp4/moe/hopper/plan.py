"""The sort, the gather, the two products and the sum."""

from ..._runtime import Device, Operand, Options, Plan, Strided, cdiv, varying
from ...layouts import TILE_ROWS, Matrix, round_up
from ...product.hopper.plan import options_for, parted, scale_tiles, swizzled
from ...product.widen import SPAN, STEP
from ...quantization.decoder import Source
from ..alignment import fault_of_experts
from ..few_routes.plan import are_few, launch_few_routes
from ..layer import Layer, Projection, Routes, Weights
from ..sorting import Order, add_sort, count_tiles
from ..summing import add_sum
from . import gathering
from .forms import Form, choose
from .kernel import multiply_groups

_DEEPEST_IN_ONE_WAVE = 4096


def declines(call: Layer, device: Device) -> str | None:
    return fault_of_experts(call)


def build(plan: Plan, whole: Layer) -> None:
    if are_few(whole):
        launch_few_routes(plan, whole)
        return
    for call in whole.chunks():
        form, channels = choose(call), call.down.depth
        order = add_sort(plan, call, form.tile.rows, lists_tokens=False)
        tokens = call.take("results", round_up(call.up.depth, SPAN.value))
        inner = call.take("inner", round_up(channels, SPAN.value) if form.is_short else channels)
        results = call.take("results", call.up.depth)  # in the tokens' memory
        _gather(plan, call, order, form, tokens, inner)
        _multiply(plan, call, order, form, tokens, call.up, inner)
        _multiply(plan, call, order, form, inner, call.down, results)
        add_sum(plan, call, order.rows, results)


def _gather(plan: Plan, call: Layer, order: Order, form: Form, tokens: Operand, inner: Operand) -> None:
    plan.launch(
        gathering.gather_tokens,
        (1 + cdiv(call.routes, gathering.ROUTES.value) * cdiv(call.up.depth, SPAN.value),),
        Options(warps=4, overlaps=True),
        x=Source.of(Matrix(call.x)),
        routes=Routes.of(call),
        order=order,
        out=tokens,
        inner=inner if inner.shape[1] > call.down.depth else None,
        sizes=(call.up.depth, inner.shape[1]),
        height=varying(form.tile.rows),
    )


def _programs(device: Device, form: Form, projection: Projection) -> int:
    """Two that share a multiprocessor run unevenly. If jobs are long, a second wave lets the GPU even that out."""
    waves = 2 if form.is_short and projection.depth > _DEEPEST_IN_ONE_WAVE else 1
    return waves * device.multiprocessors * form.programs


def _multiply(
    plan: Plan, call: Layer, order: Order, form: Form, x: Operand, projection: Projection, out: Operand
) -> None:
    across, weights = cdiv(projection.columns, TILE_ROWS), projection.stacked
    by_tma, odd_rows = parted(weights.data)
    plan.launch(
        multiply_groups,
        (min(count_tiles(call, form.tile.rows) * across, _programs(plan.device, form, projection)),),
        options_for(form.programs, overlaps=True),
        codes=swizzled(by_tma, [TILE_ROWS if odd_rows is None else TILE_ROWS // 2, SPAN.value // 8]),
        scales=scale_tiles(weights, call.experts * across, form.tile),
        x=swizzled(x, [form.box, STEP.value]),
        odd_rows=odd_rows,
        order=order,
        weights=Weights.of(projection, None),
        out=Strided(out, out.strides[:1]),
        TILE=form.tile,
        HEIGHTS=form.heights,
        ENDING=projection.ending,
    )
