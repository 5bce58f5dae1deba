"""The Triton path: every GPU, every shape and stride, and the interpreter."""

from .attention import attend
from .cache import read_cache, write_cache
from .dense import attend_dense
from .weights import fill_round

__all__ = ["attend", "attend_dense", "fill_round", "read_cache", "write_cache"]
