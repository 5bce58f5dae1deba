"""FlashMLA's modules, and those of its forks that keep the name."""

from .alias import Alias, CallsWith, Reason, cuda_major

_VARIABLE_LENGTH = ("flash_attn_varlen_func", "flash_attn_varlen_kvpacked_func", "flash_attn_varlen_qkvpacked_func")


def faster_on_blackwell() -> str | None:
    return "FlashMLA has kernels for this GPU, where ours would take the portable path" if cuda_major() == 10 else None


def needs_its_own_schedule() -> str | None:
    """On any other GPU, FlashMLA cannot make one."""
    return "a call that is handed back needs FlashMLA's own schedule" if cuda_major() in (9, 10) else None


LEFT: dict[str, Reason] = {
    **dict.fromkeys((*_VARIABLE_LENGTH, "flash_mla_sparse_fwd"), faster_on_blackwell),
    # It has no dense decode there.
    "flash_mla_with_kvcache": CallsWith("indices", faster_on_blackwell),
    "get_mla_decoding_metadata": needs_its_own_schedule,
}
# An installed FlashMLA keeps its `get_mla_metadata` and `FlashMLASchedMeta`, which our decode accepts.
_ALIAS = Alias("flash-mla", tuple(LEFT), left=LEFT, stand_in=True, whole=True)

ALIASES = {"flash_mla": _ALIAS, "flash_mla.flash_mla_interface": _ALIAS}
