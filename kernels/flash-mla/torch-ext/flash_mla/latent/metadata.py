"""FlashMLA's scheduling metadata.

Work is scheduled on the device in every call, so the object only remembers the shapes of its first use,
and metadata in tensors is never read.
"""

import functools
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._runtime import check_strided, check_tensor

_SCHEDULE_WIDTH = 8  # SGLang copies a schedule into rows of this many


@dataclass
class FlashMLASchedMeta:
    """Pass one to `flash_mla_with_kvcache`. It may be reused for equal shapes, whatever the lengths."""

    @dataclass
    class Config:
        b: int
        s_q: int
        h_q: int
        page_block_size: int
        h_k: int
        causal: bool
        is_fp8_kvcache: bool
        topk: int | None
        extra_page_block_size: int | None
        extra_topk: int | None
        enable_batch_invariant: bool = False

    have_initialized: bool = False
    config: Config | None = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


_CONFIG_FIELDS = tuple(field.name for field in fields(FlashMLASchedMeta.Config))


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Return fresh `(tile_scheduler_metadata, num_splits)`. As in FlashMLA, arguments are ignored."""
    return FlashMLASchedMeta(), None


def get_mla_decoding_metadata(
    seqlens_k: Tensor,
    num_q_tokens_per_head_k: int,
    h_k: int,
    h_q: int | None = None,
    is_fp8_kvcache: bool = False,
    topk: int | None = None,
    use_legacy: bool = False,
) -> tuple[Tensor, Tensor]:
    """Return `(tile_scheduler_metadata, num_splits)` as int32 tensors of zeros, [1, 8] and [b + 1].

    They are for callers that copy a schedule into buffers of their own. Decode needs none, so only the size and the
    device of `seqlens_k`, int32 [b], matter. They are no schedule for FlashMLA's own kernels.
    """
    return _blank_schedule("seqlens_k", seqlens_k)


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """vLLM's name for `get_mla_decoding_metadata`."""
    return _blank_schedule("cache_seqlens", cache_seqlens)


def _blank_schedule(name: str, lengths: Tensor) -> tuple[Tensor, Tensor]:
    check_strided(name, lengths, ("b",), (torch.int32,))
    zeros = lengths.new_zeros(_SCHEDULE_WIDTH + lengths.shape[0] + 1)
    return zeros[None, :_SCHEDULE_WIDTH], zeros[_SCHEDULE_WIDTH:]


def check_tensor_metadata(schedule: Any, num_splits: Any) -> None:
    if not isinstance(schedule, Tensor):
        raise TypeError(f"tile_scheduler_metadata must come from get_mla_metadata(), got {type(schedule).__name__}")
    check_tensor("tile_scheduler_metadata", schedule, ("parts", "width"), (torch.int32,))
    check_tensor("num_splits", num_splits, ("b + 1",), (torch.int32,))


def config_of(
    q: Any, cache: Any, causal: bool, is_fp8: bool, indices: Any, extra_cache: Any, extra_indices: Any, invariant: bool
) -> tuple[Any, ...]:
    """The fields of an unchecked call's `Config`. Empty if its arguments have no such sizes, and so fail its checks."""
    try:
        batch, s_q, heads, _ = q.shape
        _, page_size, kv_heads, _ = cache.shape
        topk = None if indices is None else indices.shape[2]
        if extra_cache is None:
            return batch, s_q, heads, page_size, kv_heads, causal, is_fp8, topk, None, None, invariant
        return (
            batch,
            s_q,
            heads,
            page_size,
            kv_heads,
            causal,
            is_fp8,
            topk,
            extra_cache.shape[1],
            extra_indices.shape[2],
            invariant,
        )
    except (AttributeError, IndexError, TypeError, ValueError):
        return ()


def is_reusable(metadata: FlashMLASchedMeta, config: tuple[Any, ...]) -> bool:
    # Spelt out, since every decode call comes here, and `dataclasses.astuple` takes longer than a launch.
    first: Any = metadata.config
    return config == (
        first.b,
        first.s_q,
        first.h_q,
        first.page_block_size,
        first.h_k,
        first.causal,
        first.is_fp8_kvcache,
        first.topk,
        first.extra_page_block_size,
        first.extra_topk,
        first.enable_batch_invariant,
    )


def refuse_reuse(metadata: FlashMLASchedMeta, config: tuple[Any, ...]) -> None:
    for name, now in zip(_CONFIG_FIELDS, config, strict=True):
        first = getattr(metadata.config, name)
        if first != now:
            raise ValueError(
                f"tile_scheduler_metadata was first used with {name}={first}, got {name}={now}; "
                "call get_mla_metadata() again when shapes change"
            )


def record_use(metadata: FlashMLASchedMeta, config: tuple[Any, ...], result: Tensor) -> None:
    metadata.have_initialized = True
    metadata.config = FlashMLASchedMeta.Config(*config)
    if metadata.tile_scheduler_metadata is not None:
        return
    # Callers may expect tensors here after the first call; there is no schedule to put in them.
    is_traced = is_compiling() or type(result) is not Tensor
    nothing = result.new_empty(0, dtype=torch.int32) if is_traced else _empty_schedule(result.device)
    metadata.tile_scheduler_metadata = metadata.num_splits = nothing


@functools.cache
def _empty_schedule(device: torch.device) -> Tensor:
    """One serves all: servers take fresh metadata at every step, and even an empty tensor is slow to make."""
    with torch.inference_mode(False):
        return torch.empty(0, dtype=torch.int32, device=device)
