"""Load the kernels without the Hub, put models and frameworks on them, and build, check, time and publish them."""

from typing import Any

from .aliases import install
from .cached import load
from .patching import patch, unpatch

__all__ = ["install", "load", "patch", "unpatch"]


def __getattr__(name: str) -> Any:
    """`NVFP4Config` derives from a class of Transformers, which takes seconds to import and may not be installed."""
    if name != "NVFP4Config":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        from .adapters.transformers.nvfp4.config import NVFP4Config
    except ImportError as error:  # `hasattr` lets no other kind of error pass for a no
        raise AttributeError(f"dropin.NVFP4Config is not available: {error}") from error
    return NVFP4Config
