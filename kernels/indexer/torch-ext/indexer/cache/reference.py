"""The cache's writers and gather in plain torch."""

import torch
from torch import Tensor

_FP8 = torch.float8_e4m3fn


def split_pages(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Copies of the FP8 keys [pages, P, 128] and their float32 scales [pages, P]."""
    codes, scales = _regions(cache)
    return codes.clone().view(_FP8), scales.clone(memory_format=torch.contiguous_format).view(torch.float32)[..., 0]


def indexer_k_quant_and_cache(
    k: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quant_block_size: int, kv_cache_dtype: str
) -> None:
    keys = k[: len(slot_mapping)].float()
    scales = _scales(keys)
    if kv_cache_dtype == "ue8m0":
        rounded = ((scales.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
        scales = rounded.where(scales.isfinite(), scales)
    _store(kv_cache, slot_mapping, keys / scales, scales)


def fused_store_index_k_cache(
    key: Tensor, index_k_with_scale: Tensor, out_cache_loc: Tensor, page_size: int = 64
) -> None:
    keys = key.float()
    scales = _scales(keys)
    _store(index_k_with_scale, out_cache_loc, keys * (torch.ones_like(scales) / scales), scales)


def cp_gather_indexer_k_quant_cache(
    kv_cache: Tensor, dst_k: Tensor, dst_scale: Tensor, block_table: Tensor, cu_seq_lens: Tensor
) -> None:
    codes, scales = _regions(kv_cache)
    pages, page_size = codes.shape[:2]
    bounds = cu_seq_lens.tolist()
    for table, start, end in zip(block_table, bounds, bounds[1:], strict=False):
        rows = torch.arange(len(dst_k), device=dst_k.device)[max(start, 0) : max(end, 0)]
        entries, places = (rows - start) // page_size, (rows - start) % page_size
        own = torch.cat([table, table.new_full((1,), -1)])[entries.clamp(max=len(table))]
        found = (own >= 0) & (own < pages)
        for source, target in ((codes, dst_k), (scales, dst_scale if dst_scale.ndim == 2 else dst_scale[:, None])):
            target.view(torch.uint8)[rows] = 0
            target.view(torch.uint8)[rows[found]] = source[own[found], places[found]]


def _regions(cache: Tensor) -> tuple[Tensor, Tensor]:
    """Views of each page's codes [pages, P, 128] and of its scales' bytes [pages, P, 4]."""
    pages = cache.flatten(1)
    page_size = pages.shape[1] // 132
    codes, scales = pages.split([128 * page_size, 4 * page_size], 1)
    return codes.unflatten(1, (page_size, 128)), scales.unflatten(1, (page_size, 4))


def _scales(keys: Tensor) -> Tensor:
    # By a tensor, since on a GPU torch would multiply by a number's rounded reciprocal.
    absmax = keys.abs().amax(1, keepdim=True).clamp(min=1e-4)
    return (absmax / torch.full_like(absmax, 448)).where(absmax.isfinite(), torch.nan)


def _store(cache: Tensor, slots: Tensor, scaled: Tensor, scales: Tensor) -> None:
    cached_codes, cached_scales = _regions(cache)
    pages, page_size = cached_codes.shape[:2]
    kept = (slots >= 0) & (slots < pages * page_size)
    places = slots[kept] // page_size, slots[kept] % page_size
    codes = scaled.clamp(-448, 448).to(_FP8).view(torch.uint8)
    cached_codes[places] = codes.where(scales.isfinite(), 0x7F)[kept]
    cached_scales[places] = scales.view(torch.uint8)[kept]
