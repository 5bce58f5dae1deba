"""Four over six: mapping a block's largest magnitude to 4, where that errs less than mapping it to 6."""

from dataclasses import dataclass
from typing import Any

from .._runtime import UnsupportedError, checked_flag
from ..operands import check_option

# A recipe is one of these two, or the measure of error that chooses between 4 and 6.
OMITTED, ALWAYS_SIX = "omitted", ""
_MEASURES = ("MAE", "MSE")


@dataclass(frozen=True)
class NVFP44Over6Config:
    """FlashInfer's record, which may be passed in its place.

    Args:
        e4m3_max, err_use_fast_math: only the defaults are supported.
        err_mode: "MAE" compares a block's sums of absolute errors, and "MSE" those of squared errors.
    """

    e4m3_max: int = 448
    err_mode: str = "MAE"
    err_use_fast_math: bool = False


def recipe_of(config: Any) -> str:
    if config is None:
        return ALWAYS_SIX
    # FlashInfer's own functions pass on their default, which is of that type.
    if (isinstance(config, str) and config == OMITTED) or type(config).__name__ == "_UnsetType":
        return OMITTED
    if not hasattr(config, "err_mode"):
        raise TypeError(f"nvfp4_4over6 must be an NVFP44Over6Config or None, got {config!r}")
    check_option("nvfp4_4over6.e4m3_max", config.e4m3_max, (448,), lacking=(256,))
    if checked_flag("nvfp4_4over6.err_use_fast_math", config.err_use_fast_math):
        raise UnsupportedError("nvfp4_4over6.err_use_fast_math must be False, got True: errors are summed in float32")
    mode = config.err_mode.upper() if isinstance(config.err_mode, str) else config.err_mode
    check_option("nvfp4_4over6.err_mode", mode, (*_MEASURES, 0, 1))
    return mode if isinstance(mode, str) else _MEASURES[mode]
