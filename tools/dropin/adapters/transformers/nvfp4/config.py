"""`dropin.NVFP4Config`."""

import re
from collections.abc import Sequence

from transformers.quantizers import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .quantizer import NVFP4Quantizer

METHOD = "dropin-nvfp4"


@register_quantization_config(METHOD)
class NVFP4Config(QuantizationConfigMixin):
    """For `from_pretrained`: quantise linear layers and experts as they load, unless the checkpoint is in NVFP4.

    Args:
        modules_to_not_convert: further layers to leave in 16 bits, as names, their endings or regular expressions.
            The output head, tied layers and the routers of experts always stay.
        weight_only: leave the inputs in 16 bits even if an NVFP4 checkpoint has scales for them.
    """

    def __init__(
        self, modules_to_not_convert: Sequence[str] | None = None, weight_only: bool = False, quant_method: str = METHOD
    ) -> None:
        patterns = () if modules_to_not_convert is None else modules_to_not_convert
        if not isinstance(patterns, (list, tuple)) or not all(isinstance(pattern, str) for pattern in patterns):
            raise TypeError(f"modules_to_not_convert must be a list of strings, got {modules_to_not_convert!r}")
        for pattern in patterns:
            try:
                re.compile(pattern)
            except re.error as error:
                raise ValueError(f"modules_to_not_convert holds {pattern!r}, a bad pattern: {error}") from None
        if not isinstance(weight_only, bool):
            raise TypeError(f"weight_only must be True or False, got {weight_only!r}")
        if quant_method != METHOD:
            raise ValueError(f"quant_method must be {METHOD!r}, got {quant_method!r}")
        self.quant_method = METHOD  # type: ignore[assignment]
        self.modules_to_not_convert, self.weight_only = list(patterns), weight_only


register_quantizer(METHOD)(NVFP4Quantizer)
