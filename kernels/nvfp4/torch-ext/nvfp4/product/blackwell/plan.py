"""Which products take the FP4 tensor cores. They need no scratch, and so no chunks."""

from ..._runtime import Device, Options, Plan
from ...quantization.decoder import Source
from ...quantization.scales import grid_of_tiles
from ..op import TENSOR_CORES, Product, wants_tensor_cores
from ..results import Target
from .kernel import TILE, multiply_scaled_tile


def declines(call: Product, device: Device) -> str | None:
    if not wants_tensor_cores():
        return f"{TENSOR_CORES} is not '1'"
    if call.x.scales is None:
        return "x is not quantised, which needs an input_global_scale"
    return None


def build(plan: Plan, call: Product) -> None:
    plan.launch(
        multiply_scaled_tile,
        grid_of_tiles(call.results.out.shape, TILE.value, TILE.value),
        Options(warps=8, stages=2),
        x=Source.of(call.x),
        weights=Source.of(call.weights),
        target=Target.of(call.results),
        rows=call.x.rows,
        columns=call.weights.rows,
        depth=call.weights.depth,
        X_LAYOUT=call.x.layout,
    )
