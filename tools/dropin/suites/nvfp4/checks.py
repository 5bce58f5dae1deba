"""The rows of `dropin check`."""

from ...problem import Case
from .cases import Dequantize, Interleave, Linear, Product, Quantize


def cases(on_gpu: bool) -> dict[str, Case]:
    """Real sizes on a GPU; sizes that the interpreter runs in a second without one."""
    rows, columns, depth = (4096, 5120, 5120) if on_gpu else (40, 130, 192)
    weights = f"n{columns}-k{depth}"
    return {
        f"mm-m{rows}-{weights}": Product(rows, columns, depth),
        f"linear-m4-{weights}": Linear(4, columns, depth),
        f"quantize-m{rows}-k{depth}": Quantize((rows, depth)),
        f"quantize-per-token-m4-k{depth}": Quantize((4, depth), global_scale="per-token"),
        f"dequantize-m{rows}-k{depth}": Dequantize(rows, depth),
        f"interleave-m{rows}-k{depth}": Interleave((rows, depth // 16)),
    }
