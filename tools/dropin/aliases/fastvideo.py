"""FastVideo's modules."""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

from .alias import Alias
from .flashinfer import faster_on_blackwell

_VIDEO = ("video_sparse_attn", "video_sparse_attn_bshd")
_SPARSE = ("block_sparse_attn", "block_sparse_attn_from_indices")
_TILING = (
    "build_vsa_metadata",
    "construct_variable_block_sizes",
    "get_non_pad_index",
    "get_reverse_tile_partition_indices",
    "get_tile_partition_indices",
)
_LARGE_BLOCKS = tuple(f"block_sparse_attn_{size}{layout}" for size in (128, 256) for layout in ("", "_bshd"))
_ROW_SPLIT = ("_mm_fp4", "_mm_fp4_chunked", "_mm_fp4_row_chunks", "_mm_fp4_row_split")


def _without_query_sizes(vsa: ModuleType, original: Any) -> Callable[..., Any]:
    """The package `vsa`, which SGLang imports, came before FastVideo gave queries their own block sizes."""

    def video_sparse_attn(
        q: Any, k: Any, v: Any, variable_block_sizes: Any, topk: int, block_size: Any, compress_attn_weight: Any = None
    ) -> Any:
        # Here a number is the side of a tile, not its volume.
        tile = (block_size,) * 3 if isinstance(block_size, int) else block_size
        return vsa.video_sparse_self_attn(q, k, v, variable_block_sizes, topk, tile, compress_attn_weight)

    return video_sparse_attn


_vsa = partial(Alias, "vsa", stand_in=True)

ALIASES = {
    "vsa": _vsa(
        ("block_sparse_attn", "video_sparse_attn"), adapters={"video_sparse_attn": _without_query_sizes}, whole=True
    ),
    "fastvideo_kernel": _vsa((*_VIDEO, *_SPARSE, "block_sparse_attn_varlen", *_TILING), ("VSA_TILE_SIZE",)),
    "fastvideo_kernel.ops": _vsa(_VIDEO),
    "fastvideo_kernel.block_sparse_attn": _vsa((*_SPARSE, "block_sparse_attn_triton", "_map_to_index")),
    "fastvideo_kernel.block_sparse_attn_256": _vsa(_LARGE_BLOCKS),
    "fastvideo_kernel.block_sparse_attn_varlen": _vsa(("block_sparse_attn_varlen",)),
    "fastvideo_kernel.triton_kernels.fused_compress_topk": _vsa(("fused_block_mean", "fused_topk_mask")),
    "fastvideo_kernel.vsa_utils": _vsa((*_TILING, "_canonicalize_device"), ("VSA_TILE_SIZE",)),
    "fastvideo.layers.quantization.nvfp4_config": Alias(
        "nvfp4", _ROW_SPLIT, left=dict.fromkeys(_ROW_SPLIT, (faster_on_blackwell,)), stand_in="row_split"
    ),
}
