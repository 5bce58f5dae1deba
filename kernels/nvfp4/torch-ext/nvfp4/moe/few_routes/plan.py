"""Each route reads its expert for itself, so a decode step needs three launches and no sort."""

from ..._runtime import Options, Plan, Strided, cdiv, next_power_of_2
from ...product.few_rows.kernel import Loads
from ...product.few_rows.plan import count_programs, form_of
from ...product.widen import SPAN
from ...product.words import alignment_of_codes, in_words
from ..alignment import aligned_tokens
from ..layer import Layer, Routes, Weights
from ..summing import add_sum
from .kernel import multiply_route

_LEAST_ROWS = 8  # of a warp's product
# Routes that share an expert decode it twice. Over so many bytes, that costs more than a sort.
_MOST_BYTES = 48 << 20
_MOST_ROUTES = 2**16 - 1  # of a grid


def are_few(call: Layer) -> bool:
    bytes_of_a_route = (call.up.codes.numel() + call.down.codes.numel()) // call.total_experts
    most = max(min(call.total_experts // 4, _MOST_BYTES // max(bytes_of_a_route, 1)), int(call.ids.shape[1]))
    return call.routes <= min(most, _MOST_ROUTES)


def launch_few_routes(plan: Plan, call: Layer) -> None:
    device, inner, results = plan.device, call.take("inner", call.down.depth), call.take("results", call.up.depth)
    # As for one token, so that no other binary is needed for two.
    busy = cdiv(int(call.ids.shape[1]) * call.experts, call.total_experts)
    for x, projection, out in ((aligned_tokens(plan, call), call.up, inner), (inner, call.down, results)):
        programs, weights = count_programs(projection.columns), projection.stacked
        form = form_of(_LEAST_ROWS, cdiv(programs * busy, device.multiprocessors), projection.depth)
        warps = min(form.warps, next_power_of_2(cdiv(projection.depth, SPAN.value * form.runs // 2)))
        plan.launch(
            multiply_route,
            (programs, 1, call.routes),
            Options(warps=warps, registers=2048 // form.resident_warps // 8 * 8, overlaps=device.overlaps),
            x=Strided(x, x.strides[:1]),
            routes=Routes.of(call),
            weights=Weights.of(projection, in_words(weights)),
            out=out,
            ENDING=projection.ending,
            LOADS=Loads(form.rows, form.runs, alignment_of_codes(weights), 0, device.capability >= 89),
            OVERLAPS=device.overlaps,
        )
    add_sum(plan, call, None, results)
