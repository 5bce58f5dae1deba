"""FlashMLA's modules, and those of its forks that keep the name."""

from .alias import Alias

# An installed FlashMLA keeps its metadata, which a call that is handed back needs, and which our decode accepts.
_FUNCTIONS = (
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
)
_ALIAS = Alias("flash-mla", _FUNCTIONS, stand_in=True, whole=True)

ALIASES = {"flash_mla": _ALIAS, "flash_mla.flash_mla_interface": _ALIAS}
