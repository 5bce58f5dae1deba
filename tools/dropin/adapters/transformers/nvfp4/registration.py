"""`dropin.install("transformers")`: leading NVFP4 checkpoints to our quantizer, and no others."""

import functools
import logging
from typing import Any

from transformers.quantizers.auto import AutoHfQuantizer

from .config import NVFP4Config
from .saving import SavedConfig
from .schemes import COMPRESSED_TENSORS, MODELOPT, mentions_nvfp4, obstacles

LOG = logging.getLogger("dropin")


@functools.cache
def register() -> None:
    """Transformers registers a quantizer for a whole method, and both methods have other schemes too."""
    supports, merge = AutoHfQuantizer.supports_quant_method, AutoHfQuantizer.merge_quantization_configs

    def supports_modelopt(stored: Any) -> bool:
        stored = _as_read(stored)
        return stored.get("quant_method") == MODELOPT or supports(stored)

    def choose(stored: Any, given: Any) -> Any:
        stored = _as_read(stored)
        if not isinstance(stored, dict) or stored.get("quant_method") not in (MODELOPT, COMPRESSED_TENSORS):
            return merge(stored, given)
        if given is not None and not isinstance(given, NVFP4Config):
            return merge(stored, given)
        if reasons := "; ".join(obstacles(stored)):
            # Transformers has no reader of its own for ModelOpt, and would load the codes without their scales.
            if given is not None or (stored["quant_method"] == MODELOPT and not supports(stored)):
                raise ValueError(f"dropin cannot load this checkpoint: in its quantization_config, {reasons}")
            if mentions_nvfp4(stored):
                LOG.warning("dropin leaves this checkpoint to Transformers, which may expand it: %s", reasons)
            return merge(stored, given)
        if stored.get("kv_cache_scheme"):
            LOG.warning("dropin keeps the cache in the model's dtype, so the checkpoint's kv_cache_scheme is not used")
        return given or NVFP4Config()

    AutoHfQuantizer.supports_quant_method = staticmethod(supports_modelopt)  # type: ignore[assignment, method-assign]
    AutoHfQuantizer.merge_quantization_configs = staticmethod(choose)  # type: ignore[assignment, method-assign]


def _as_read(stored: Any) -> Any:
    """A loaded model's config may be given to `from_pretrained` in place of the file."""
    return stored.to_dict() if isinstance(stored, SavedConfig) else stored
