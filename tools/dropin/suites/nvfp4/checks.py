"""The rows of `dropin check`."""

from ...problem import Case
from .cases import Dequantize, Interleave, Linear, Product, Quantize
from .experts import Experts


def cases(on_gpu: bool) -> dict[str, Case]:
    """Real sizes on a GPU; sizes that the interpreter runs in a second without one."""
    rows, columns, depth = (4096, 5120, 5120) if on_gpu else (40, 130, 192)
    weights = f"n{columns}-k{depth}"
    experts = (32, 8, 2048, 768) if on_gpu else (3, 2, 64, 32)
    return {
        **{f"experts-t{tokens}": Experts(tokens, *experts, "skewed") for tokens in ((1, 64, 1024) if on_gpu else (4,))},
        f"mm-m{rows}-{weights}": Product(rows, columns, depth),
        f"linear-m4-{weights}": Linear(4, columns, depth),
        f"quantize-m{rows}-k{depth}": Quantize((rows, depth)),
        f"quantize-per-token-m4-k{depth}": Quantize((4, depth), global_scale="per-token"),
        f"dequantize-m{rows}-k{depth}": Dequantize(rows, depth),
        f"interleave-m{rows}-k{depth}": Interleave((rows, depth // 16)),
    }
