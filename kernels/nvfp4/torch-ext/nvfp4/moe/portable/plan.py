"""The sort, the two products and the sum."""

from ..._runtime import Options, Plan, cdiv
from ...layouts import Matrix
from ...product.portable.plan import PACKED_DEPTH, count_stages, packed_columns
from ...quantization.decoder import Source
from ..layer import Layer, Weights
from ..sorting import add_sort_and_tiles, count_tiles
from ..summing import add_sum
from .kernel import multiply_group


def build(plan: Plan, whole: Layer) -> None:
    columns = packed_columns(plan.device)
    for call in whole.chunks():
        height = 16 if call.is_within(12) else 64
        order = add_sort_and_tiles(plan, call, height)
        inner, results = call.take("inner", call.down.depth), call.take("results", call.up.depth)
        for x, projection, out in ((call.x, call.up, inner), (inner, call.down, results)):
            plan.launch(
                multiply_group,
                (count_tiles(call, height) * cdiv(projection.columns, columns),),
                Options(warps=4, stages=count_stages(plan.device)),
                x=Source.of(Matrix(x)),
                x_rows=x.shape[0],
                order=order,
                weights=Weights.of(projection, Source.of(projection.stacked)),
                out=out,
                ENDING=projection.ending,
                ROWS=height,
                COLUMNS=columns,
                DEPTH=PACKED_DEPTH,
            )
        add_sum(plan, call, order.rows, results)
