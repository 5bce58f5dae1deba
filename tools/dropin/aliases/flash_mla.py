"""FlashMLA's modules, and those of its forks that keep the name."""

from collections.abc import Callable
from typing import Any

from .alias import Alias, CallsWith, Reason, cuda_major

_VARIABLE_LENGTH = ("flash_attn_varlen_func", "flash_attn_varlen_kvpacked_func", "flash_attn_varlen_qkvpacked_func")
# Query tokens times heads.
_MOST_FP8_ROWS = 16


def faster_on_blackwell() -> str | None:
    return "FlashMLA has kernels for this GPU, where ours would take the portable path" if cuda_major() == 10 else None


def needs_its_own_schedule() -> str | None:
    """On any other GPU, FlashMLA cannot make one."""
    return "a call that is handed back needs FlashMLA's own schedule" if cuda_major() in (9, 10) else None


def wide_fp8_decodes(has_its_kernel: Callable[[], bool]) -> CallsWith:
    """FlashMLA multiplies in FP8. Ours widens to float16, which pays only while reading the cache takes longest."""

    def reason() -> str | None:
        return f"FlashMLA's FP8 decode is faster beyond {_MOST_FP8_ROWS} rows a request" if has_its_kernel() else None

    def is_wide(q: Any) -> bool:
        return getattr(q, "ndim", None) == 4 and q.shape[1] * q.shape[2] > _MOST_FP8_ROWS

    return CallsWith("descale_q", reason, is_wide)


# It has no dense decode there.
SPARSE_ON_BLACKWELL = CallsWith("indices", faster_on_blackwell)
LEFT: dict[str, tuple[Reason, ...]] = {
    **dict.fromkeys((*_VARIABLE_LENGTH, "flash_mla_sparse_fwd"), (faster_on_blackwell,)),
    "flash_mla_with_kvcache": (SPARSE_ON_BLACKWELL, wide_fp8_decodes(lambda: cuda_major() == 9)),
    "get_mla_decoding_metadata": (needs_its_own_schedule,),
}
# An installed FlashMLA keeps its `get_mla_metadata` and `FlashMLASchedMeta`, which our decode accepts.
_ALIAS = Alias("flash-mla", tuple(LEFT), left=LEFT, stand_in=True, whole=True)

ALIASES = {"flash_mla": _ALIAS, "flash_mla.flash_mla_interface": _ALIAS}
