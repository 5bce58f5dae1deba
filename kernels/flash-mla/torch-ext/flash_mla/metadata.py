"""FlashMLA's scheduling metadata.

Work is scheduled on the device in every call, so this object only remembers the shapes of its first use.
"""

from dataclasses import dataclass, fields

import torch
from torch import Tensor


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

    have_initialized: bool = False
    config: Config | None = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


_CONFIG_FIELDS = tuple(field.name for field in fields(FlashMLASchedMeta.Config))


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """Return fresh `(tile_scheduler_metadata, num_splits)`. As in FlashMLA, arguments are ignored."""
    return FlashMLASchedMeta(), None


def check_reuse(metadata: FlashMLASchedMeta, config: FlashMLASchedMeta.Config) -> None:
    if not metadata.have_initialized:
        return
    # Field by field, because torch.compile cannot compare dataclasses that hold symbolic sizes.
    for name in _CONFIG_FIELDS:
        first, now = getattr(metadata.config, name), getattr(config, name)
        if first != now:
            raise ValueError(
                f"tile_scheduler_metadata was first used with {name}={first}, got {name}={now}; "
                "call get_mla_metadata() again when shapes change"
            )


def record_use(metadata: FlashMLASchedMeta, config: FlashMLASchedMeta.Config, device: torch.device) -> None:
    if not metadata.have_initialized:
        metadata.have_initialized = True
        metadata.config = config
        # Callers may expect tensors here after the first call; there is no schedule to put in them.
        metadata.tile_scheduler_metadata = metadata.num_splits = torch.empty(0, dtype=torch.int32, device=device)
