"""Load the kernels without the Hub, stand them in for their upstreams, and build, check, time and publish them."""

from .aliases import install
from .cached import load

__all__ = ["install", "load"]
