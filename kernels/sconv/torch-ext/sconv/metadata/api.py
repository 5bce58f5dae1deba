"""A step's metadata in one launch."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from .. import _runtime
from .keys import KEYS, SconvDecodeMetadata, SconvExtendMetadata, SconvMetadataOut
from .op import DECODE, EXTEND, Decode, Extend, checked_counts


def fused_decode_sconv_metadata(
    B: int, cache_indices: Tensor, out: SconvMetadataOut | None = None
) -> tuple[Tensor, Tensor, SconvDecodeMetadata]:
    """The metadata of `B` sequences that each have a history and one new token.

    Args:
        cache_indices: contiguous int32 or int64 [B], with -1 for padding.
        out: six contiguous tensors to fill and return, instead of new ones.

    Returns:
        `(query_start_loc, has_initial_state, meta)`.
    """
    return DECODE(Decode(B, cache_indices) if out is None else Decode(B, cache_indices, *_unpacked(out)))


def fused_extend_sconv_metadata(
    *,
    B: int,
    T: int,
    cache_indices: Tensor,
    his_mode: int,
    extend_seq_lens: Tensor | None = None,
    his_src: Tensor | None = None,
    draft_token_num: int | None = None,
    out: SconvMetadataOut | None = None,
) -> tuple[Tensor, Tensor, SconvExtendMetadata] | None:
    """The metadata of `B` sequences packed into `T` tokens, whose surplus joins the last sequence.

    Args:
        cache_indices: int32 or int64 [>= B], with -1 for padding.
        his_mode: which sequences have a history. `HIS_ZEROS`: none. `HIS_PREFIX`: those with `his_src > 0`.
            `HIS_SEQ_MINUS_EXT`: those with `his_src > extend_seq_lens`. `HIS_ONES`: all.
        extend_seq_lens: contiguous int32 or int64 [>= B], the lengths in every mode but `HIS_ONES`.
        his_src: int32 or int64 [>= B].
        draft_token_num: every length, in mode `HIS_ONES`.
        out: six contiguous tensors to fill and return, instead of new ones.

    Returns:
        `(query_start_loc, has_initial_state, meta)`. As in SGLang, None for indices on the CPU, which tells the caller
        to use `precompute_helion_extend_metadata`.
    """
    if isinstance(cache_indices, Tensor) and cache_indices.device.type == "cpu" and not _runtime.INTERPRETED:
        checked_counts(B, T, cache_indices)
        return None
    outputs = () if out is None else _unpacked(out)
    return EXTEND(Extend(B, T, cache_indices, his_mode, extend_seq_lens, his_src, draft_token_num, *outputs))


def _unpacked(out: Any) -> list[Tensor]:
    if not isinstance(out, (dict, Mapping)):
        raise TypeError(f"out must be a dict of six tensors, got {type(out).__name__}")
    for key in KEYS:
        if out.get(key) is None:
            raise TypeError(f"out['{key}'] must be a tensor, got NoneType")
    return [out[key] for key in KEYS]
