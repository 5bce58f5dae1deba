"""The rows of `dropin check`."""

from ...problem import Case
from .cases import Packed, Pool, Raster, Segment, Sparse, TopK
from .inputs import tile_sizes


def cases(on_gpu: bool) -> dict[str, Case]:
    """Real sizes on a GPU; sizes that the interpreter runs in a second without one. Gradients are included."""
    grid, heads = ((21, 30, 52), 2) if on_gpu else ((2, 3, 9), 1)
    sizes = tile_sizes(grid).tolist()
    tiles, shape = len(sizes), f"h{heads}-{'x'.join(map(str, grid))}"
    few = sizes[: 32 if on_gpu else 2]
    return {
        f"video-attention-{shape}": Raster(grid, 0.8 if on_gpu else 0.5, heads=heads),
        f"block-sparse-{shape}": Sparse(sizes, tiles, density=0.2, heads=heads),
        f"varlen-h{heads}-{len(few)}-blocks": Packed([Segment(sum(few), sum(few), few, few)], heads),
        f"block-mean-{shape}": Pool(sizes, heads=heads),
        f"topk-mask-{shape}": TopK((1, heads, tiles, tiles), -(-tiles // 5)),
    }
