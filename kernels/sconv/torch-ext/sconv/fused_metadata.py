"""A step's metadata in one launch."""

from collections.abc import Mapping

import torch
from torch import Tensor

from . import _runtime
from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_strided, check_tensor
from .metadata import SconvDecodeMetadata, SconvExtendMetadata, SconvMetadataOut
from .operands import INDICES, check_covers, checked_count
from .shared.metadata import fill_ragged, fill_uniform

HIS_ZEROS, HIS_PREFIX, HIS_SEQ_MINUS_EXT, HIS_ONES = range(4)

# SGLang's own limit, for the code that imports it. Nothing here is bound by it.
_FUSED_EXTEND_MAX_B = 2047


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
    B = checked_count("B", B)
    check_tensor("cache_indices", cache_indices, (B,), INDICES)
    outputs = _outputs(B, B, cache_indices.device, out)
    ops.fill_uniform.default(cache_indices, 1, *outputs)
    return _results(*outputs)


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
    B, T = checked_count("B", B), checked_count("T", T)
    check_covers("cache_indices", cache_indices, B, INDICES)
    device = cache_indices.device
    if device.type == "cpu" and not _runtime.INTERPRETED:
        return None
    if his_mode not in (HIS_ZEROS, HIS_PREFIX, HIS_SEQ_MINUS_EXT, HIS_ONES):
        raise ValueError(f"his_mode must be 0, 1, 2 or 3, got {his_mode!r}")
    outputs = _outputs(B, T, device, out)
    if his_mode == HIS_ONES:
        length = checked_count("draft_token_num", draft_token_num)
        checked_count("B * draft_token_num", B * length)
        ops.fill_uniform.default(cache_indices, length, *outputs)
    else:
        _check_lengths(extend_seq_lens, B, device)
        if his_mode != HIS_ZEROS:
            check_covers("his_src", his_src, B, INDICES, device)
        seen = None if his_mode == HIS_ZEROS else his_src
        ops.fill_ragged.default(cache_indices, extend_seq_lens, seen, his_mode == HIS_SEQ_MINUS_EXT, *outputs)
    return _results(*outputs)


def _check_lengths(lengths: Tensor | None, batch: int, device: torch.device) -> None:
    check_covers("extend_seq_lens", lengths, batch, INDICES, device)
    if lengths is not None and not lengths.is_contiguous():
        raise ValueError(f"extend_seq_lens must be contiguous, got strides {lengths.stride()}")


def _outputs(batch: int, tokens: int, device: torch.device, out: Mapping[str, object] | None) -> list[Tensor]:
    forms = (
        ("query_start_loc", (batch + 1,), torch.int32),
        ("has_initial_state", (batch,), torch.bool),
        ("cache_mask", (batch, 1, 1), torch.bool),
        ("safe_idx", (batch,), torch.int64),
        ("cu", (batch + 1,), torch.int64),
        ("si", (tokens,), torch.int32),
    )
    if out is None:
        return [torch.empty(shape, dtype=dtype, device=device) for _, shape, dtype in forms]
    if not isinstance(out, Mapping):
        raise TypeError(f"out must be a dict of six tensors, got {type(out).__name__}")
    outputs = []
    for key, shape, dtype in forms:
        tensor = out.get(key)
        if not isinstance(tensor, Tensor):
            raise TypeError(f"out['{key}'] must be a tensor, got {type(tensor).__name__}")
        check_strided(f"out['{key}']", tensor, shape, (dtype,), device)
        if not tensor.is_contiguous():
            raise ValueError(f"out['{key}'] must be contiguous, got strides {tensor.stride()}")
        outputs.append(tensor)
    return outputs


def _results(
    query_start_loc: Tensor, has_initial_state: Tensor, cache_mask: Tensor, safe_idx: Tensor, cu: Tensor, si: Tensor
) -> tuple[Tensor, Tensor, SconvDecodeMetadata]:
    return query_start_loc, has_initial_state, {"cache_mask": cache_mask, "safe_idx": safe_idx, "cu": cu, "si": si}


_OUTPUTS = (
    "Tensor(a!) query_start_loc, Tensor(b!) has_initial_state, Tensor(c!) cache_mask, Tensor(d!) safe_idx, "
    "Tensor(e!) cu, Tensor(f!) si"
)

torch.library.define(add_op_namespace_prefix("fill_uniform"), f"(Tensor slots, SymInt length, {_OUTPUTS}) -> ()")
torch.library.impl(add_op_namespace_prefix("fill_uniform"), "default", fill_uniform)
torch.library.register_fake(add_op_namespace_prefix("fill_uniform"), lambda *_: None)

torch.library.define(
    add_op_namespace_prefix("fill_ragged"),
    f"(Tensor slots, Tensor lengths, Tensor? seen, bool counts_new, {_OUTPUTS}) -> ()",
)
torch.library.impl(add_op_namespace_prefix("fill_ragged"), "default", fill_ragged)
torch.library.register_fake(add_op_namespace_prefix("fill_ragged"), lambda *_: None)
