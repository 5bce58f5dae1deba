"""Load the kernels without the Hub, put models and frameworks on them, and build, check, time and publish them."""

from .aliases import install
from .cached import load
from .patching import patch, unpatch

__all__ = ["install", "load", "patch", "unpatch"]
